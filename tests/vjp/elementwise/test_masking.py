import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import INF, NAN, assert_near, every_way, pull_back

KEY = jax.random.key(3)


def test_value_mask_hides_nan_in_the_slot_and_in_its_cotangent():
    function = functools.partial(jaxops.value_mask, mask=jnp.float32([-1e10, 0]), value=-1e10)
    value, gradient = pull_back(function, jnp.float32([NAN, 2]), cotangent=[NAN, 1])
    assert_near(value, [-1e10, 2])
    assert_near(gradient, [0, 1])


def test_value_mask_compares_in_the_dtype_of_the_mask():
    rounded = jnp.asarray([-1e10, 0], jnp.bfloat16)
    assert_near(jaxops.value_mask(jnp.ones(2), rounded, -1e10), [-1e10, 1])
    # In the bfloat16 of x, both entries would equal the value.
    x, mask = jnp.zeros(2, jnp.bfloat16), jnp.float32([1, 1.001])
    assert_near(jaxops.value_mask(x, mask, 1.0), [1, 0])


def test_masked_fill_keeps_the_dtype_of_x():
    filled = jaxops.masked_fill(jnp.ones(2, jnp.bfloat16), [1, 0], np.float32(-INF))
    assert filled.dtype == jnp.bfloat16
    assert_near(filled, [-INF, 1])


@every_way("dropout")
@pytest.mark.parametrize("rate", [0.0, 0.3, 1.0])
def test_dropout_scales_the_gradient_by_the_mask_of_the_value(rate, way):
    kept = np.asarray(jax.random.bernoulli(KEY, 1 - rate, (5, 13)))
    spoilt = np.where(kept, 1, NAN).astype(np.float32)
    got = pull_back(lambda x: jaxops.dropout(KEY, x, rate, **way), spoilt, cotangent=spoilt)
    assert_near(got, kept / (1 - rate) if rate < 1 else 0)


@every_way("dropout")
def test_a_traced_rate_works_and_gets_no_gradient(way):
    value, dx, drate = pull_back(functools.partial(jaxops.dropout, KEY, **way), jnp.ones(64), 0.5)
    assert_near([value, dx], 2.0 * jax.random.bernoulli(KEY, 0.5, (64,)))
    assert drate == 0


def test_a_small_bfloat16_rate_is_drawn_in_float32():
    dropped = jaxops.dropout(KEY, jnp.ones(10**6, jnp.bfloat16), jnp.bfloat16(0.001)) == 0
    assert abs(dropped.sum() - 1000) < 130  # four standard deviations


def test_raw_keys_work_like_typed_ones():
    x = jnp.ones(64)
    assert_near(jaxops.dropout(jax.random.PRNGKey(3), x, 0.5), jaxops.dropout(KEY, x, 0.5))


def test_dropout_draws_the_mask_that_flax_draws():
    nnx = pytest.importorskip("flax.nnx")
    x = jnp.ones((7, 33))
    assert_near(jaxops.dropout(KEY, x, 0.1), nnx.Dropout(0.1, deterministic=False)(x, rngs=KEY))
