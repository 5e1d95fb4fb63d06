"""A product into a cross-entropy is tiled however it is written, and keeps its meaning."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxops
from jaxops._lean.graph.rules import product_flops
from tests.helpers import matrix_cell, normal
from tests.support.lean import (
    assert_agrees,
    assert_close,
    gradient_program,
    results,
    tiled,
)

pytestmark = pytest.mark.usefixtures("quick_compile", "small_tiles")
CLASSES = 200


def operands(dtype=jnp.float32):
    hidden, kernel = normal((3, 48, 8), (8, CLASSES), dtype=dtype)
    return hidden, kernel, jnp.asarray(np.random.default_rng(0).integers(0, CLASSES, (3, 48)))


def picked(values, labels, **options):
    return jnp.take_along_axis(values, labels[..., None], -1, **options)[..., 0]


def indexed(values, labels):
    return values.reshape(labels.size, -1)[jnp.arange(labels.size), labels.ravel()].reshape(
        labels.shape
    )


def by_hand(logits, labels):
    shifted = logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))
    return jnp.log(jnp.exp(shifted).sum(-1)) - picked(shifted, labels)


ROWS = {
    "optax": optax.softmax_cross_entropy_with_integer_labels,
    "optax, one-hot": lambda z, y: optax.softmax_cross_entropy(z, jax.nn.one_hot(y, CLASSES)),
    "gather": lambda z, y: -picked(jax.nn.log_softmax(z), y),
    "gather, clipped": lambda z, y: -picked(jax.nn.log_softmax(z), y, mode="clip"),
    "one-hot": lambda z, y: -(jax.nn.one_hot(y, CLASSES) * jax.nn.log_softmax(z)).sum(-1),
    "negated one-hot": lambda z, y: (-jax.nn.one_hot(y, CLASSES) * jax.nn.log_softmax(z)).sum(-1),
    "logsumexp": lambda z, y: jax.nn.logsumexp(z, -1) - picked(z, y),
    "negated product": lambda z, y: (-(jax.nn.log_softmax(z) * jax.nn.one_hot(y, CLASSES))).sum(-1),
    "by hand": by_hand,
    "indexing": lambda z, y: -indexed(jax.nn.log_softmax(z), y),
    "indexed logits": lambda z, y: jax.nn.logsumexp(z, -1) - indexed(z, y),
    "jaxops": lambda z, y: jaxops.cross_entropy(z, y.clip(0, CLASSES - 1)),
}
TOTALS = {
    "mean": lambda rows, y: rows.mean(),
    "weighted": lambda rows, y: (rows * (y % 3)).sum() / (y % 3).sum(),
    "masked": lambda rows, y: jnp.where((y >= 0) & (y < CLASSES), rows, 0).sum(),
    "masked mean": lambda rows, y: rows.mean(where=y > 0),
}


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    ("rows", "total"),
    [
        matrix_cell(rows, total, id=f"{rows}-{total}", quick=(i + j) % 4 == 0)
        for i, rows in enumerate(ROWS)
        for j, total in enumerate(TOTALS)
    ],
)
def test_each_way_to_write_it(rows, total):
    def loss(hidden, kernel, labels):
        return TOTALS[total](ROWS[rows](hidden @ kernel, labels), labels)

    hidden, kernel, labels = operands()
    assert any(option.area.flops for option in tiled(loss, hidden, kernel, labels))
    ours, stock = (jax.jit(lambda *a, f=f: results(f, *a)) for f in (jaxops.lean(loss), loss))
    wild = labels.at[0, :5].set(jnp.array([-100, -1, CLASSES, -CLASSES - 1, 2**30]))
    for each in (labels, wild):
        assert_close(ours(hidden, kernel, each), stock(hidden, kernel, each), 2e-5)


def mean_loss(logits, labels):
    return ROWS["optax"](logits, labels).mean()


LOGITS = {
    "tied": lambda h, k, y: mean_loss(jnp.einsum("btd,vd->btv", h + k.T[y], k.T), y),
    "transposed rows": lambda h, k, y: mean_loss(h.swapaxes(0, 1) @ k.T.T, y.T),
    "transposed features": lambda h, k, y: mean_loss(h.mT.cumsum(1).mT @ k.T.cumsum(0).T, y),
    "bias": lambda h, k, y: mean_loss(h @ k + jnp.sin(k[0]), y),
    "temperature": lambda h, k, y: mean_loss((h @ k + k[1]) / 1.7, y),
    "capped": lambda h, k, y: mean_loss(3 * jnp.tanh(h @ k / 3), y),
    "shifted": lambda h, k, y: mean_loss((h @ k)[:, :-1], y[:, 1:]),
    "one shifted sequence": lambda h, k, y: mean_loss((h[:1] @ k + k[0])[:, :-1] / 2, y[:1, 1:]),
    "flattened": lambda h, k, y: mean_loss((h @ k).reshape(-1, CLASSES), y.ravel()),
    "classes first": lambda h, k, y: mean_loss((k.T @ h.reshape(-1, 8).T).T, y.ravel()),
    "learned weights": lambda h, k, y: (ROWS["optax"](h @ k, y) * jax.nn.relu(h[..., 0])).sum(),
    "small labels": lambda h, k, y: mean_loss(h @ k, y.astype(jnp.uint8)),
    "with a penalty": lambda h, k, y: jnp.exp(mean_loss(h @ k, y) / 9) + (k**2).mean(),
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", LOGITS)
def test_what_comes_before_and_after(name):
    assert tiled(LOGITS[name], *operands())
    assert_agrees(LOGITS[name], *operands())


@jax.custom_jvp
def my_log_softmax(x):
    return jax.nn.log_softmax(x)


my_log_softmax.defjvps(lambda t, out, x: t)

my_logsumexp = jax.custom_jvp(functools.partial(jax.nn.logsumexp, axis=-1))
my_logsumexp.defjvps(lambda t, out, x: t.mean(-1))

OTHER_LOSSES = {
    "logits used again": lambda h, k, y: mean_loss(z := h @ k, y) + (z**2).mean(),
    "z-loss": lambda h, k, y: ((s := jax.nn.logsumexp(z := h @ k, -1)) - picked(z, y) + s**2).sum(),
    "soft labels": lambda h, k, y: optax.softmax_cross_entropy(
        h @ k, optax.smooth_labels(jax.nn.one_hot(y, CLASSES), 0.1)
    ).mean(),
    "another axis": lambda h, k, y: picked(jax.nn.log_softmax(h @ k, 1), y).mean(),
    "other logits": lambda h, k, y: (jax.nn.logsumexp(h @ k, -1) - picked(2 * h @ k, y)).mean(),
    "a custom derivative": lambda h, k, y: picked(my_log_softmax(h @ k), y).mean(),
    "a rule for JAX's function": lambda h, k, y: (my_logsumexp(z := h @ k) - picked(z, y)).mean(),
    "a stopped sum": lambda h, k, y: (
        jax.lax.stop_gradient(jax.nn.logsumexp(z := h @ k, -1)) - picked(z, y)
    ).mean(),
    "masked classes": lambda h, k, y: mean_loss(jnp.where(k[0] > -2, h @ k, -1e9), y),
    "indexing": lambda h, k, y: jax.nn.log_softmax(h @ k)[0, jnp.arange(48), 2 * y[0]].mean(),
    "a fill": lambda h, k, y: picked(jax.nn.log_softmax(h @ k), 2 * y, fill_value=1.0).mean(),
    "rows transposed": lambda h, k, y: (
        jax.nn.logsumexp(z := h @ k, -1).T.reshape(y.shape) - picked(z, y)
    ).var(),
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", OTHER_LOSSES)
def test_what_only_looks_like_it_keeps_its_own_meaning(name):
    assert tiled(OTHER_LOSSES[name], *operands(), recompute=1)
    assert_agrees(OTHER_LOSSES[name], *operands(), recompute=1)


def test_logits_that_are_returned_are_left_alone():
    def loss(hidden, kernel, labels):
        return mean_loss(logits := hidden @ kernel, labels), logits

    ours, stock = (jax.grad(f, has_aux=True)(*operands()) for f in (jaxops.lean(loss), loss))
    assert_close(ours, stock, 2e-5)


@pytest.mark.parametrize("rows", ["optax", "one-hot"])
def test_losses_that_depend_on_each_other_need_an_allowance(rows):
    def loss(hidden, kernel, labels):
        return jax.nn.log_sigmoid(jnp.diff(ROWS[rows](hidden @ kernel, labels).mean(1))).sum()

    assert not tiled(loss, *operands())
    assert tiled(loss, *operands(), recompute=0.34)
    assert_agrees(loss, *operands(), recompute=0.34)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_no_product_is_repeated(dtype):
    def loss(hidden, kernel, labels):
        return mean_loss((hidden @ kernel).astype(jnp.float32), labels)

    ours, stock = (gradient_program(f, *operands(dtype)) for f in (jaxops.lean(loss), loss))
    assert product_flops(ours) == product_flops(stock)
    assert_agrees(loss, *operands(dtype), tolerance=max(2e-5, 2 * float(jnp.finfo(dtype).eps)))


def mean_of_sequences(rows, y):
    """The first sequence is all padding."""
    is_real = (y > 99).at[0].set(False)
    return jnp.where(is_real.any(1), (rows * is_real).sum(1) / is_real.sum(1), 0).mean()


REMOVED = {
    "a sequence of padding": mean_of_sequences,
    "an infinite weight": lambda rows, y: jnp.where(y % 3 > 0, rows / (y % 3), 0).sum(),
    "an infinite constant": lambda rows, y: jnp.where(y % 3 > 0, rows + jnp.log(y % 3), 0).sum(),
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", REMOVED)
def test_a_where_removes_what_is_not_finite(name):
    def loss(hidden, kernel, labels):
        return REMOVED[name](ROWS["optax"](hidden @ kernel, labels), labels)

    assert tiled(loss, *operands())
    assert jnp.isfinite(results(jaxops.lean(loss), *operands())[0])
    assert_agrees(loss, *operands())


def test_a_weight_of_0_does_not_remove_nan():
    def loss(hidden, kernel, labels):
        return (ROWS["optax"](hidden @ kernel, labels) * (labels > 0)).sum()

    hidden, kernel, labels = operands()
    assert_agrees(loss, hidden.at[0, 0].set(jnp.nan), kernel, labels.at[0, 0].set(0))


@pytest.mark.parametrize("product_dtype", [jnp.float32, jnp.float16])
@pytest.mark.parametrize(("weight", "loss_scale"), [(1e-8, 2.0**22), (1e5, 2.0**-20)])
def test_weights_beyond_float16_under_a_loss_scale(weight, loss_scale, product_dtype):
    hidden, kernel, labels = operands(product_dtype)

    def loss(hidden, kernel):
        rows = ROWS["optax"]((hidden @ kernel).astype(jnp.float16), labels)
        return (rows.astype(jnp.float32) * (weight * (labels % 3))).sum()

    def step(loss):
        return jax.jit(jax.value_and_grad(lambda *a: loss_scale * loss(*a), (0, 1)))(hidden, kernel)

    assert all(jnp.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(step(loss)))
    assert tiled(loss, hidden, kernel, recompute=0.34)
    assert_close(step(jaxops.lean(loss, recompute=0.34)), step(loss), 1e-2)


def test_a_bfloat16_loss_less_its_reference_has_no_bias():
    hidden, kernel, labels = operands(jnp.bfloat16)
    weight = (1 + 0.9 * 2**-8) / 128  # It is far from any number of bfloat16.

    def losses(hidden, kernel):
        return ROWS["optax"](hidden @ kernel, labels).astype(jnp.float32)

    def excess(hidden, kernel, reference):
        return ((losses(hidden, kernel) - reference) * weight).sum()

    args = hidden, kernel, jax.jit(losses)(hidden, kernel)
    assert tiled(excess, *args)
    # A rounded weight would give 0.05. The rounding errors of the losses average out.
    assert abs(results(jaxops.lean(excess), *args)[0]) < 0.01


@pytest.mark.parametrize("name", ["bias", "learned weights"])
def test_a_second_derivative(name):
    hidden, kernel, labels = operands()

    def curvature(loss):
        def size(hidden, kernel):
            return (jax.grad(loss)(hidden, kernel, labels) ** 2).sum()

        return jax.jit(jax.grad(size, (0, 1)))(hidden, kernel)

    assert_close(curvature(jaxops.lean(LOGITS[name])), curvature(LOGITS[name]), 2e-5)
