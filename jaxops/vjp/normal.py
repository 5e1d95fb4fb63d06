"""The standard normal distribution, from one exponential."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxops.vjp import maths

# P(X > d) = exp(-d² / 2) · t · TAIL(t) with t = 1 / (1 + TAIL_STRETCH · d), to a relative 4e-8.
# Mosaic has no erfc, and 1 + erf loses the tail. From scripts/fit_normal_tail.py.
TAIL_STRETCH = 0.35
TAIL = (
    0.1396197414,
    0.1398934123,
    0.119586496,
    0.1065464492,
    -0.0257046323,
    0.1631289065,
    -0.2593214496,
    0.1457799057,
    -0.02952884762,
)


def tail_and_density(distance: Array) -> tuple[Array, Array]:
    """``P(X > distance)`` and the density there, for a distance of at least 0."""
    bell = jnp.exp(-0.5 * (distance * distance))
    if distance.dtype == jnp.float64:
        tail = 0.5 * lax.erfc(distance * math.sqrt(0.5))
    else:
        t = 1 / (1 + TAIL_STRETCH * distance)
        tail = bell * (t * maths.polynomial(TAIL, t))
    return tail, bell / math.sqrt(2 * math.pi)
