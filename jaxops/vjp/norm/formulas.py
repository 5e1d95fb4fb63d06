"""The arithmetic that all four norms share, over the rows of a ``Backend``.

``inverse`` is one over the standard deviation. A scale or a bias of None stands for 1 or 0.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._formula.fusion import Backend
from jaxops._formula.stable_math import nan_where


class _Terms(NamedTuple):
    """Terms that are still to be summed."""

    dscale: Array  # This is g * standardized.
    dbias: Array  # This is g.
    projected: Array  # This is g * scale * standardized.


def _means(backend: Backend, *terms: Array) -> list[Array]:
    return [total / backend.count for total in backend.sum(*terms)]


def _scaled(x: Array, scale: Array | None) -> Array:
    return x if scale is None else x * scale


def _moments(
    backend: Backend, x: Array, one_pass: bool, first_axes: tuple[int, ...]
) -> tuple[Array, Array]:
    """The mean and the variance. ``mean(x²) - mean(x)²`` would cancel when the mean is large."""
    shift = backend.estimate_mean(x) if one_pass else None
    if shift is None:
        (mean,) = _means(backend, x)
        return mean, _means(backend, (x - mean) * (x - mean))[0]
    # The two differences have opposite signs, or XLA would store the one that both sums read.
    terms = x - shift, (shift - x) * (shift - x)
    offset, square = _means(backend, *backend.partial_sums(terms, first_axes))
    return shift + offset, jnp.maximum(square - offset * offset, 0)


def normalize(
    backend: Backend,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    epsilon: Array,
    *,
    centered: bool,
    one_pass: bool,
    first_axes: tuple[int, ...],
) -> dict[str, Array]:
    """With ``one_pass``, the sums go over ``first_axes`` before the rest of the row."""
    results = {}
    if centered:
        results["mean"], results["variance"] = _moments(backend, x, one_pass, first_axes)
        x = x - results["mean"]
    else:
        (results["variance"],) = _means(backend, x * x)
    inverse = lax.rsqrt(results["variance"] + epsilon)
    out = _scaled(x * inverse, scale)
    return results | {"inverse": inverse, "out": out if bias is None else out + bias}


# Both gradients first sum over ``shared_axes``, the axes of a row along which the parameters do not
# vary. The row's sums and the parameters' gradients then come from one pass.
def gradients_from_input(
    backend: Backend,
    g: Array,
    x: Array,
    mean: Array | None,
    inverse: Array,
    scale: Array | None,
    shared_axes: tuple[int, ...],
    grouped: bool,
    **rest: Any,
) -> dict[str, Array]:
    deviation = x if mean is None else x - mean
    standardized = deviation * inverse
    if grouped and not shared_axes:
        # Repeated for each channel, ``inverse`` is as large as ``x``, and XLA would store it.
        dscale, dbias = g * standardized, g
    else:
        dscale, dbias = backend.partial_sums((g * deviation, g), shared_axes)
        dscale *= inverse
    # A whole term that two sums read would be stored, so then this one is computed by itself.
    projected = _scaled(dscale, scale) if shared_axes else _scaled(g, scale) * standardized
    terms = _Terms(dscale, dbias, projected)
    return _gradients(backend, g, standardized, inverse, scale, terms, **rest)


def gradients_from_output(
    backend: Backend,
    g: Array,
    out: Array,
    inverse: Array,
    scale: Array | None,
    bias: Array | None,
    shared_axes: tuple[int, ...],
    out_dtype: Any,
    **rest: Any,
) -> dict[str, Array]:
    unbiased, reciprocal = (
        out if bias is None else out - bias,
        _reciprocal_or_nan(scale, bias, out_dtype),
    )
    # This needs no division by the scale, so a channel that is lost does not spoil the others.
    projected, dbias = backend.partial_sums((g * unbiased, g), shared_axes)
    terms = _Terms(projected * reciprocal, dbias, projected)
    return _gradients(backend, g, unbiased * reciprocal, inverse, scale, terms, **rest)


def _reciprocal_or_nan(scale: Array | None, bias: Array | None, out_dtype: Any) -> Array:
    """``1 / scale``, or NaN where a rounded output keeps under a third of its input's digits."""
    info = jnp.finfo(out_dtype)
    factor: Any = 1.0 if scale is None else scale
    magnitude = float(info.tiny) if bias is None else jnp.maximum(jnp.abs(bias), float(info.tiny))
    is_lost = jnp.abs(factor) < float(info.eps) ** (2 / 3) * magnitude
    is_lost |= factor == 0  # That bound can underflow.
    return nan_where(is_lost, 1 / factor)


def _gradients(
    backend: Backend,
    g: Array,
    standardized: Array,
    inverse: Array,
    scale: Array | None,
    terms: _Terms,
    *,
    centered: bool,
    g_mean: Array | None,
    g_variance: Array | None,
) -> dict[str, Array]:
    """The statistics' cotangents come divided among the elements."""
    scaled = _scaled(g, scale)
    if centered:
        projection, offset = _means(backend, terms.projected, _scaled(terms.dbias, scale))
        scaled -= offset
    else:
        (projection,) = _means(backend, terms.projected)
    dx = inverse * (scaled - standardized * projection)
    if g_mean is not None:
        dx += g_mean
    if g_variance is not None:
        dx += 2 * g_variance * standardized / inverse
    depsilon = -0.5 * inverse * inverse * terms.projected
    return {"x": dx, "scale": terms.dscale, "bias": terms.dbias, "epsilon": depsilon}
