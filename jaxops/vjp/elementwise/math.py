"""Exponentials, logarithms, roots, powers and trigonometry."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._base.checks import (
    as_operand,
    reject,
)
from jaxops._formula.fusion import Backend
from jaxops._formula.stable_math import (
    select,
    zero_where,
)
from jaxops.vjp.core.apply import apply
from jaxops.vjp.core.record import Draw, Math
from jaxops.vjp.elementwise.rules import Rule, declare, from_input, from_output_or_input


def exp(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """``y = e**x``, with slope ``y``.

    Residuals: ``"output"``, ``"input"``.

    >>> print(f"{jax.grad(jaxops.exp)(1.0):.4f}")
    2.7183
    """
    return apply(_EXP, {"x": x}, residual, implementation)


_EXP = declare(
    exp,
    value=lambda x: jnp.exp(x),
    rules=from_output_or_input(lambda g, out: g * out, lambda g, x: g * jnp.exp(x)),
    stock=lambda x: jnp.exp(x),
    math=Math("out = exp(x)", "dx = g * out"),
)


def log(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """The natural logarithm, with slope ``1 / x``.

    Residual: ``"input"``.

    >>> print(f"{jax.grad(jaxops.log)(4.0):.4f}")
    0.2500
    """
    return apply(_LOG, {"x": x}, residual, implementation)


_LOG = declare(
    log,
    value=lambda x: jnp.log(x),
    rules=from_input(lambda g, x: g / x),
    samples=[{"x": Draw(low=0.2)}],
    stock=lambda x: jnp.log(x),
    math=Math("out = log(x)", "dx = g / x"),
)


def sqrt(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """The square root ``y``, with slope ``1 / (2 * y)``.

    Residuals: ``"output"``, ``"input"``.

    >>> print(f"{jax.grad(jaxops.sqrt)(4.0):.4f}")
    0.2500
    """
    return apply(_SQRT, {"x": x}, residual, implementation)


_SQRT = declare(
    sqrt,
    value=lambda x: jnp.sqrt(x),
    # The root of -0.0 is -0.0, and the slope there is +inf all the same.
    rules=from_output_or_input(
        lambda g, out: g / (2 * jnp.abs(out)),
        lambda g, x: g * (lax.rsqrt(zero_where(x == 0, x)) / 2),
    ),
    samples=[{"x": Draw(low=0.2)}],
    stock=lambda x: jnp.sqrt(x),
    math=Math("out = sqrt(x)", "dx = g / (2 * out)"),
)


def square(
    x: ArrayLike, *, residual: str | None = None, implementation: str | None = None
) -> Array:
    """``x * x``, with slope ``2 * x``.

    Residual: ``"input"``.

    >>> print(f"{jax.grad(jaxops.square)(3.0):.4f}")
    6.0000
    """
    return apply(_SQUARE, {"x": x}, residual, implementation)


_SQUARE = declare(
    square,
    value=lambda x: x * x,
    rules=from_input(lambda g, x: 2 * (g * x)),
    keeps_integers=True,
    stock=lambda x: jnp.square(x),
    math=Math("out = x**2", "dx = 2 * g * x"),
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
    x = as_operand("power", "x", x)
    integer = exponent if type(exponent) is int else None
    if integer is not None and integer < 0 and not jnp.issubdtype(jnp.result_type(x), jnp.inexact):
        reject("power", "exponent", "at least 0 when x and it are integers", exponent, TypeError)
    return apply(_POWER, {"x": x, "exponent": exponent}, residual, implementation, integer=integer)


def _base(x: Array, exponent: Array) -> Array:
    """``x``, except that ``0**0`` becomes ``1**0``, which has the same value and a slope of 0."""
    return select((x == 0) & (exponent == 0), 1, x)


def _power(x: Array, exponent: Array, integer: int | None) -> Array:
    if integer is not None:
        return _integer_power(x, integer)
    return jnp.power(_base(x, exponent), exponent)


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
    return zero_where(flat, g) * zero_where(flat, value) * jnp.log(select(flat, 1, x))


_POWER = declare(
    power,
    operands=("x", "exponent"),
    value=_power,
    rules={"input": Rule({"x": _power_gradient, "exponent": _exponent_gradient})},
    keeps_integers=True,
    samples=[
        {"x": Draw(), "exponent": 3},
        {"x": Draw(low=0.5), "exponent": Draw(("features",), -1.5, 2)},
    ],
    stock=lambda x, exponent: jnp.power(x, exponent),
    math=Math("out = x**exponent", "dx = g * exponent * x**(exponent - 1)"),
)


def sin(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """The sine, with slope ``cos(x)``.

    Residual: ``"input"``.

    >>> print(f"{jax.grad(jaxops.sin)(0.0):.4f}")
    1.0000
    """
    return apply(_SIN, {"x": x}, residual, implementation)


_SIN = declare(
    sin,
    value=lambda x: jnp.sin(x),
    rules=from_input(lambda g, x: g * jnp.cos(x)),
    stock=lambda x: jnp.sin(x),
    math=Math("out = sin(x)", "dx = g * cos(x)"),
)


def cos(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """The cosine, with slope ``-sin(x)``.

    Residual: ``"input"``.

    >>> print(f"{jax.grad(jaxops.cos)(1.0):.4f}")
    -0.8415
    """
    return apply(_COS, {"x": x}, residual, implementation)


_COS = declare(
    cos,
    value=lambda x: jnp.cos(x),
    rules=from_input(lambda g, x: -g * jnp.sin(x)),
    stock=lambda x: jnp.cos(x),
    math=Math("out = cos(x)", "dx = -g * sin(x)"),
)
