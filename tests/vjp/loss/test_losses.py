import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from jaxops.testing._subject import assert_close
from tests.helpers import INF, NAN, assert_near, every_way, pull_back
from tests.tiers import examples

pytestmark = pytest.mark.usefixtures("quick_compile")
SMALL = 1 / (1 + math.exp(4))


@every_way("cross_entropy")
@pytest.mark.parametrize(
    ("logits", "labels", "cotangent", "loss", "gradient"),
    [
        ([-INF, 0, 0], [0.0, 1.0, 0.0], 1, math.log(2), [0, -0.5, 0.5]),
        ([-INF, 0, 0], 1, 1, math.log(2), [0, -0.5, 0.5]),
        ([-1e10, -1e10], 0, 1, math.log(2), [-0.5, 0.5]),
        ([INF, 0], 0, 1, 0, 0),
        ([0, 0], [1.0, 2.0], 1, 3 * math.log(2), [0.5, -0.5]),
        ([1, 2, 3], -100, 1, 0, 0),
        ([NAN, INF, 3], -100, NAN, 0, 0),
        ([1, 2, 3], -1, 1, NAN, NAN),
        ([1, 2, 3], 3, 1, NAN, NAN),
    ],
)
def test_edges(logits, labels, cotangent, loss, gradient, way):
    function = functools.partial(jaxops.cross_entropy, labels=labels, **way)
    got = pull_back(function, jnp.float32(logits), cotangent=cotangent)
    assert_near(got[0], loss)
    assert_near(got[1], gradient)


def test_bfloat16_logits_are_rounded_once():
    loss, gradient = pull_back(
        functools.partial(jaxops.cross_entropy, labels=0), jnp.bfloat16([20, 16])
    )
    assert_near(loss, math.log1p(math.exp(-4)), rtol=2**-8)
    assert_near(gradient, [-SMALL, SMALL], rtol=2**-8)


def test_narrow_and_wide_labels_do_not_wrap():
    logits = jnp.zeros(300)
    assert_near(jaxops.cross_entropy(logits, np.uint8(156)), math.log(300))  # -100 modulo 256
    assert_near(jaxops.cross_entropy(logits, np.int8(100)), math.log(300))
    assert_near(jaxops.cross_entropy(logits, -100, ignore_index=None), NAN)
    with jax.enable_x64():
        assert_near(jaxops.cross_entropy(logits, np.int64(2**32 + 1)), NAN)


def closed_form(hidden, kernel, weights, labels, reduction, smoothing, z_loss):
    """In float64: the loss, and the gradients of its sum for hidden, kernel and weights."""
    hidden, kernel, counted = np.float64(hidden), np.float64(kernel), labels != -100
    logits, weights, classes = hidden @ kernel, weights * counted, kernel.shape[1]
    normalizer = np.log(np.exp(logits).sum(-1, keepdims=True))
    target = (1 - smoothing) * (labels[..., None] == np.arange(classes)) + smoothing / classes
    losses = ((target * (normalizer - logits)).sum(-1) + z_loss * normalizer[..., 0] ** 2) * counted
    divisor = (weights.sum() or 1) if reduction == "mean" else 1
    slopes = np.exp(logits - normalizer) * (1 + 2 * z_loss * normalizer) - target
    slopes *= weights[..., None] / divisor
    loss = weights * losses if reduction == "none" else (weights * losses).sum() / divisor
    dweights = (losses - (loss if reduction == "mean" else 0)) * counted / divisor
    return loss, slopes @ kernel.T, hidden.reshape(-1, 5).T @ slopes.reshape(-1, classes), dweights


@examples(quick=5, full=15)
@given(
    st.lists(st.integers(1, 24), max_size=2),
    st.integers(2, 9),
    st.none() | st.integers(1, 40),
    st.sampled_from(["mean", "sum", "none"]),
    st.sampled_from([(0.0, 0.0), (0.1, 0.01)]),
)
def test_any_tokens_vocabulary_and_chunks(tokens, classes, chunk_size, reduction, regularizers):
    random = np.random.default_rng(0)
    args = [np.float32(random.uniform(0.1, 1, s)) for s in ((*tokens, 5), (5, classes), tokens)]
    labels = np.where(random.random(tokens) < 0.2, -100, random.integers(0, classes, tokens))
    options = dict(zip(("label_smoothing", "z_loss"), regularizers, strict=True))

    def loss(hidden, kernel, weights):
        return jaxops.linear_cross_entropy(
            hidden,
            kernel,
            labels,
            weights=weights,
            reduction=reduction,
            chunk_size=chunk_size,
            **options,
        )

    for got, expected in zip(
        pull_back(loss, *args), closed_form(*args, labels, reduction, *regularizers), strict=True
    ):
        assert_near(got, expected, atol=1e-5)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("labels", "weights"), [([1, -100], None), ([1, -1], [1.0, 0.0])])
def test_an_ignored_or_weightless_token_spreads_nothing(labels, weights, reduction):
    function = functools.partial(
        jaxops.linear_cross_entropy, labels=labels, weights=weights, reduction=reduction
    )
    loss, dhidden, dkernel = pull_back(function, jnp.float32([[1], [NAN]]), jnp.zeros((1, 2)))
    assert_near(loss.sum(), math.log(2))
    assert_near(dhidden, 0)
    assert_near(dkernel, [[0.5, -0.5]])


def test_a_mean_over_no_tokens_is_zero_and_a_bad_label_is_nan():
    args = jnp.ones((2, 3)), jnp.ones((3, 4))
    for part in pull_back(functools.partial(jaxops.linear_cross_entropy, labels=[-100] * 2), *args):
        assert_near(part, 0)
    assert_near(jaxops.linear_cross_entropy(*args, [0, 4]), NAN)


@pytest.mark.parametrize(
    ("reduction", "argnums", "products"),
    [
        ("mean", None, 1),
        ("mean", 0, 2),
        ("mean", (0, 1), 3),
        ("sum", (0, 1), 3),
        ("none", (0, 1), 4),
    ],
)
def test_how_many_matrix_products(reduction, argnums, products):
    def loss(hidden, kernel):
        return jaxops.linear_cross_entropy(hidden, kernel, [0] * 64, reduction=reduction).sum()

    function = loss if argnums is None else jax.value_and_grad(loss, argnums)
    text = jax.jit(function).lower(jnp.ones((64, 3)), jnp.ones((3, 4))).as_text()
    assert text.count("stablehlo.dot_general") == products


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "in_shardings"])
@pytest.mark.parametrize(
    ("tokens", "spec"), [((1028,), ("x",)), ((4, 77), ("x",)), ((3, 100), (None, "x"))]
)
def test_sharded_tokens_are_never_gathered(tokens, spec, kind):
    random = np.random.default_rng(0)
    args = [np.float32(random.normal(size=s)) for s in ((*tokens, 5), (5, 7))] + [
        random.integers(0, 7, tokens)
    ]
    axis_type = getattr(jax.sharding.AxisType, kind, jax.sharding.AxisType.Auto)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x", axis_types=(axis_type,))
    shardings = tuple(jax.NamedSharding(mesh, jax.P(*s)) for s in (spec, (), spec))
    step = jax.value_and_grad(functools.partial(jaxops.linear_cross_entropy, chunk_size=48), (0, 1))
    placed = args if kind == "in_shardings" else jax.device_put(tuple(args), shardings)
    compiled = jax.jit(step, in_shardings=shardings).lower(*placed).compile()
    assert not any(
        name in compiled.as_text() for name in ("all-gather", "all-to-all", "collective-permute")
    )
    assert_close(compiled(*placed), closed_form(*args[:2], 1, args[2], "mean", 0, 0)[:3], "sharded")


@every_way("cross_entropy")
def test_softcap_and_a_float32_loss_from_16_bit_logits(way):
    function = functools.partial(jaxops.cross_entropy, labels=1, dtype="float32", **way)
    loss, gradient, of_cap = pull_back(
        lambda logits, cap: function(logits, softcap=cap), jnp.bfloat16([60, 0]), jnp.float32(30)
    )
    slope, wrong = math.cosh(2) ** -2, 1 / (1 + math.exp(-30 * math.tanh(2)))
    assert loss.dtype == jnp.float32
    assert_near(loss, np.logaddexp(30 * math.tanh(2), 0), rtol=1e-6)
    assert_near(gradient, [wrong * slope, -wrong], rtol=2**-8)
    assert_near(of_cap, wrong * (math.tanh(2) - 2 * slope))
