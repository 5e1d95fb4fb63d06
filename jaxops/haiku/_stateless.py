"""Haiku's dropout and max-pooling."""

from collections.abc import Sequence
from typing import Any

import haiku as hk
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base.checks import as_axes, check_known
from jaxops._base.dtypes import cast, is_float
from jaxops._base.shapes import Shape, with_rank
from jaxops.haiku._base import Chooses, drop_in
from jaxops.layers.shell import choices
from jaxops.layers.stateless import serves_dropout
from jaxops.vjp.core.record import OPS
from jaxops.vjp.elementwise import masking
from jaxops.vjp.spatial import pool


def dropout(
    rng: Array,
    rate: Any,
    x: Array,
    broadcast_dims: Sequence[int] = (),
    *,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``hk.dropout`` on ``jaxops.dropout``."""
    OPS["dropout"].check_choices(residual, implementation)
    check_known("haiku.dropout", "rate", rate, "in [0, 1)", lambda rate: (rate >= 0) & (rate < 1))
    keeps_all = np.isscalar(rate) and rate == 0
    if keeps_all or not serves_dropout(x, broadcast_dims):
        return hk.dropout(rng, rate, x, broadcast_dims)
    x = cast(x, jnp.result_type(x, rate))  # In Haiku an array rate takes part in the promotion.
    return masking.dropout(rng, x, rate, residual=residual, implementation=implementation)


def _per_axis(size: int | Sequence[int], x: Array, channel_axis: int | None) -> Shape:
    """A lone size is for all axes but the first and the channels; a short list is for the last."""
    if not isinstance(size, int):
        return with_rank(tuple(size), x.ndim)
    channels = () if channel_axis is None else as_axes("haiku.max_pool", channel_axis, x)
    return (1, *(1 if axis in channels else size for axis in range(1 - x.ndim, 0)))


def max_pool(
    value: Array,
    window_shape: int | Sequence[int],
    strides: int | Sequence[int],
    padding: str | int,
    channel_axis: int | None = -1,
    *,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``hk.max_pool`` on ``jaxops.max_pool``."""
    OPS["max_pool"].check_choices(residual, implementation)
    x = jnp.asarray(value)
    window, steps = (_per_axis(size, x, channel_axis) for size in (window_shape, strides))
    pooled = [axis for axis, pair in enumerate(zip(window, steps, strict=False)) if pair != (1, 1)]
    is_served = padding in ("SAME", "VALID") or isinstance(padding, int)
    if pooled and len(window) == len(steps) == x.ndim and is_served:
        last = pooled[-1] < x.ndim - 1
        space = slice(pooled[0], x.ndim - last)
        if len(window[space]) <= min(3, x.ndim - 1) and is_float(x):
            options: Any = {"residual": residual, "implementation": implementation}
            options["layout"] = "channels_last" if last else "channels_first"
            if isinstance(padding, int):
                options["padding"] = [padding * (axis in pooled) for axis in range(x.ndim)[space]]
            return pool.max_pool(x, window[space], steps[space], **{"padding": padding} | options)
    return hk.max_pool(value, window_shape, strides, padding, channel_axis)  # type: ignore[arg-type]


@drop_in
class MaxPool(Chooses, hk.MaxPool):
    """``hk.MaxPool`` on ``jaxops.max_pool``."""

    _op = "max_pool"

    def __call__(self, value: Array) -> Array:
        geometry = self.window_shape, self.strides, self.padding, self.channel_axis
        return max_pool(value, *geometry, **choices(self))
