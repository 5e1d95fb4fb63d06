import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import INF, assert_near, every_way, pull_back


def closed_form(x, scale, zero_point, g, qmin, qmax, grad_scale):
    x, scale, zero_point, g = (np.asarray(a, np.float64) for a in (x, scale, zero_point, g))
    v = x / scale + zero_point
    clipped = np.clip(v, qmin, qmax)
    q, inside = np.sign(clipped) * np.floor(np.abs(clipped) + 0.5), clipped == v

    def total(terms):
        shape = (1,) * (x.ndim - scale.ndim) + scale.shape
        axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
        return grad_scale * (g * terms).sum(axes).reshape(scale.shape)

    slopes = np.where(inside, q - v, q - zero_point), np.where(inside, 0, -scale)
    return (q - zero_point) * scale, g * inside, *map(total, slopes)


@pytest.mark.parametrize("implementation", ["xla", "interpret", "autodiff"])
@pytest.mark.parametrize("shape", [(), (40,), (6, 1, 1), (6, 25, 1), (25, 1)], ids=str)
def test_per_tensor_channel_and_group(shape, implementation):
    random = np.random.default_rng(0)
    x, g = random.normal(size=(2, 6, 25, 40)).astype(np.float32)
    scale, zero_point = (
        np.float32(random.uniform(0.1, 0.3, shape)),
        np.float32(random.uniform(6, 9, shape)),
    )
    function = functools.partial(
        jaxops.lsq_quantize, qmin=0, qmax=15, grad_scale=0.1, implementation=implementation
    )
    got = pull_back(function, x, scale, zero_point, cotangent=g)
    for part, expected in zip(got, closed_form(x, scale, zero_point, g, 0, 15, 0.1), strict=True):
        assert_near(part, expected, rtol=1e-4, atol=1e-4)


@every_way("lsq_quantize")
@pytest.mark.parametrize(
    ("x", "arguments", "value", "dx", "dscale"),
    [
        ([0.5, 1.5, 2.5, -0.5, -2.5], {}, [1, 2, 3, -1, -3], 1, 0.5),
        ([0.5, 1.5, 2.5, -2.5], {"rounding": "half_even"}, [0, 2, 2, -2], 1, 0),
        ([0.49999997], {}, 0, 1, -0.49999997),
        ([7, 7.25, 7.75], {}, 7, [1, 0, 0], 14),
        ([-8, -8.25], {}, -8, [1, 0], -8),
        ([100], {"zero_point": 3, "qmin": 0, "qmax": 15}, 12, 0, 12),
        ([1e30, INF, -INF], {}, [7, 7, -8], 0, 6),
    ],
)
def test_ties_and_edges(x, arguments, value, dx, dscale, way):
    function = functools.partial(jaxops.lsq_quantize, **{"qmin": -8, "qmax": 7} | arguments | way)
    got = pull_back(function, jnp.float32(x), jnp.ones(1))
    for part, expected in zip(got, (value, dx, dscale), strict=True):
        assert_near(part, expected)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("traced", [False, True])
def test_codes_come_from_a_true_float32_division(dtype, traced):
    scale = np.float32(0.0371)
    near_ties = ((np.arange(-127, 127, dtype=np.float32) + 0.5) * scale).astype(dtype)
    expected = (np.round(near_ties.astype(np.float32) / scale) * scale).astype(dtype)
    quantize = functools.partial(jaxops.lsq_quantize, qmin=-128, qmax=127, rounding="half_even")
    with jax.default_device(jax.devices("cpu")[0]):
        got = jax.jit(quantize, static_argnums=() if traced else 1)(near_ties, float(scale))
    np.testing.assert_array_equal(got, expected)


def test_a_float32_scale_leaves_the_result_in_the_dtype_of_x():
    quantize = functools.partial(jaxops.lsq_quantize, qmin=-8, qmax=7)
    got = pull_back(quantize, jnp.ones(3, jnp.bfloat16), jnp.float32(0.3))
    assert [part.dtype for part in got] == [jnp.bfloat16, jnp.bfloat16, jnp.float32]


@every_way("lsq_quantize")
def test_bounds_may_be_traced_and_differentiated(way):
    def quantize(qmin, qmax):
        return jaxops.lsq_quantize(jnp.float32([-9, 0, 9, 9]), 0.5, qmin=qmin, qmax=qmax, **way)

    assert_near(pull_back(quantize, -4.0, 3.0)[1:], [0.5, 1.0])


@every_way("lsq_quantize")
@pytest.mark.parametrize(("x", "code"), [(1.3, None), (-9.0, 3), (9.0, 4)])
def test_the_hessian_is_symmetric_and_straight_through(x, code, way):
    """Inside the grid it is 0. Outside, the result is (bound - zero_point) * scale."""

    def quantize(v):
        return jaxops.lsq_quantize(*v[:3], qmin=v[3], qmax=v[4], grad_scale=0.5, **way)

    expected = np.zeros((5, 5))
    if code is not None:
        expected[1, [2, code]] = -0.25, 0.5
    hessian = jax.jit(jax.hessian(quantize))(jnp.float32([x, 0.5, 1, -8, 7]))
    assert_near(hessian, expected + expected.T, atol=1e-6)
