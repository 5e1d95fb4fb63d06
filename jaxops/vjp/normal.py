"""The standard normal distribution, from one exponential."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxops.vjp import maths
from jaxops.vjp.maths import select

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


def cdf_and_density(x: Array) -> tuple[Array, Array]:
    bell = jnp.exp(-0.5 * (x * x))
    if x.dtype == jnp.float64:
        cdf = 0.5 * lax.erfc(x * -math.sqrt(0.5))
    else:
        t = 1 / (1 - TAIL_STRETCH * maths.minus_abs(x))
        tail = bell * (t * maths.polynomial(TAIL, t))
        cdf = select(x >= 0, 1 - tail, tail)
    return cdf, bell / math.sqrt(2 * math.pi)
