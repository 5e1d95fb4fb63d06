"""The arithmetic that all four norms share, over the rows of a ``Backend``.

``inverse`` is one over the standard deviation. A scale or a bias of None stands for 1 or 0.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._formula.fusion import Backend
from jaxops._formula.stable_math import nan_where


def _means(backend: Backend, *terms: Array) -> list[Array]:
    return [total / backend.count for total in backend.sum(*terms)]


def _scaled(x: Array, scale: Array | None) -> Array:
    return x if scale is None else x * scale


def normalize(
    backend: Backend,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    epsilon: Array,
    centered: bool,
) -> dict[str, Array]:
    statistics = {}
    if centered:
        # The mean has a pass of its own: mean(x²) - mean(x)² cancels when the mean is large.
        (statistics["mean"],) = _means(backend, x)
        x = x - statistics["mean"]
    inverse = lax.rsqrt(_means(backend, x * x)[0] + epsilon)
    out = _scaled(x * inverse, scale)
    return statistics | {"inverse": inverse, "out": out if bias is None else out + bias}


def gradients_from_input(
    backend: Backend,
    g: Array,
    x: Array,
    mean: Array | None,
    inverse: Array,
    scale: Array | None,
    **rest: Any,
) -> dict[str, Array]:
    standardized = (x if mean is None else x - mean) * inverse
    projected = _scaled(g, scale) * standardized
    return _gradients(backend, g, standardized, projected, inverse, scale, **rest)


def gradients_from_output(
    backend: Backend,
    g: Array,
    out: Array,
    inverse: Array,
    scale: Array | None,
    bias: Array | None,
    out_dtype: Any,
    **rest: Any,
) -> dict[str, Array]:
    unbiased = out if bias is None else out - bias
    standardized = unbiased * _reciprocal_or_nan(scale, bias, out_dtype)
    # This needs no division by the scale, so a channel that is lost does not spoil the others.
    projected = g * unbiased
    return _gradients(backend, g, standardized, projected, inverse, scale, **rest)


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
    projected: Array,
    inverse: Array,
    scale: Array | None,
    *,
    centered: bool,
    g_mean: Array | None,
    g_variance: Array | None,
) -> dict[str, Array]:
    """``projected`` is ``g * scale * standardized``. The statistics' cotangents are per element."""
    scaled = _scaled(g, scale)
    if centered:
        projection, offset = _means(backend, projected, scaled)
        scaled -= offset
    else:
        (projection,) = _means(backend, projected)
    dx = inverse * (scaled - standardized * projection)
    if g_mean is not None:
        dx += g_mean
    if g_variance is not None:
        dx += 2 * g_variance * standardized / inverse
    epsilon = -0.5 * inverse * inverse * projected
    return {"x": dx, "scale": g * standardized, "bias": g, "epsilon": epsilon}
