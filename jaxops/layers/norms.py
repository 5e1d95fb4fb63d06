"""Normalisation layers. NNX and Linen give their settings the same names."""

from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.checks import as_axes
from jaxops._base.dtypes import widen
from jaxops._base.shapes import with_rank
from jaxops.layers.shell import choices, real_floats, stock_call
from jaxops.vjp.norm.layout import Layout, along, batch_layout, group_layout, row_layout
from jaxops.vjp.norm.norms import apply_norm


def distinct_axes(op: str, axes: Any, x: Array) -> tuple[int, ...]:
    """Sorted negative axes. The frameworks let an axis be named twice."""
    if isinstance(axes, slice):
        return tuple(range(-x.ndim, 0)[axes])
    listed = axes if isinstance(axes, Iterable) else [axes]
    return tuple(sorted({as_axes(op, axis, x)[0] for axis in listed}))


def normalize(
    layer: Any, x: Array, scale: Any, bias: Any, epsilon: Any, layout: Layout, dtype: Any = None
) -> Any:
    """The layer's op. ``scale`` and ``bias`` broadcast against ``x``, whatever the layout."""
    scale, bias = (
        p if p is None else jnp.reshape(p, with_rank(jnp.shape(p), x.ndim)) for p in (scale, bias)
    )
    # Rounding inside the op keeps the array that it saves the one that the next layer gets.
    dtype = None if dtype is None else np.dtype(jnp.result_type(dtype))
    layout = layout._replace(dtype=dtype, fusible_output=True)
    return apply_norm(layer._op, jnp.asarray(x), scale, bias, epsilon, layout, **choices(layer))


def normalize_with(
    x: Array, mean: Array, variance: Array, scale: Any, bias: Any, epsilon: Any, dtype: Any
) -> Array:
    """Normalise in float32 or wider with given statistics. All arrays broadcast against ``x``."""
    factor = lax.rsqrt(widen(variance) + epsilon)
    out = (widen(x) - widen(mean)) * (factor if scale is None else factor * widen(scale))
    return (out if bias is None else out + widen(bias)).astype(dtype)


def stock_flax_norm(layer: Any) -> Callable[..., Array]:
    """The stock code, with the variance that does not cancel."""
    return stock_call(layer, use_fast_variance=False)


def serves_flax(layer: Any, x: Array, mask: Array | None) -> bool:
    if layer._op == "group_norm" and layer.reduction_axes is not None:
        return False
    return (
        mask is None
        and (layer.axis_name is None or layer._op == "batch_norm")
        and layer.axis_index_groups is None
        and getattr(layer, "force_float32_reductions", True)
        and real_floats(x, layer.dtype, layer.param_dtype)
    )


def flax_feature_axes(layer: Any, x: Array) -> tuple[int, ...]:
    axes = layer.axis if layer._op == "batch_norm" else getattr(layer, "feature_axes", -1)
    return distinct_axes(layer._op, axes, x)


def flax_norm(layer: Any, x: Array, scale: Array | None, bias: Array | None, dtype: Any) -> Any:
    op, features = layer._op, flax_feature_axes(layer, x)
    if op == "batch_norm":
        layout = batch_layout(x, features, layer.axis_name)
    elif op == "group_norm":
        layout = group_layout(x, layer.num_groups or x.shape[-1] // layer.group_size)
    else:
        layout = row_layout(op, x, distinct_axes(op, layer.reduction_axes, x))
    scale, bias = (p if p is None else p.reshape(along(x.shape, features)) for p in (scale, bias))
    return normalize(layer, x, scale, bias, layer.epsilon, layout, dtype)


def flax_frozen_norm(
    layer: Any, x: Array, mean: Array, variance: Array, scale: Any, bias: Any
) -> Array:
    """``BatchNorm`` with its running statistics, which are never rounded to the layer's dtype."""
    shape = along(x.shape, flax_feature_axes(layer, x))
    promoted = jnp.result_type(*(a for a in (x, scale, bias) if a is not None))
    dtype = promoted if layer.dtype is None else layer.dtype
    mean, variance = mean.reshape(shape), variance.reshape(shape)
    scale, bias = (p if p is None else p.reshape(shape) for p in (scale, bias))
    return normalize_with(x, mean, variance, scale, bias, layer.epsilon, dtype)


def moving_average(momentum: Any, average: Array, latest: Array) -> Array:
    return momentum * average + (1 - momentum) * latest
