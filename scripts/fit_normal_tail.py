"""Fit ``TAIL`` in ``jaxops/_formula/stable_math.py``: ``python -m scripts.fit_normal_tail``."""

import math

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from jaxops._formula.stable_math import TAIL_STRETCH

DEGREE = 8
FARTHEST = 14.5  # the density underflows float32 before this


def fit() -> tuple[np.ndarray, float]:
    """The coefficients, lowest power first, and their largest relative error."""
    nearest = 1 / (1 + TAIL_STRETCH * FARTHEST)
    t = nearest + (1 - nearest) * (1 + np.cos(np.linspace(0, np.pi, 2000))) / 2
    distance = (1 / t - 1) / TAIL_STRETCH
    tail = np.array([math.erfc(d / math.sqrt(2)) / 2 for d in distance])
    target = tail * np.exp(distance**2 / 2) / t
    polynomial = Chebyshev.fit(t, target, DEGREE, w=1 / target).convert(kind=Polynomial)
    return polynomial.coef, float(np.abs(polynomial(t) / target - 1).max())


if __name__ == "__main__":
    coefficients, error = fit()
    print(f"TAIL = {tuple(float(f'{c:.10g}') for c in coefficients)}  # error {error:.1e}")
