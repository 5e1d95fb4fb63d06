"""With default settings, the kernels never stand in the way of caching, export or a mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType

import jaxops
from jaxops._base.compat import JAX_VERSION
from jaxops._report.compiler import devices

X, SCALE = (8192, 4096), (4096,)


def gradient():
    """A new function each time, so that nothing comes from JAX's caches of traces."""

    def loss(x, scale):
        return jnp.square(jaxops.softmax(jaxops.rms_norm(x, scale))).astype(jnp.float32).sum()

    return jax.jit(jax.grad(loss, (0, 1)))


def types(mesh):
    return [
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=jax.NamedSharding(mesh, spec))
        for shape, spec in ((X, jax.P("x")), (SCALE, jax.P()))
    ]


@pytest.fixture
def h100s(gpu_compiler):
    with jax.default_device(devices("h100", 4)[0]):
        yield lambda count, kind=AxisType.Auto: jax.sharding.Mesh(
            np.array(devices("h100", 4)[:count]), ("x",), axis_types=(kind,)
        )


@pytest.mark.parametrize(
    ("count", "kind", "has_kernel"),
    [(1, AxisType.Auto, True), (4, AxisType.Auto, False), (4, AxisType.Explicit, True)],
)
def test_a_program_holds_no_address_and_gathers_nothing(count, kind, has_kernel, h100s):
    """The text is what the persistent cache takes its key from."""
    first = gradient().lower(*types(h100s(count, kind)))
    jax.clear_caches()
    text = first.as_text()
    assert ("mosaic_gpu" in text) == has_kernel
    assert "CustomSPMDPartitioning" not in text
    # JAX 0.11 numbers the kernels of a process, so there the text repeats only in a new process.
    if JAX_VERSION != (0, 11) or not has_kernel:
        assert text == gradient().lower(*types(h100s(count, kind))).as_text()
    assert "all-gather" not in first.compile().as_text()


def test_shard_map_keeps_the_kernels(h100s):
    specs = jax.P("x"), jax.P()
    step = jax.shard_map(gradient(), mesh=h100s(4), in_specs=specs, out_specs=specs)
    assert "mosaic_gpu" in jax.jit(step).lower(*types(h100s(4))).as_text()


@pytest.mark.parametrize("platforms", [("cuda",), ("cpu", "cuda", "rocm", "tpu")], ids=str)
@pytest.mark.parametrize("count", [1, 4])
def test_export_gives_a_portable_program(count, platforms, h100s):
    exported = jax.export.export(gradient(), platforms=platforms)(*types(h100s(count)))
    assert exported.nr_devices == count
    assert "mosaic_gpu" not in exported.mlir_module()


def test_lowering_on_an_abstract_mesh(h100s):
    traced = gradient().trace(*types(AbstractMesh((4,), ("x",), (AxisType.Auto,))))
    assert "num_partitions = 4" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_arrays_on_the_cpu_of_a_machine_with_a_gpu(transform, h100s, monkeypatch):
    monkeypatch.setattr("jaxops._dispatch.choice.MIN_ELEMENTS", 1)
    x = np.random.default_rng(0).normal(size=(16, 256)).astype(np.float32)
    x = jax.device_put(x, jax.devices("cpu")[0])

    def slope(softmax, x):
        return jax.vjp(softmax, x)[1](x)[0]

    ours, stock = (functools.partial(slope, f) for f in (jaxops.softmax, jax.nn.softmax))
    assert "jaxops_kernel_or_xla" in str(jax.make_jaxpr(ours)(x))
    np.testing.assert_allclose(transform(ours)(x), jax.jit(stock)(x), atol=1e-6)
