"""Smooth ops that save their input alone and compute the slope from it in one pass."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._base.checks import (
    check_operand,
    reject,
)
from jaxops._formula import stable_math
from jaxops._formula.fusion import Backend
from jaxops._formula.stable_math import select
from jaxops.vjp.core.call import apply
from jaxops.vjp.core.record import Draw, Formula, Math
from jaxops.vjp.elementwise import inverted
from jaxops.vjp.elementwise.rules import Pointwise, Rule, blocked


def _rules(from_input: Formula) -> dict[str, Rule]:
    return {"input": Rule({"x": from_input})}


# 1 + tanh(u) is written 2 * sigmoid(2 * u), which keeps the negative tail.
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _gap_to_relu(x: Array, approximate: bool) -> tuple[Array, Array]:
    """How far GELU lies below ReLU, and that gap's slope in ``|x|``."""
    distance = select(x >= 0, x, -x)
    distance = select(distance > stable_math.SATURATION, stable_math.SATURATION, distance)
    if approximate:
        square = distance * distance
        decay = jnp.exp(distance * (-_GELU_LINEAR - _GELU_CUBIC * square))
        rest = 1 / (1 + decay)
        tail = decay * rest
        density = (_GELU_LINEAR + 3 * _GELU_CUBIC * square) * (tail * rest)
    else:
        tail, density = stable_math.tail_and_density(distance)
    return distance * tail, tail - distance * density


def _gelu(x: Array, approximate: bool) -> Array:
    return select(x >= 0, x, 0) - _gap_to_relu(x, approximate)[0]


def _gelu_gradient(g: Array, x: Array, approximate: bool) -> Array:
    slope = _gap_to_relu(x, approximate)[1]
    return g * select(x >= 0, 1 - slope, slope)


_GELU = Pointwise(
    "gelu",
    value=_gelu,
    rules=_rules(_gelu_gradient) | {"inverted": inverted.GELU},
).declare(
    math=Math("out = x * cdf(x)", "dx = g * (cdf(x) + x * pdf(x))"),
    stock=jax.nn.gelu,
    samples=[{"x": Draw()}, {"x": Draw(), "approximate": False}],
)


def gelu(
    x: ArrayLike,
    approximate: bool = True,
    *,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``x * Φ(x)``, with the normal distribution ``Φ`` exact or in its tanh approximation.

    Residuals: ``"input"``, or ``"inverted"``, which saves the output and one bit, and gives the
    slope to within 5e-4 in float32 and 2e-2 in bfloat16.

    >>> print(f"{jax.grad(jaxops.gelu)(1.0, approximate=False):.4f}")
    1.0833
    """
    if approximate not in (True, False):
        reject("gelu", "approximate", "True or False", repr(approximate), TypeError)
    return apply(_GELU, {"x": x}, residual, implementation, approximate=bool(approximate))


def _silu_gradient(g: Array, x: Array) -> Array:
    rising, falling = stable_math.logistic_pair(x)
    return g * (rising * (1 + stable_math.clamp(x) * falling))


_SILU = Pointwise(
    "silu",
    value=lambda x: stable_math.gate(x, lax.logistic(stable_math.clamp(x))),
    rules=_rules(_silu_gradient) | {"inverted": inverted.SILU},
).declare(
    math=Math("out = x * sigmoid(x)", "dx = g * sigmoid(x) * (1 + x * sigmoid(-x))"),
    stock=jax.nn.silu,
)


def silu(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """``x * sigmoid(x)``, also exported as ``swish``.

    Residuals: ``"input"``, or ``"inverted"``, which saves the output and one bit, and gives the
    slope to within 5e-4 in float32 and 2e-2 in bfloat16.

    >>> print(f"{jax.grad(jaxops.silu)(0.0):.4f}")
    0.5000
    """
    return apply(_SILU, {"x": x}, residual, implementation)


def _mish_weight(x: Array) -> tuple[Array, Array]:
    """``tanh(softplus(x))`` and ``x`` times its slope, as ratios in one exponential."""
    x = stable_math.clamp(x, high=21.0)  # the weight is 1 to float64 precision from here on
    growth = jnp.exp(x)
    numerator = growth * (growth + 2)
    inverse = 1 / (numerator + 2)
    return numerator * inverse, 4 * x * (growth * inverse) * ((growth + 1) * inverse)


_MISH = Pointwise(
    "mish",
    value=lambda x: stable_math.gate(x, _mish_weight(x)[0]),
    rules=_rules(lambda g, x: g * jnp.add(*_mish_weight(x))),
).declare(
    math=Math(
        "t = tanh(log(1 + exp(x))); out = x * t", "dx = g * (t + x * (1 - t**2) * sigmoid(x))"
    ),
    stock=jax.nn.mish,
)


def mish(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """``x * tanh(softplus(x))``.

    Residual: ``"input"``.

    >>> print(f"{jax.grad(jaxops.mish)(0.0):.4f}")
    0.6000
    """
    return apply(_MISH, {"x": x}, residual, implementation)


def _hard_silu(x: Array) -> Array:
    middle = stable_math.clamp(x, -3.0, 3.0)
    return select(x >= 3, x, blocked(middle * (middle + 3) / 6, x <= -3))


_HARD_SILU = Pointwise(
    "hard_silu",
    value=_hard_silu,
    rules=_rules(lambda g, x: blocked(g * select(x >= 3, 1, (x + 1.5) / 3), x <= -3)),
).declare(
    math=Math("out = x * clip(x + 3, 0, 6) / 6", "dx = g * where(abs(x) < 3, x / 3 + 0.5, x > 0)"),
    stock=jax.nn.hard_silu,
)


def hard_silu(
    x: ArrayLike, *, residual: str | None = None, implementation: str | None = None
) -> Array:
    """``x * hard_sigmoid(x)``, also exported as ``hard_swish``. The slope is 0 at -3 and 1 at 3.

    Residual: ``"input"``.

    >>> print(f"{jax.grad(jaxops.hard_silu)(0.0):.4f}")
    0.5000
    """
    return apply(_HARD_SILU, {"x": x}, residual, implementation)


_LOG = Pointwise("log", value=lambda x: jnp.log(x), rules=_rules(lambda g, x: g / x)).declare(
    math=Math("out = log(x)", "dx = g / x"),
    stock=lambda x: jnp.log(x),
    samples=[{"x": Draw(low=0.2)}],
)


def log(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """The natural logarithm, with slope ``1 / x``.

    Residual: ``"input"``.

    >>> print(f"{jax.grad(jaxops.log)(4.0):.4f}")
    0.2500
    """
    return apply(_LOG, {"x": x}, residual, implementation)


_SIN = Pointwise(
    "sin", value=lambda x: jnp.sin(x), rules=_rules(lambda g, x: g * jnp.cos(x))
).declare(math=Math("out = sin(x)", "dx = g * cos(x)"), stock=lambda x: jnp.sin(x))


def sin(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """The sine, with slope ``cos(x)``.

    Residual: ``"input"``.

    >>> print(f"{jax.grad(jaxops.sin)(0.0):.4f}")
    1.0000
    """
    return apply(_SIN, {"x": x}, residual, implementation)


_COS = Pointwise(
    "cos", value=lambda x: jnp.cos(x), rules=_rules(lambda g, x: -g * jnp.sin(x))
).declare(math=Math("out = cos(x)", "dx = -g * sin(x)"), stock=lambda x: jnp.cos(x))


def cos(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """The cosine, with slope ``-sin(x)``.

    Residual: ``"input"``.

    >>> print(f"{jax.grad(jaxops.cos)(1.0):.4f}")
    -0.8415
    """
    return apply(_COS, {"x": x}, residual, implementation)


_SQUARE = Pointwise(
    "square", value=lambda x: x * x, rules=_rules(lambda g, x: 2 * (g * x)), keeps_integers=True
).declare(math=Math("out = x**2", "dx = 2 * g * x"), stock=lambda x: jnp.square(x))


def square(
    x: ArrayLike, *, residual: str | None = None, implementation: str | None = None
) -> Array:
    """``x * x``, with slope ``2 * x``.

    Residual: ``"input"``.

    >>> print(f"{jax.grad(jaxops.square)(3.0):.4f}")
    6.0000
    """
    return apply(_SQUARE, {"x": x}, residual, implementation)


def _base(x: Array, exponent: Array) -> Array:
    """``x``, except that ``0**0`` becomes ``1**0``, which has the same value and a slope of 0."""
    return select((x == 0) & (exponent == 0), 1, x)


def _power(x: Array, exponent: Array, integer: int | None) -> Array:
    return (
        jnp.power(_base(x, exponent), exponent) if integer is None else _integer_power(x, integer)
    )


def _integer_power(x: Array, exponent: int) -> Array:
    # Mosaic has no negative integer powers.
    if exponent < 0:
        return _integer_power(1 / x, -exponent)
    return x**exponent if exponent > 1 else x if exponent else jnp.ones_like(x)


def _power_gradient(
    backend: Backend, g: Array, x: Array, exponent: Array, integer: int | None
) -> Array:
    if integer is not None:
        return g * (integer * _integer_power(x, integer - 1 if integer else 0))
    lowered = exponent - 1
    return g * (exponent * backend.power(_base(_base(x, exponent), lowered), lowered))


def _exponent_gradient(backend: Backend, g: Array, x: Array, exponent: Array) -> Array:
    value = backend.power(x, exponent)
    flat = (x == 0) | (value == 0)
    return blocked(g * value * jnp.log(select(flat, 1, x)), flat)


_POWER = Pointwise(
    "power",
    operands=("x", "exponent"),
    value=_power,
    rules={"input": Rule({"x": _power_gradient, "exponent": _exponent_gradient})},
    keeps_integers=True,
).declare(
    math=Math("out = x**exponent", "dx = g * exponent * x**(exponent - 1)"),
    stock=lambda x, exponent: jnp.power(x, exponent),
    samples=[
        {"x": Draw(), "exponent": 3},
        {"x": Draw(low=0.5), "exponent": Draw(("features",), -1.5, 2)},
    ],
)


def power(
    x: ArrayLike,
    exponent: ArrayLike,
    *,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``x ** exponent``, with slope ``exponent * x ** (exponent - 1)``, and 0 for ``0 ** 0``.

    Residual: ``"input"``.

    >>> print(f"{jax.grad(jaxops.power)(2.0, 3):.4f}")
    12.0000
    """
    check_operand("power", "x", x)
    integer = exponent if type(exponent) is int else None
    if integer is not None and integer < 0 and not jnp.issubdtype(jnp.result_type(x), jnp.inexact):
        reject("power", "exponent", "at least 0 when x and it are integers", exponent, TypeError)
    return apply(_POWER, {"x": x, "exponent": exponent}, residual, implementation, integer=integer)
