"""Each hint is followed, and the array that it stood beside must then be gone."""

import collections

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxops
from jaxops._base.sites import NAMESAKES
from jaxops.testing._catalogue import subject_for
from jaxops.vjp.core.record import OPS


def like(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def counts(rows):
    found = collections.Counter()
    for row in rows:
        found[row.shape, row.dtype] += row.count
    return found


def hints(report):
    return {row.leaner for row in report.arrays} - {None}


def assert_freed(before, after, name, instead=()):
    """``instead`` lists the types that the op saves in their place."""
    hinted = counts(row for row in before.arrays if row.leaner == f"jaxops.{name}")
    assert hinted
    assert hinted <= counts(before.arrays) + collections.Counter(instead) - counts(after.arrays)
    assert after.saved_bytes < before.saved_bytes


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", NAMESAKES)
def test_a_namesake(name):
    subject = subject_for(OPS[name], sizes={"batch": 16, "features": 64})
    (position,) = subject.floats

    def report(function):
        def loss(*args):
            out = function(*(2 * a if i == position else a for i, a in enumerate(args)))
            return (out * out).sum()  # This saves the output, as a next layer would.

        return jaxops.report(loss, *subject.args, argnums=position)

    stock = subject.reference
    if name == "dropout":
        nn = pytest.importorskip("flax.linen")

        def stock(key, x):
            return nn.Dropout(0.5, deterministic=False).apply({}, x, rng=key)

    assert_freed(report(stock), report(subject.function), name)


@pytest.mark.parametrize(
    ("layer", "settings", "name"),
    [
        ("LayerNorm", (), "layer_norm"),
        ("RMSNorm", (), "rms_norm"),
        ("GroupNorm", (4,), "group_norm"),
        ("BatchNorm", (False,), "batch_norm"),
    ],
)
def test_a_norm(layer, settings, name):
    def report(nn):
        norm, x = getattr(nn, layer)(*settings), like(8, 16, 32)
        variables = jax.eval_shape(norm.init, jax.random.key(0), x)

        def loss(variables, x):
            return norm.apply(variables, 2 * x, mutable=True)[0].sum()

        return jaxops.report(loss, variables, x, argnums=(0, 1))

    stock, its_input = report(pytest.importorskip("flax.linen")), ((8, 16, 32), "float32")
    assert_freed(stock, report(jaxops.linen), name, [its_input])


def stock_head(x, kernel, labels):
    return optax.softmax_cross_entropy_with_integer_labels(x @ kernel, labels).mean()


def language_model(attention, head, wrap=lambda block: block, tokens=512, classes=2048):
    def block(x, kernel):
        query = (x @ kernel).reshape(2, -1, 2, 16)
        return x + attention(query, query, query, is_causal=True).reshape(x.shape), None

    def loss(parameters, x, labels):
        kernels, last = parameters
        return head(jax.lax.scan(wrap(block), x, kernels)[0], last, labels)

    parameters = like(3, 32, 32), like(32, classes)
    return jaxops.report(loss, parameters, like(tokens, 32), like(tokens, dtype=jnp.int32))


@pytest.mark.full
def test_attention_and_the_head():
    stock = language_model(jax.nn.dot_product_attention, stock_head)
    attention = language_model(jaxops.dot_product_attention, stock_head)
    both = language_model(jaxops.dot_product_attention, jaxops.linear_cross_entropy)
    assert_freed(stock, attention, "dot_product_attention")
    assert_freed(attention, both, "linear_cross_entropy")
    assert stock.temp_bytes > attention.temp_bytes > both.temp_bytes
    assert not hints(both)


def test_a_checkpointed_model_is_told_of_the_head_alone():
    report = language_model(jax.nn.dot_product_attention, stock_head, jax.checkpoint)
    assert hints(report) == {"jaxops.linear_cross_entropy"}
    assert report.arrays[0].leaner


def test_no_head_is_named_where_it_would_save_as_much():
    shapes = like(256, 4096), like(256, 256), like(256, dtype=jnp.int32)
    assert not hints(jaxops.report(lambda w, x, y: stock_head(x, w, y), *shapes))


def test_no_head_is_named_while_the_logits_have_another_use():
    def head(x, kernel, labels):
        logits = x @ kernel
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return losses.mean() + jnp.sin(logits).mean()

    assert not hints(language_model(jaxops.dot_product_attention, head))


def test_nothing_is_named_for_what_the_op_or_a_neighbour_keeps():
    def loss(w, x):
        return jnp.sin(jax.nn.gelu(x @ w) @ w).sum()

    report = jaxops.report(loss, like(64, 64), like(256, 64))
    kept = [(row.op, row.count) for row in report.arrays if not row.leaner]
    assert sorted(kept) == [("dot_general", 1), ("gelu", 1), ("sin", 1)]
