import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import INF, NAN, assert_near, every_way, pull_back

pytestmark = pytest.mark.usefixtures("quick_compile")
T, F, HALF = True, False, math.log(0.5)


@every_way("softmax")
@pytest.mark.parametrize(
    ("name", "x", "where", "cotangent", "value", "gradient"),
    [
        ("softmax", [1, 2], [F, F], [1, 2], 0, 0),
        ("softmax", [-INF, -INF], None, [1, 2], 0, 0),
        ("softmax", [0, 0, 5], [T, T, F], [1, 0, INF], [0.5, 0.5, 0], [0.25, -0.25, 0]),
        ("softmax", [0, 0, NAN], [T, T, F], [1, 0, NAN], [0.5, 0.5, 0], [0.25, -0.25, 0]),
        ("softmax", [-1e10] * 4, None, [1, 0, 0, 0], 0.25, [3 / 16, -1 / 16, -1 / 16, -1 / 16]),
        ("softmax", [INF, 0, -INF], None, [1, 2, 3], [1, 0, 0], 0),
        ("softmax", [3e38, -3e38], None, [1, 2], [1, 0], 0),
        ("log_softmax", [1, 2], [F, F], [1, 2], -INF, 0),
        ("log_softmax", [-INF, -INF], None, [1, 2], -INF, 0),
        ("log_softmax", [0, 0, NAN], [T, T, F], [1, 0, INF], [HALF, HALF, -INF], [0.5, -0.5, 0]),
        ("log_softmax", [0, 0, -INF], None, [1, 0, 0], [HALF, HALF, -INF], [0.5, -0.5, 0]),
        ("log_softmax", [-1e10] * 2, None, [1, 0], HALF, [0.5, -0.5]),
    ],
)
def test_masked_and_extreme_rows(name, x, where, cotangent, value, gradient, way):
    function = functools.partial(getattr(jaxops, name), where=where, **way)
    got = pull_back(function, jnp.float32(x), cotangent=cotangent)
    assert_near(got[0], value)
    assert_near(got[1], gradient)


@pytest.mark.parametrize("function", [jaxops.softmax, jaxops.log_softmax])
def test_a_nan_spoils_its_own_row_only(function):
    value, gradient = pull_back(function, jnp.float32([[NAN, 0], [0, 0]]))
    assert np.isnan(value[0]).all() and np.isnan(gradient[0]).all()
    assert np.isfinite(value[1]).all() and np.isfinite(gradient[1]).all()


@every_way("softmax")
@pytest.mark.parametrize(
    ("function", "dtype", "size", "value"),
    [
        (jaxops.softmax, jnp.bfloat16, 1024, 1 / 1024),
        (jaxops.log_softmax, jnp.float16, 70000, -math.log(70000)),
    ],
)
def test_long_rows_are_summed_in_float32(function, dtype, size, value, way):
    got, gradient = pull_back(functools.partial(function, **way), jnp.zeros(size, dtype))
    assert_near(got, value, rtol=1e-3)
    assert_near(gradient, 0, atol=1e-6)


def test_a_saved_bfloat16_output_is_normalised_again():
    x = np.random.default_rng(0).normal(size=(16, 512)).astype(jnp.bfloat16)
    # A constant cotangent has no gradient, unless the saved probabilities do not add up to 1.
    assert_near(pull_back(jaxops.softmax, x, cotangent=64.0)[1], 0, atol=1e-6)


@pytest.mark.parametrize("axis", [0, -2, (0, 2), [2, 1], None])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_any_axes(name, axis):
    x, g = np.random.default_rng(0).normal(size=(2, 3, 4, 5)).astype(np.float32)
    stock_axis = tuple(axis) if isinstance(axis, list) else axis
    got = pull_back(lambda x: getattr(jaxops, name)(x, axis), x, cotangent=g)
    expected = pull_back(lambda x: getattr(jax.nn, name)(x, stock_axis), x, cotangent=g)
    assert_near(got, np.array(expected), atol=1e-6)
