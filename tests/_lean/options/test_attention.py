"""Plain attention is replaced once ``recompute`` allows it, and keeps its meaning."""

import functools

import jax
import jax.numpy as jnp
import pytest

from tests.support.lean import assert_agrees, normal, ops_in, taking_plan

pytestmark = pytest.mark.usefixtures("quick_compile")
LENGTH = 40
ATTENTION = "dot_product_attention"
CAUSAL = jnp.tri(LENGTH, dtype=bool)
HOLED = CAUSAL.at[3].set(False)  # One row sees no key.


@pytest.fixture(autouse=True)
def _take_the_last_plan():
    with taking_plan(-1):
        yield


def operands(dtype=jnp.float32):
    return normal(*[(2, LENGTH, 4, 8)] * 3, dtype=dtype)


def plain(change=lambda scores, q: scores, softmax=jax.nn.softmax):
    def attention(q, k, v):
        weights = softmax(change(jnp.einsum("bqhd,bkhd->bhqk", q, k), q))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    return attention


def heads_first(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return jax.nn.softmax(q @ k.swapaxes(-1, -2) / 8**0.5) @ v


def learned_bias(q):
    return q[0, :, :, 0].T[:, :, None] * q[1, :, 0, 1]


REPLACED = {
    "plain": plain(),
    "heads first": heads_first,
    "one head": lambda q, k, v: jax.nn.softmax(q[0, :, 0] @ k[0, :, 0].T) @ v[0, :, 0],
    "jax.nn": lambda *qkv: jax.nn.dot_product_attention(*qkv, is_causal=True),
    "grouped": lambda q, k, v: jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2]),
    "fewer queries": lambda q, k, v: heads_first(q[:, :25], k, v),
    "mapped": jax.vmap(lambda *qkv: jax.nn.dot_product_attention(*qkv, mask=HOLED)),
    "capped": plain(lambda s, q: 5 * jnp.tanh(s / 10)),
    "a learned bias": plain(lambda s, q: s / 3 + learned_bias(q)),
    "hidden by -1e9": plain(lambda s, q: jnp.where(HOLED, s, -1e9)),
    "hidden by the lowest": plain(lambda s, q: jnp.where(~HOLED, jnp.finfo(s.dtype).min, s)),
    "hidden by -inf": plain(lambda s, q: jnp.where(CAUSAL, s, -jnp.inf)),
    "a row of -inf": plain(lambda s, q: jnp.where(HOLED, s, -jnp.inf)),
    "a bias of -1e9": plain(lambda s, q: s + jnp.where(HOLED, 0, -1e9)),
    "a bias of -inf": plain(lambda s, q: s + jnp.where(CAUSAL, 0, -jnp.inf)),
    "a bias of the lowest": plain(lambda s, q: s + jnp.where(HOLED, 0, jnp.finfo(s.dtype).min)),
    "padded keys": plain(lambda s, q: jnp.where(q[:, None, None, :, 0, 0] > 0, s, -1e30)),
}


@pytest.mark.parametrize("name", REPLACED)
def test_each_way_to_write_it(name):
    assert ATTENTION in ops_in(REPLACED[name], *operands(), recompute=0.2)
    assert_agrees(REPLACED[name], *operands(), recompute=0.2)


def dropped(scores):
    return jax.nn.softmax(scores) * jax.random.bernoulli(jax.random.key(0), 0.9, scores.shape)


def with_weights(q, k, v):
    weights = jax.nn.softmax(q[0, :, 0] @ k[0, :, 0].T)
    return weights @ v[0, :, 0] + weights[:, :8]


my_softmax = jax.custom_jvp(functools.partial(jax.nn.softmax, axis=-1))
my_softmax.defjvps(lambda t, out, x: out * t)

LEFT_ALONE = {
    "a rule for JAX's function": plain(softmax=my_softmax),
    "a mild fill": plain(lambda s, q: jnp.where(CAUSAL, s, -5.0)),
    "over the queries": plain(softmax=lambda s: jax.nn.softmax(s, -2)),
    "dropout": plain(softmax=dropped),
    "weights used again": with_weights,
    "a learned scale": plain(lambda s, q: s * q.mean()),
    "a stopped sum": plain(
        softmax=lambda s: (e := jnp.exp(s - 1)) / jax.lax.stop_gradient(e.sum(-1, keepdims=True))
    ),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_only_looks_like_it_is_left_alone(name):
    assert ATTENTION not in ops_in(LEFT_ALONE[name], *operands(), recompute=1)
    assert_agrees(LEFT_ALONE[name], *operands(), recompute=1)


def test_it_needs_an_allowance():
    assert ATTENTION not in ops_in(heads_first, *operands(), recompute=0.16)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_low_precision(dtype):
    attention = REPLACED["hidden by the lowest"]
    assert ATTENTION in ops_in(attention, *operands(dtype), recompute=0.2)
    assert_agrees(attention, *operands(dtype), recompute=0.2, tolerance=4 * jnp.finfo(dtype).eps)


FLOAT16_MASKS = {
    "the lowest": lambda s, q: s + jnp.where(HOLED, 0, jnp.finfo(s.dtype).min).astype(s.dtype),
    "-1e4": lambda s, q: s + jnp.where(HOLED, 0, -1e4).astype(s.dtype),
    "rounded later": lambda s, q: (s + jnp.where(HOLED, jnp.float32(0), -6e4)).astype(s.dtype),
    "an overflow": lambda s, q: jnp.where(HOLED, s, jnp.float32(-1e9)).astype(s.dtype),
}


@pytest.mark.parametrize("name", FLOAT16_MASKS)
def test_a_row_that_is_hidden_whole_in_float16(name):
    attention, args = plain(FLOAT16_MASKS[name]), operands(jnp.float16)
    assert ATTENTION in ops_in(attention, *args, recompute=0.2)
    assert_agrees(attention, *args, recompute=0.2, tolerance=8 * jnp.finfo(jnp.float16).eps)


def test_a_float64_bias_on_float32_scores():
    with jax.enable_x64(True):
        attention = plain(lambda s, q: s + jnp.where(HOLED, jnp.float64(0), -1e9))
        assert_agrees(attention, *operands(), recompute=0.2)
