"""Tails, kinks, infinities and masked slots, against closed forms."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import INF, NAN, assert_near, every_way, launches_kernel, pull_back, ways

pytestmark = pytest.mark.usefixtures("quick_compile")
SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def in_every_way(name, x, cotangent=1.0, **arguments):
    """The value and the gradient from each residual and from autodiff."""
    x, function = jnp.asarray(x, jnp.float32), getattr(jaxops, name)
    for way in ways(name):
        yield pull_back(functools.partial(function, **arguments, **way), x, cotangent=cotangent)


# Inputs, values, slopes.
LIMITS_AND_KINKS = [
    ("relu", {}, [-INF, 0, INF], [0, 0, INF], [0, 0, 1]),
    ("relu6", {}, [-INF, 0, 6, INF], [0, 0, 6, 6], [0, 0, 0, 0]),
    ("leaky_relu", {"negative_slope": 0.1}, [-INF, 0, INF], [-INF, 0, INF], [0.1, 0.1, 1]),
    ("leaky_relu", {"negative_slope": 0.0}, [-INF, -1], [0, 0], [0, 0]),
    ("leaky_relu", {"negative_slope": -2.0}, [-1, 1], [2, 1], [-2, 1]),
    ("hard_tanh", {}, [-INF, -1, 1, INF], [-1, -1, 1, 1], [0, 1, 1, 0]),
    ("hard_sigmoid", {}, [-INF, -3, 2.9999998, 3, INF], [0, 0, 1, 1, 1], [0, 0, 1 / 6, 0, 0]),
    ("clip", {"min": -1.0, "max": 1.0}, [-INF, -1, 0, 1, 2], [-1, -1, 0, 1, 1], [0, 1, 1, 1, 0]),
    ("clip", {"min": 2.0, "max": 1.0}, [0, 1.5, 3], [1, 1, 1], [0, 0, 0]),
    ("clip", {}, [-INF, 1], [-INF, 1], [1, 1]),
    ("abs", {}, [-INF, 0, INF], [INF, 0, INF], [-1, 0, 1]),
    ("sigmoid", {}, [-INF, INF], [0, 1], [0, 0]),
    ("tanh", {}, [-INF, INF], [-1, 1], [0, 0]),
    ("exp", {}, [-INF, INF], [0, INF], [0, INF]),
    ("sqrt", {}, [0, INF], [0, INF], [INF, 0]),
    ("elu", {"alpha": 0.5}, [-INF, 0, INF], [-0.5, 0, INF], [0, 0.5, 1]),
    ("elu", {"alpha": -1.0}, [-math.log(2), 0.5], [0.5, 0.5], [-0.5, 1]),
    ("celu", {"alpha": 2.0}, [-INF, 0, INF], [-2, 0, INF], [0, 1, 1]),
    ("celu", {"alpha": -1.0}, [-math.log(2)], [-1], [2]),
    ("selu", {}, [0, INF], [0, INF], [SELU_SCALE * SELU_ALPHA, SELU_SCALE]),
    ("softplus", {}, [-INF, 0, INF], [0, math.log(2), INF], [0, 0.5, 1]),
    ("log_sigmoid", {}, [-INF, 0, INF], [-INF, -math.log(2), 0], [1, 0.5, 0]),
    ("gelu", {}, [-INF, 0, INF], [0, 0, INF], [0, 0.5, 1]),
    ("gelu", {"approximate": False}, [-INF, 0, INF], [0, 0, INF], [0, 0.5, 1]),
    ("gelu", {"approximate": False}, [-1, 1], [-0.15865525, 0.84134475], [-0.08331547, 1.0833155]),
    ("gelu", {}, [-6], [-8.4396467e-11], [-7.7099739e-10]),
    ("silu", {}, [-INF, 0, INF], [0, 0, INF], [0, 0.5, 1]),
    ("mish", {}, [-INF, 0, INF], [0, 0, INF], [0, 0.6, 1]),
    ("hard_silu", {}, [-INF, -3, 3, INF], [0, 0, 3, INF], [0, 0, 1, 1]),
    ("log", {}, [0, INF], [-INF, INF], [INF, 0]),
    ("square", {}, [-INF, 0], [INF, 0], [-INF, 0]),
    ("power", {"exponent": 0}, [0, 2, INF], [1, 1, 1], [0, 0, 0]),
    ("power", {"exponent": 0.0}, [0, 2, INF], [1, 1, 1], [0, 0, 0]),
    ("power", {"exponent": 1.0}, [0, -2], [0, -2], [1, 1]),
    ("power", {"exponent": 3.0}, [0, -2], [0, -8], [0, 12]),
    ("power", {"exponent": -2}, [-2, INF], [0.25, 0], [0.25, 0]),
    ("power", {"exponent": 0.5}, [0, 4], [0, 2], [INF, 0.25]),
    ("nans_to", {"value": 0.0}, [NAN, INF, 1], [0, INF, 1], [0, 1, 1]),
]
EDGES = pytest.mark.parametrize(("name", "arguments", "x", "values", "slopes"), LIMITS_AND_KINKS)


@EDGES
def test_limits_and_kinks(name, arguments, x, values, slopes):
    for value, slope in in_every_way(name, x, **arguments):
        assert_near(value, values)
        assert_near(slope, slopes)


@pytest.mark.one_in(3)
@EDGES
def test_limits_and_kinks_in_the_kernel(name, arguments, x, values, slopes):
    function = functools.partial(getattr(jaxops, name), **arguments, implementation="interpret")
    x = np.resize(np.float32(x), 1024)
    assert launches_kernel(function, x)
    _, slope = pull_back(function, x)
    assert_near(slope, np.resize(slopes, 1024))


@pytest.mark.parametrize("name", sorted({row[0] for row in LIMITS_AND_KINKS} - {"nans_to"}))
def test_nan_in_gives_nan_out(name):
    arguments = {"power": {"exponent": 2.5}, "clip": {"min": 0.0, "max": 1.0}}.get(name, {})
    assert np.isnan(getattr(jaxops, name)(NAN, **arguments))


@pytest.mark.parametrize("bound", ["min", "max"])
def test_a_nan_bound_gives_nan(bound):
    assert np.isnan(jaxops.clip(1.0, **{bound: NAN}))


@pytest.mark.parametrize(
    ("name", "dtype", "x", "slope", "rtol"),
    [
        ("sigmoid", "float32", 18.0, 1 / (2 + 2 * math.cosh(18)), 1e-6),
        ("sigmoid", "bfloat16", 6.5, 1 / (2 + 2 * math.cosh(6.5)), 2**-8),
        ("tanh", "float32", -9.5, math.cosh(9.5) ** -2, 1e-6),
        ("elu", "float64", -40.0, math.exp(-40), 1e-14),
        ("softplus", "float64", -40.0, 1 / (1 + math.exp(40)), 1e-14),
    ],
)
def test_the_input_keeps_the_tail(name, dtype, x, slope, rtol):
    function = functools.partial(getattr(jaxops, name), residual="input")
    with jax.enable_x64(dtype == "float64"):
        assert_near(jax.grad(function)(jnp.asarray(x, dtype)), slope, rtol)


@every_way("gelu")
def test_the_cube_in_gelu_does_not_overflow_float16(way):
    value, slope = pull_back(functools.partial(jaxops.gelu, **way), jnp.float16([160, -160, 300]))
    assert_near(value, [160, 0, 300])
    assert_near(slope, [1, 0, 1])


@pytest.mark.parametrize("cotangent", [INF, NAN])
@pytest.mark.parametrize(
    ("name", "arguments", "x"),
    [
        ("relu", {}, -1),
        ("relu6", {}, 7),
        ("hard_tanh", {}, 2),
        ("hard_sigmoid", {}, 4),
        ("hard_silu", {}, -4),
        ("abs", {}, 0),
        ("clip", {"max": 0.0}, 1),
        ("nans_to", {"value": 1.0}, NAN),
        ("masked_fill", {"mask": True, "value": 1.0}, NAN),
        ("value_mask", {"mask": -1e10, "value": -1e10}, NAN),
        ("lsq_quantize", {"scale": 1.0, "qmin": 0, "qmax": 3}, 9),
    ],
)
def test_a_flat_region_stops_any_cotangent(name, arguments, x, cotangent):
    for value, gradient in in_every_way(name, [x], cotangent, **arguments):
        assert np.isfinite(value).all()
        assert_near(gradient, 0)


@pytest.mark.parametrize(
    ("function", "x", "parameter", "expected"),
    [
        (jaxops.leaky_relu, [-2, INF], 0.0, -2),
        (jaxops.elu, [-INF, INF], 1.0, -1),
        (jaxops.celu, [-INF, INF], 1.0, -1),
        (jaxops.power, [0, 2], 2.0, 4 * math.log(2)),
        (jaxops.power, [INF], -1.0, 0),
        (jaxops.clip, [-1, 0, 1], 0.0, 1),
        (lambda x, max: jaxops.clip(x, None, max), [-1, 0, 1, 2], 0.0, 2),
        (jaxops.nans_to, [NAN, NAN, 1], 0.0, 2),
    ],
)
def test_a_parameter_gets_its_true_gradient(function, x, parameter, expected):
    assert_near(pull_back(function, jnp.float32(x), parameter)[2], expected)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (jaxops.add, 0, 8192),
        (jaxops.subtract, 0, -8192),
        (jaxops.multiply, 1, 8192),
        (jaxops.divide, 1, -8192),
        (jaxops.leaky_relu, -1, -8192),
        (jaxops.clip, 0, 8192),
        (lambda x, bias: jaxops.conv(x, jnp.ones((1, 1, 2, 2), x.dtype), bias), 0, 8192),
    ],
)
def test_broadcast_gradients_are_summed_in_float32(function, x, expected, dtype):
    _, _, gradient = pull_back(function, jnp.full((8, 32, 32, 2), x, dtype), jnp.ones(2, dtype))
    assert gradient.dtype == dtype
    assert_near(gradient, expected)


@pytest.mark.parametrize(
    ("name", "curvature"),
    [("softplus", 0.25), ("log_sigmoid", -0.25), ("silu", 0.5), ("sigmoid", 0), ("mish", 0.64)],
)
def test_second_derivatives_at_zero_where_the_formulas_change_sides(name, curvature):
    for way in ways(name):
        function = functools.partial(getattr(jaxops, name), **way)
        assert_near(jax.jit(jax.hessian(function))(0.0), curvature, atol=1e-7)
