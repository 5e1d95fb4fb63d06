"""Reports on ordinary training set-ups: auxiliary results, frozen weights, meshes and cards."""

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AbstractMesh, AxisType

import jaxops
from jaxops._report.cards import GPUS
from jaxops._report.compiler import total_bytes

X, W = jax.ShapeDtypeStruct((256, 64), jnp.float32), jax.ShapeDtypeStruct((64, 64), jnp.float32)


def with_aux(w, x):
    y = jnp.tanh(x @ w)
    return y.sum(), {"y": y}


def test_an_auxiliary_result_counts_as_a_result():
    expected = jax.jit(jax.value_and_grad(with_aux, has_aux=True)).lower(W, X).compile()
    report = jaxops.compare({"a": with_aux}, W, X, has_aux=True)["a"]
    assert report.total_bytes == total_bytes(expected)
    assert jaxops.fit(with_aux, W, X, memory="1GB", has_aux=True)(jnp.ones((1, 1)), jnp.ones(1))[1]


@pytest.mark.parametrize(("fn", "has_aux"), [(with_aux, False), (lambda w, x: w.sum(), True)])
def test_a_wrong_has_aux_is_named(fn, has_aux):
    with pytest.raises(TypeError, match=r"jaxops.report: fn must be .* has_aux=True a pair"):
        jaxops.report(fn, W, X, has_aux=has_aux)


def test_lora_is_measured_with_its_other_weights_frozen():
    nnx = pytest.importorskip("flax.nnx")

    def make():
        layers = (nnx.LoRALinear(64, 64, lora_rank=2, rngs=nnx.Rngs(0)) for _ in range(2))
        return nnx.Sequential(*layers)

    def gradient_bytes(argnums):
        report = jaxops.report(lambda x, model: (model(x) ** 2).sum(), X, model, argnums=argnums)
        return report.total_bytes - report.temp_bytes - 4 * (X.size + 2 * (65 * 64 + 256))

    model, adapters = nnx.eval_shape(make), 2 * 4 * 256
    lora, first = nnx.DiffState(1, nnx.LoRAParam), nnx.DiffState(-1, nnx.PathContains(0))
    # The rest is the loss, and a pointer for each result.
    assert 0 < gradient_bytes(lora) - adapters < 128
    assert 0 < gradient_bytes((0, lora)) - adapters - 4 * X.size < 128
    assert 0 < gradient_bytes(first) - adapters // 2 - 4 * 65 * 64 < 128
    assert 0 < gradient_bytes(1) - adapters - 8 * 65 * 64 < 128
    fitted = jaxops.fit(lambda x, model: model(x).sum(), X, model, memory="1MB", argnums=lora)
    assert fitted.recompute == 0


def fsdp_arguments(count, kind):
    sharding = jax.NamedSharding(AbstractMesh((count,), ("fsdp",), (kind,)), P("fsdp"))
    kernel, x = (jax.ShapeDtypeStruct((n, 512), "float32", sharding=sharding) for n in (512, 16384))
    return [kernel] * 4, x


def deep(kernels, x, kind=AxisType.Auto):
    for kernel in kernels:
        if kind == AxisType.Explicit:
            x = jax.nn.gelu(jnp.dot(x, kernel, out_sharding=P("fsdp")))
        else:
            x = jax.lax.with_sharding_constraint(jax.nn.gelu(x @ kernel), P("fsdp"))
    return x.sum()


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
@pytest.mark.parametrize(("target", "count"), [("cpu", 4), ("h100", 16)], indirect=["target"])
def test_an_abstract_mesh_gives_the_peak_of_each_device(target, count, kind):
    fn = jaxops.lean(lambda *args: deep(*args, kind))
    report = jaxops.report(fn, *fsdp_arguments(count, kind), target=target)
    activation, weights = 16384 * 512 * 4, 4 * 512 * 512 * 4
    held = report.total_bytes - report.temp_bytes
    assert held == pytest.approx((activation + 2 * weights) / count, rel=0.001)
    assert f"each of {count} devices" in str(report)
    if target == "cpu":
        with jax.set_mesh(jax.make_mesh((count,), ("fsdp",), (kind,))):
            arrays = jax.tree.map(
                lambda a: jax.device_put(jnp.ones(a.shape), P("fsdp")), fsdp_arguments(count, kind)
            )
            step = jax.jit(jax.value_and_grad(fn), out_shardings=(P(), P("fsdp")))
            real = step.lower(*arrays).compile()
        assert report.total_bytes == total_bytes(real)
    else:
        assert 3 * activation / count < report.temp_bytes < 12 * activation / count


@pytest.mark.parametrize(
    ("target", "message"), [(None, "target must be .* abstract mesh"), ("cpu", "has 64 devices")]
)
def test_a_mesh_that_is_not_there_is_named(target, message):
    with pytest.raises(ValueError, match=message):
        jaxops.report(deep, *fsdp_arguments(64, AxisType.Auto), target=target)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("target", [*GPUS, "RTX 4090"])
def test_every_card_compiles_with_its_default_kernels(target, gpu_compiler):
    x = jax.ShapeDtypeStruct((4096, 1024), jnp.bfloat16)
    report = jaxops.report(lambda x: (jaxops.rms_norm(x) @ x.T).sum(), x, target=target)
    assert report.temp_bytes >= 2 * x.size and report.target in GPUS


@pytest.mark.parametrize(
    ("attention", "implementation", "target"),
    [
        (jax.nn.dot_product_attention, "cudnn", "h100"),
        (jax.nn.dot_product_attention, "cudnn", "cpu"),
        (jaxops.dot_product_attention, "cudnn", "a100"),
        (jaxops.dot_product_attention, None, "h100"),
    ],
)
def test_cudnn_s_attention_gets_an_estimate(attention, implementation, target, gpu_compiler):
    def loss(query, key):
        def layer(x, _):
            return attention(x, key, key, is_causal=True, implementation=implementation), None

        return jax.lax.scan(layer, query, length=2)[0].astype(jnp.float32).sum()

    query, key = (jax.ShapeDtypeStruct((2, 4096, heads, 64), jnp.bfloat16) for heads in (8, 2))
    report = jaxops.report(loss, query, key, argnums=(0, 1), target=target)
    assert "cuDNN's attention is an estimate" in str(report)
    # Each layer holds its query and its output. One layer's scores would be 64 queries' size.
    assert 4 * 2 * query.size <= report.temp_bytes <= 16 * 2 * query.size


def with_callbacks(w, x):
    def step(x, _):
        jax.debug.print("{}", x.sum())
        x = jnp.tanh(x @ w)
        return x * jax.pure_callback(abs, jax.typeof(x), jax.lax.stop_gradient(x)), None

    return jax.lax.scan(step, x, length=3)[0].sum()


def with_work_at_trace_time(w, x):
    with jax.ensure_compile_time_eval():
        scales = jnp.linspace(1, 2, 64)
        steps = int(scales.max()) + 1
    return jax.lax.fori_loop(0, steps, lambda _, x: jnp.tanh(x @ w) * scales, x).sum()


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("loss", [with_callbacks, with_work_at_trace_time])
def test_an_absent_card_takes_work_on_the_host(loss, devices, gpu_compiler):
    sharding = jax.NamedSharding(AbstractMesh((devices,), ("x",), (AxisType.Auto,)), P("x"))
    report = jaxops.report(loss, W, X.update(sharding=sharding), target="h100")
    assert report.temp_bytes >= 3 * X.size * 4 // devices
