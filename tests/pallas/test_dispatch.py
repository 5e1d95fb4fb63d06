import functools

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops._compiler import lower_for

X = jax.ShapeDtypeStruct((16, 256), jnp.float32)


def gradient(**choices):
    return jax.grad(lambda x: jaxops.tanh(x, **choices).sum())


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap, jax.jacrev])
def test_pallas_on_a_cpu_says_what_to_use_instead(transform):
    message = "jaxops.tanh: implementation='pallas' needs an NVIDIA GPU; .* cpu.*'xla'.*'interpret'"
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(ValueError, match=message):
        transform(functools.partial(jaxops.tanh, implementation="pallas"))(jnp.ones(256))


def test_a_scope_uses_the_kernel_on_a_gpu_and_xla_on_a_cpu(gpu_compiler):
    with jaxops.options(implementation="pallas"):
        assert "mosaic_gpu" in lower_for("h100", gradient(), X).as_text()
        assert "mosaic_gpu" not in lower_for("cpu", gradient(), X).as_text()


def test_float64_is_refused_by_name_and_falls_back_in_a_scope(gpu_compiler):
    with jax.enable_x64():
        wide = X.update(dtype=jnp.float64)
        with pytest.raises(ValueError, match="serves float32, bfloat16 and float16; got float64"):
            lower_for("h100", gradient(implementation="pallas"), wide)
        with jaxops.options(implementation="pallas"):
            assert "mosaic_gpu" not in lower_for("h100", gradient(), wide).as_text()


def test_symbolic_shapes_are_refused():
    symbolic = X.update(shape=jax.export.symbolic_shape("batch, 256"))
    with pytest.raises(ValueError, match=r"needs static shapes; got \(batch, 256\)"):
        jax.export.export(jax.jit(gradient(implementation="interpret")))(symbolic)
