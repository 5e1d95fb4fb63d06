"""The slope of GELU and SiLU from their output and the side of the minimum that the input was on.

The idea is from Novikov and Oseledets, "Inverted Activations". Near the minimum the slope goes as
the square root of the height above it, so the polynomials are in variables with that shape.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.dtypes import cast
from jaxops._formula.fusion import Backend
from jaxops._formula.stable_math import clamp, polynomial, select, with_slope
from jaxops.vjp.elementwise.rules import Rule

LEFT_REACH = 3.5  # From this sqrt(-log(y / y_min)) on, the slope is under 1e-5.
_FLOOR = 1e-12  # This keeps the derivatives of the root and the logarithm finite.
_NEARLY_FLAT = 0.03  # Below this slope, the polynomials' own derivatives are too rough.
_LEAST_SLOPE = 2e-4


@dataclass(frozen=True)
class Inverse:
    """Each polynomial takes its variable mapped from [0, reach] to [-1, 1].

    A second derivative reaches the slope only through the saved output, whose tangent vanishes at
    the minimum. So ``saved_output`` keeps that tangent away from 0, and ``slope`` divides by the
    same number again.
    """

    x_min: float
    y_min: float
    right_reach: float  # From this sqrt(y - y_min) on, the slope is taken as 1.
    right: tuple[float, ...]  # This polynomial is the slope.
    left: tuple[float, ...]  # This one is the slope divided by y / y_min.
    curvature: tuple[float, ...]  # Near the minimum it is this polynomial in the slope.

    def slope(self, backend: Backend, out: Array, is_right: Array) -> Array:
        slope = self._fitted_slope(out, is_right)
        per_output = polynomial(self.curvature, slope) / _away_from_zero(slope, is_right)
        return select(
            self._is_near_minimum(out, slope), backend.with_slope(slope, out, per_output), slope
        )

    def saved_output(self, x: Array, out: Array) -> Array:
        info, is_right = jnp.finfo(out.dtype), x > self.x_min
        # XLA may skip a cast to 16 bits and back, but this must see what the backward pass sees.
        rounded = lax.reduce_precision(cast(out, x.dtype), info.nexp, info.nmant)
        slope = self._fitted_slope(rounded, is_right)
        nonzero = with_slope(out, x, _away_from_zero(slope, is_right))
        return select(self._is_near_minimum(rounded, slope), nonzero, out)

    def _is_near_minimum(self, out: Array, slope: Array) -> Array:
        return (jnp.abs(slope) < _NEARLY_FLAT) & (out < self.y_min / 2)

    def _fitted_slope(self, out: Array, is_right: Array) -> Array:
        ratio = select(is_right, 1, out / self.y_min)
        depth = -jnp.log(select(ratio < _FLOOR, _FLOOR, ratio))
        reach = select(is_right, self.right_reach, LEFT_REACH)
        squared = select(is_right, out - self.y_min, depth)
        bounded = clamp(squared / (reach * reach), _FLOOR, 1.0)
        t = 2 * bounded * lax.rsqrt(bounded) - 1
        right = select(bounded == 1, 1, polynomial(self.right, t))
        return select(is_right, right, ratio * polynomial(self.left, t))


def _away_from_zero(slope: Array, is_right: Array) -> Array:
    return select(is_right, jnp.maximum(slope, _LEAST_SLOPE), jnp.minimum(slope, -_LEAST_SLOPE))


# From scripts/fit_inverses.py.
# fmt: off
INVERSES = {
    "tanh_gelu": Inverse(
        x_min=-0.7524614221, y_min=-0.1700407506, right_reach=2.25,
        right=(1.1208776, 0.2072826, -1.3746713, 0.4487137, 1.6260072, 0.6042795, -1.41995,
               -1.892932, 0.4497254, 1.6386547, 0.2701911, -0.5060968, -0.172234),
        left=(-0.4813008, -0.4904837, -0.0898144, -0.0173437, 0.0189216, -0.0442162),
        curvature=(0.4304, 1.80646, -4.01359),
    ),
    "exact_gelu": Inverse(
        x_min=-0.7517915247, y_min=-0.1699712075, right_reach=2.3,
        right=(1.1249743, 0.145724, -1.4158266, 0.6821617, 1.9959808, 0.2571537, -2.5596171,
               -1.7039519, 2.0625241, 1.673875, -0.8307881, -0.5551173, 0.1227172),
        left=(-0.4594085, -0.4063424, 0.0153289, 0.0137413, -0.0078852, -0.0592087),
        curvature=(0.43149, 1.80554, -4.03746),
    ),
    "silu": Inverse(
        x_min=-1.2784645428, y_min=-0.2784645428, right_reach=3.7,
        right=(1.0790134, -0.2290956, -0.2970244, 1.8669555, -1.6968106, -2.0093495, 3.1556114,
               1.5018914, -3.0524218, -0.8567118, 1.7452941, 0.2263662, -0.4336939),
        left=(-0.2328259, -0.0575456, 0.0642366, -0.0539703, 0.0312806, -0.0256786),
        curvature=(0.21781, 1.34784, -2.96442),
    ),
}
# fmt: on


_ERROR_BOUNDS = {"float32": 5e-4, "float16": 1e-2, "bfloat16": 2e-2}


def _gelu(approximate: bool) -> Inverse:
    return INVERSES["tanh_gelu" if approximate else "exact_gelu"]


def _gelu_gradient(
    backend: Backend, g: Array, out: Array, branch: Array, approximate: bool
) -> Array:
    return g * _gelu(approximate).slope(backend, out, branch)


def _silu_gradient(backend: Backend, g: Array, out: Array, branch: Array) -> Array:
    return g * INVERSES["silu"].slope(backend, out, branch)


GELU = Rule(
    {"x": _gelu_gradient},
    bits=1,
    branch=lambda x, approximate: x > _gelu(approximate).x_min,
    saved_output=lambda x, out, approximate: _gelu(approximate).saved_output(x, out),
    error_bounds=_ERROR_BOUNDS,
)
SILU = Rule(
    {"x": _silu_gradient},
    bits=1,
    branch=lambda x: x > INVERSES["silu"].x_min,
    saved_output=lambda x, out: INVERSES["silu"].saved_output(x, out),
    error_bounds=_ERROR_BOUNDS,
)
