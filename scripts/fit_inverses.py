"""Fit the polynomials of the inverted activations: ``python -m scripts.fit_inverses``."""

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from jaxops.vjp.elementwise.inverted import LEFT_REACH, Inverse
from tests.support.closed_forms import CURVES, Curve, Exact

RIGHT_DEGREE, LEFT_DEGREE = 12, 5
# The closed form, and how far right its slope still differs from 1 by 2e-5.
FUNCTIONS = {
    "tanh_gelu": ("gelu", 2.25),
    "exact_gelu": ("gelu, approximate=False", 2.3),
    "silu": ("silu", 3.7),
}


def _solve(curve: Curve, targets: np.ndarray, low: float, high: float) -> np.ndarray:
    """Bisect for where ``curve``, which rises from ``low`` to ``high``, meets each target."""
    lows, highs = np.full_like(targets, low), np.full_like(targets, high)
    for _ in range(80):
        middle = (lows + highs) / 2
        short = curve(middle) < targets
        lows, highs = np.where(short, middle, lows), np.where(short, highs, middle)
    return lows


def _fit(exact: Exact, right_reach: float) -> Inverse:
    x_min = _solve(exact.slope, np.zeros(1), -2, 0)
    y_min = exact.value(x_min).item()
    t = np.cos(np.linspace(0, np.pi, 400))

    def coefficients(
        targets: np.ndarray, degree: int, weights: np.ndarray | None = None
    ) -> tuple[float, ...]:
        fitted = Chebyshev.fit(t, targets, degree, w=weights).convert(kind=Polynomial)
        return tuple(round(float(c), 7) for c in fitted.coef)

    right = _solve(exact.value, y_min + (right_reach * (t + 1) / 2) ** 2, x_min.item(), 40)
    ratio = np.exp(-((LEFT_REACH * (t + 1) / 2) ** 2))
    left = _solve(exact.value, y_min * ratio, x_min.item(), -20)
    x = x_min + 0.06 * t
    curvature = (exact.slope(x + 1e-5) - exact.slope(x - 1e-5)) / 2e-5
    near_minimum = Polynomial.fit(exact.slope(x), curvature, 2).convert()
    return Inverse(
        round(x_min.item(), 10),
        round(y_min, 10),
        right_reach,
        coefficients(exact.slope(right), RIGHT_DEGREE),
        coefficients(exact.slope(left) / ratio, LEFT_DEGREE, np.sqrt(ratio)),
        tuple(round(float(c), 5) for c in near_minimum.coef),
    )


def fit() -> dict[str, Inverse]:
    curves = {str(exact): exact for exact in CURVES}
    return {name: _fit(curves[key], reach) for name, (key, reach) in FUNCTIONS.items()}


if __name__ == "__main__":
    print("INVERSES =", fit())
