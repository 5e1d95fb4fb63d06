"""Once ``recompute`` allows it, attention is replaced or else tiled, and keeps its meaning."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

from jaxops._lean.options import attention
from jaxops.vjp.attention.operands import Window
from tests.helpers import normal
from tests.support.lean import assert_agrees, ops_in, tiled, with_small_tiles

pytestmark = pytest.mark.usefixtures("quick_compile")
LENGTH = 40
ATTENTION = "dot_product_attention"
HOLED = jnp.tri(LENGTH, dtype=bool).at[3].set(False)  # One row sees no key.


def operands(dtype=jnp.float32):
    return normal(*[(2, LENGTH, 4, 8)] * 3, dtype=dtype)


def plain(change=lambda scores, q: scores, softmax=jax.nn.softmax):
    def attend(q, k, v):
        weights = softmax(change(jnp.einsum("bqhd,bkhd->bhqk", q, k), q))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    return attend


def heads_first(q, k, v):
    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    return jax.nn.softmax(q @ k.swapaxes(-1, -2) / 8**0.5) @ v


def learned_bias(q):
    return q[0, :, :, 0].T[:, :, None] * q[1, :, 0, 1]


def hidden(visible, fill=-1e30):
    """``visible`` takes the positions of the queries and of the keys."""

    def change(scores, q):
        positions = jnp.arange(LENGTH)
        return jnp.where(visible(positions[:, None], positions), scores, fill)

    return plain(change)


def tri(dtype=bool, k=0):
    return jnp.tri(LENGTH, k=k, dtype=dtype)


CAUSAL_WINDOW = Window(None, 0)
# Each comes with the keys that a query sees.
REPLACED = {
    "plain": (plain(), Window()),
    "heads first": (heads_first, Window()),
    "one head": (lambda q, k, v: jax.nn.softmax(q[0, :, 0] @ k[0, :, 0].T) @ v[0, :, 0], Window()),
    "grouped": (
        lambda q, k, v: jax.nn.dot_product_attention(q, k[:, :, :2], v[:, :, :2]),
        Window(),
    ),
    "fewer queries": (lambda q, k, v: heads_first(q[:, :25], k, v), Window()),
    "capped": (plain(lambda s, q: 5 * jnp.tanh(s / 10)), Window()),
    "jax.nn": (functools.partial(jax.nn.dot_product_attention, is_causal=True), CAUSAL_WINDOW),
    "mapped": (
        jax.vmap(functools.partial(jax.nn.dot_product_attention, is_causal=True)),
        CAUSAL_WINDOW,
    ),
    "positions": (hidden(lambda i, j: j <= i, -jnp.inf), CAUSAL_WINDOW),
    "distances": (hidden(lambda i, j: (i - j >= 0) & (i - j < 9), -1e9), Window(8, 0)),
    "the future": (hidden(lambda i, j: j > i - 1), Window(0, None)),
    "tril": (hidden(lambda *_: jnp.tril(jnp.ones((1, 1, LENGTH, LENGTH))) != 0), CAUSAL_WINDOW),
    "triu": (
        plain(
            lambda s, q: jnp.where(jnp.triu(jnp.ones(s.shape, bool), 1), jnp.finfo(s.dtype).min, s)
        ),
        CAUSAL_WINDOW,
    ),
    "a bias of -inf": (plain(lambda s, q: s + jnp.where(tri(), 0, -jnp.inf)), CAUSAL_WINDOW),
    "a bias by arithmetic": (plain(lambda s, q: (1 - tri(s.dtype)) * -1e9 + s), CAUSAL_WINDOW),
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", REPLACED)
def test_each_way_to_write_it(name):
    function, window = REPLACED[name]
    with mock.patch.object(attention, "attend", wraps=attention.attend) as attend:
        assert ATTENTION in ops_in(function, *operands(), recompute=0.2)
    assert attend.call_args.args[2] == window
    assert_agrees(function, *operands(), recompute=0.2)


def dropped(scores):
    return jax.nn.softmax(scores) * jax.random.bernoulli(jax.random.key(0), 0.9, scores.shape)


def with_weights(q, k, v):
    weights = jax.nn.softmax(q[0, :, 0] @ k[0, :, 0].T)
    return weights @ v[0, :, 0] + weights[:, :8]


my_softmax = jax.custom_jvp(functools.partial(jax.nn.softmax, axis=-1))
my_softmax.defjvps(lambda t, out, x: out * t)

TILED = {
    "constant positions": functools.partial(jax.nn.dot_product_attention, local_window_size=(5, 2)),
    "a mask array": jax.vmap(lambda *qkv: jax.nn.dot_product_attention(*qkv, mask=HOLED)),
    "a learned bias": plain(lambda s, q: s / 3 + learned_bias(q)),
    "a row of -inf": plain(lambda s, q: jnp.where(HOLED, s, -jnp.inf)),
    "a bias of -1e9": plain(lambda s, q: s + jnp.where(HOLED, 0, -1e9)),
    "padded keys": plain(lambda s, q: jnp.where(q[:, None, None, :, 0, 0] > 0, s, -1e30)),
    "a first row that sees no key": hidden(lambda i, j: j < i),
    "every other key": hidden(lambda i, j: (i - j) % 2 == 0),
    "two bands": hidden(lambda i, j: (i == j) | (i == j + 2)),
    "a slanted edge": hidden(lambda i, j: j <= i + i),
    "a prefix": hidden(lambda i, j: (j <= i) | (j < 4)),
    "by heads": plain(
        lambda s, q: jnp.where(jnp.arange(4)[:, None, None] + 9 >= jnp.arange(LENGTH), s, -1e30)
    ),
    "a bias with a slope": plain(lambda s, q: s + jnp.where(tri(), tri(s.dtype, -2), -jnp.inf)),
    "a rule for JAX's function": plain(softmax=my_softmax),
    "a mild fill": plain(lambda s, q: jnp.where(tri(), s, -5.0)),
    "over the queries": plain(softmax=lambda s: jax.nn.softmax(s, -2)),
    "dropout": plain(softmax=dropped),
    "weights used again": with_weights,
    "a learned scale": plain(lambda s, q: s * q.mean()),
    "a stopped sum": plain(
        softmax=lambda s: (e := jnp.exp(s - 1)) / jax.lax.stop_gradient(e.sum(-1, keepdims=True))
    ),
}


def check_is_tiled(function, *args, **options):
    with with_small_tiles():
        assert ATTENTION not in ops_in(function, *args, recompute=1)
        assert tiled(function, *args, recompute=1)
        assert_agrees(function, *args, recompute=1, **options)


@pytest.mark.one_in(4)
@pytest.mark.parametrize("name", TILED)
def test_any_other_attention_is_tiled(name):
    check_is_tiled(TILED[name], *operands())


def test_it_needs_an_allowance():
    assert ATTENTION not in ops_in(heads_first, *operands(), recompute=0.16)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_low_precision(dtype):
    function, _ = REPLACED["triu"]
    assert ATTENTION in ops_in(function, *operands(dtype), recompute=0.2)
    assert_agrees(function, *operands(dtype), recompute=0.2, tolerance=4 * jnp.finfo(dtype).eps)


FLOAT16_MASKS = {
    "the lowest": lambda s, q: s + jnp.where(HOLED, 0, jnp.finfo(s.dtype).min).astype(s.dtype),
    "-1e4": lambda s, q: s + jnp.where(HOLED, 0, -1e4).astype(s.dtype),
    "rounded later": lambda s, q: (s + jnp.where(HOLED, jnp.float32(0), -6e4)).astype(s.dtype),
    "an overflow": lambda s, q: jnp.where(HOLED, s, jnp.float32(-1e9)).astype(s.dtype),
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", FLOAT16_MASKS)
def test_a_row_that_is_hidden_whole_in_float16(name):
    tolerance = 8 * jnp.finfo(jnp.float16).eps
    check_is_tiled(plain(FLOAT16_MASKS[name]), *operands(jnp.float16), tolerance=tolerance)


@pytest.mark.parametrize("visible", [tri, lambda: HOLED], ids=["causal", "a row hidden whole"])
def test_a_float64_bias_on_float32_scores(visible):
    with jax.enable_x64(True):
        function = plain(lambda s, q: s + jnp.where(visible(), jnp.float64(0), -1e9))
        assert_agrees(function, *operands(), recompute=0.2)


def test_flax_s_causal_mask():
    linen = pytest.importorskip("flax.linen", reason="needs the extra flax")

    def function(q, k, v):
        return linen.dot_product_attention(q, k, v, mask=linen.make_causal_mask(q[..., 0, 0]))

    assert ATTENTION in ops_in(function, *operands(), recompute=0.2)
    assert_agrees(function, *operands(), recompute=0.2)
