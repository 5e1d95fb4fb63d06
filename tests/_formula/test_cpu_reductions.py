"""The forms that only large arrays take on a CPU, and the overheads that need no clock."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._formula import cpu_reductions
from jaxops._report.compiler import lower_for
from jaxops.testing._catalogue import subject_for
from jaxops.testing._suite import CHECKS
from jaxops.vjp.core.record import OPS
from tests.helpers import INF, NAN, matrix_cell, pull_back

SUMMING = [
    *(("softmax", 0), ("log_softmax", 1), ("layer_norm", 1), ("batch_norm", 0), ("group_norm", 0)),
    *(("cross_entropy", 0), ("cross_entropy", 2), ("lsq_quantize", 1), ("conv", 1)),
]
TRANSFORMS = ("second_order", "vmap", "auto_sharding", "shard_map", "half_precision", "checkpoint")


@pytest.fixture
def always_tuned(monkeypatch, quick_compile):
    monkeypatch.setattr(cpu_reductions, "LARGE", 0)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("name", "sample", "check"),
    [
        matrix_cell(*op, check, id=f"{op[0]}-{op[1]}-{check}", quick=(turn - number) % 6 == 0)
        for number, op in enumerate(SUMMING)
        for turn, check in enumerate(TRANSFORMS)
    ],
)
def test_tuned_sums_under_transformations(name, sample, check, always_tuned):
    CHECKS[check](subject_for(OPS[name], sample, sizes={"batch": 64, "features": 16}))


@pytest.mark.one_in(2)
@pytest.mark.parametrize(("name", "sample"), SUMMING)
def test_large_arrays(name, sample):
    CHECKS["values"](
        subject_for(
            OPS[name], sample, sizes={"batch": 4096 if name == "conv" else 256, "features": 264}
        )
    )


EDGE_ROWS = np.float32(
    [
        [-INF] * 4,
        [INF, 0, INF, -INF],
        [0, -INF, 1, 2],
        [NAN, 0, 1, 2],
        [-1e10] * 4,
        [3e38, -3e38, 0, 0],
    ]
).repeat(64, 1)
LABELS = np.array([0, 64, 64, 64, 999, -100])


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "cross_entropy"])
def test_a_large_batch_treats_extreme_rows_as_a_small_one_does(name):
    def run(copies):
        labels = {"labels": np.tile(LABELS, copies)} if name == "cross_entropy" else {}
        x = np.tile(EDGE_ROWS, (copies, 1))
        g = np.where(x == -INF, NAN, np.linspace(1, 2, 256)) if name == "softmax" else 1.5
        return pull_back(functools.partial(getattr(jaxops, name), **labels), x, cotangent=g)

    assert 64 * EDGE_ROWS.size >= cpu_reductions.LARGE > EDGE_ROWS.size
    for large, small in zip(run(64), run(1), strict=True):
        np.testing.assert_allclose(large[-len(small) :], small, rtol=1e-5, atol=1e-6)


def softmax_gradient(x, g):
    return jax.vjp(jaxops.softmax, x)[1](g)[0]


@pytest.mark.parametrize("function", [softmax_gradient, jax.vmap(softmax_gradient)])
@pytest.mark.parametrize("hidden", [0.0, INF, NAN])
def test_one_hidden_cotangent_in_a_large_batch_does_not_spread(function, hidden):
    x, g = np.random.default_rng(0).standard_normal((2, 3, 128, 256))
    x[1, 5, 7], g[1, 5, 7] = -INF, 0
    weights = np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    expected = weights * (g - (g * weights).sum(-1, keepdims=True))
    g[1, 5, 7] = hidden
    got = jax.jit(function)(x.astype("float32"), g.astype("float32"))
    np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-7)


def test_under_vmap_the_careful_sum_stays_in_its_branch():
    x = jax.ShapeDtypeStruct((3, 128, 256), jnp.float32)
    assert " conditional(" in lower_for("cpu", jax.vmap(softmax_gradient), x, x).compile().as_text()


@pytest.mark.parametrize(("target", "residual"), [("cpu", "exponentials"), ("a100", "output")])
def test_log_softmax_s_default_depends_on_the_device(target, residual, gpu_compiler):
    x = jax.ShapeDtypeStruct((8, 16), jnp.float32)
    text = lower_for(target, jax.grad(lambda x: jaxops.log_softmax(x)[0, 0]), x).as_text(
        debug_info=True
    )
    assert f"log_softmax[{residual}]" in text


@pytest.mark.parametrize(("kernel", "groups"), [((3, 3, 1, 8), 8), ((1, 1, 8, 8), 1)])
def test_only_a_cpu_leaves_xla_s_convolution(kernel, groups):
    step = jax.jit(jax.value_and_grad(lambda *a: jaxops.conv(*a, groups=groups).sum(), (0, 1)))
    traced = step.trace(jnp.ones((2, 8, 8, 8)), jnp.ones(kernel))
    counts = [
        traced.lower(lowering_platforms=(platform,)).as_text().count("stablehlo.convolution")
        for platform in ("cpu", "cuda")
    ]
    assert counts == [0, 3]


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_without_differentiation_there_is_no_barrier_and_no_packing(op):
    subject = subject_for(op, sizes={"batch": 256, "features": 256})
    text = lower_for("cpu", subject.function, *subject.args).as_text()
    assert "optimization_barrier" not in text
    assert "xui8>" not in text


def test_eager_calls_with_new_numbers_do_not_compile_again(caplog):
    x = jnp.ones((4, 8))

    def call(number):
        jaxops.leaky_relu(x, number), jaxops.layer_norm(x, epsilon=number), jaxops.add(x, number)

    call(0.25)
    with jax.log_compiles():
        call(0.5)
        assert not caplog.records
        jaxops.relu(x[:3, :5])
        assert caplog.records
