"""Building blocks that keep their tails accurate, using only operations that Mosaic GPU has."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

# exp(-SATURATION) is 0 even in float64, and its cube is far from overflowing float32.
SATURATION = 1e3


def clamp(x: Array, low: float = -SATURATION, high: float = SATURATION) -> Array:
    """Bound ``x``, so that a factor that has reached 0 never meets an infinite one."""
    return jnp.where(x < low, low, jnp.where(x > high, high, x))


def gate(x: Array, weight: Array) -> Array:
    """``x * weight`` for a weight that vanishes at -inf, where the product's limit is 0."""
    return jnp.where(x < -SATURATION, -SATURATION, x) * weight


def minus_abs(x: Array) -> Array:
    """``-|x|``, differentiated at 0 as on the ``x >= 0`` side, like the formulas that use it."""
    return jnp.where(x >= 0, -x, x)


def logistic_pair(x: Array) -> tuple[Array, Array]:
    """``sigmoid(x)`` and ``1 - sigmoid(x)`` from one exponential, with no cancellation."""
    decay = jnp.exp(minus_abs(x))
    large = 1 / (1 + decay)
    small = decay * large
    return jnp.where(x >= 0, large, small), jnp.where(x >= 0, small, large)


def expm1(x: Array) -> Array:
    """``exp(x) - 1``, accurate near 0."""
    return jnp.tanh(x / 2) * (jnp.exp(x) + 1)


def one_minus_exp(x: Array) -> Array:
    """``1 - exp(x)`` for ``x <= 0``, from one transcendental."""
    half = jnp.tanh(x * -0.5)
    return 2 * half / (1 + half)


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    """Horner's rule, lowest power first."""
    result = coefficients[-1] * x + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result
