"""Activations of the form ``x * weight(x)``. Their slope is computed from the input in one pass."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._base.checks import (
    reject,
)
from jaxops._base.compat import CPU_KEEPS_BARRIERS
from jaxops._dispatch.devices import target_device
from jaxops._formula.stable_math import (
    SATURATION,
    clamp,
    cpu_exp2,
    logistic_pair,
    normal_tail_and_density,
    select,
    weighted,
    zero_where,
)
from jaxops.vjp.core.apply import apply
from jaxops.vjp.core.record import Draw, Math
from jaxops.vjp.elementwise import inverted
from jaxops.vjp.elementwise.rules import declare, from_input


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


# 1 + tanh(u) is written 2 * sigmoid(2 * u), which keeps the negative tail.
_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


def _gap_to_relu(x: Array, approximate: bool) -> tuple[Array, Array]:
    """How far GELU lies below ReLU, and that gap's slope in ``|x|``."""
    distance = jnp.abs(x)
    distance = select(distance > SATURATION, SATURATION, distance)
    if approximate:
        square = distance * distance
        is_float32 = x.dtype == jnp.float32 and not jax.typeof(x).weak_type
        is_fast = is_float32 and CPU_KEEPS_BARRIERS and not target_device([x]).is_gpu
        power, unit = (cpu_exp2, math.log2(math.e)) if is_fast else (jnp.exp, 1.0)
        decay = power(distance * (-_GELU_LINEAR * unit - _GELU_CUBIC * unit * square))
        rest = 1 / (1 + decay)
        tail = decay * rest
        density = (_GELU_LINEAR + 3 * _GELU_CUBIC * square) * (tail * rest)
    else:
        tail, density = normal_tail_and_density(distance)
    return distance * tail, tail - distance * density


def _gelu(x: Array, approximate: bool) -> Array:
    return select(x >= 0, x, 0) - _gap_to_relu(x, approximate)[0]


def _gelu_gradient(g: Array, x: Array, approximate: bool) -> Array:
    slope = _gap_to_relu(x, approximate)[1]
    return g * select(x >= 0, 1 - slope, slope)


_GELU = declare(
    gelu,
    value=_gelu,
    rules=from_input(_gelu_gradient) | {"inverted": inverted.GELU},
    samples=[{"x": Draw()}, {"x": Draw(), "approximate": False}],
    stock=jax.nn.gelu,
    math=Math("out = x * cdf(x)", "dx = g * (cdf(x) + x * pdf(x))"),
)


def silu(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """``x * sigmoid(x)``, also exported as ``swish``.

    Residuals: ``"input"``, or ``"inverted"``, which saves the output and one bit, and gives the
    slope to within 5e-4 in float32 and 2e-2 in bfloat16.

    >>> print(f"{jax.grad(jaxops.silu)(0.0):.4f}")
    0.5000
    """
    return apply(_SILU, {"x": x}, residual, implementation)


def _silu_gradient(g: Array, x: Array) -> Array:
    rising, falling = logistic_pair(x)
    return g * (rising * (1 + clamp(x) * falling))


_SILU = declare(
    silu,
    value=lambda x: weighted(x, lax.logistic(clamp(x))),
    rules=from_input(_silu_gradient) | {"inverted": inverted.SILU},
    stock=jax.nn.silu,
    math=Math("out = x * sigmoid(x)", "dx = g * sigmoid(x) * (1 + x * sigmoid(-x))"),
)


def mish(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """``x * tanh(softplus(x))``.

    Residual: ``"input"``.

    >>> print(f"{jax.grad(jaxops.mish)(0.0):.4f}")
    0.6000
    """
    return apply(_MISH, {"x": x}, residual, implementation)


def _mish_weight(x: Array) -> tuple[Array, Array]:
    """``tanh(softplus(x))`` and ``x`` times its slope, as ratios in one exponential."""
    x = clamp(x, high=21.0)  # From here on the weight is 1 to float64 precision.
    growth = jnp.exp(x)
    numerator = growth * (growth + 2)
    inverse = 1 / (numerator + 2)
    return numerator * inverse, 4 * x * (growth * inverse) * ((growth + 1) * inverse)


_MISH = declare(
    mish,
    value=lambda x: weighted(x, _mish_weight(x)[0]),
    rules=from_input(lambda g, x: g * jnp.add(*_mish_weight(x))),
    stock=jax.nn.mish,
    math=Math(
        "t = tanh(log(1 + exp(x))); out = x * t", "dx = g * (t + x * (1 - t**2) * sigmoid(x))"
    ),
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


def _hard_silu(x: Array) -> Array:
    middle = clamp(x, -3.0, 3.0)
    return select(x >= 3, x, zero_where(x <= -3, middle * (middle + 3) / 6))


def _hard_silu_gradient(g: Array, x: Array) -> Array:
    return zero_where(x <= -3, g * select(jnp.abs(x) >= 3, 1, (x + 1.5) / 3))


_HARD_SILU = declare(
    hard_silu,
    value=_hard_silu,
    rules=from_input(_hard_silu_gradient),
    stock=jax.nn.hard_silu,
    math=Math("out = x * clip(x + 3, 0, 6) / 6", "dx = g * where(abs(x) < 3, x / 3 + 0.5, x > 0)"),
)
