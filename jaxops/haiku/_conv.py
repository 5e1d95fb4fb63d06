"""Subclasses of Haiku's convolutions."""

from typing import Any

import haiku as hk
import jax.numpy as jnp
from jax import Array

from jaxops._base.checks import reject
from jaxops.haiku._base import Chooses, drop_in, weights_and_bias
from jaxops.layers.conv import masked
from jaxops.layers.shell import choices, real_floats, stock_call
from jaxops.vjp.spatial.conv import conv


def conv_parameters(layer: Any, x: Array) -> tuple[Array, Array | None]:
    rank, features = layer.num_spatial_dims, layer.output_channels
    if x.ndim not in (rank + 1, rank + 2):
        reject("conv", "inputs", f"of rank {rank + 1} or {rank + 2}", f"shape {x.shape}")
    axis = channel_axis(layer)
    shape = (*layer.kernel_shape, x.shape[axis] // layer.feature_group_count, features)
    w, b = weights_and_bias(layer, shape, (features,) + (1,) * (-1 - axis), x.dtype)
    return masked(w, layer.mask), b


def channel_axis(layer: Any) -> int:
    return -1 if layer.channel_index == -1 else -1 - layer.num_spatial_dims


def convolve(layer: Any, x: Array, w: Array, b: Array | None, **chosen: Any) -> Array:
    last = layer.channel_index == -1
    return conv(
        x,
        w if last else jnp.moveaxis(w, (-1, -2), (0, 1)),  # Haiku has one kernel layout for both
        None if b is None else b.ravel(),
        strides=layer.stride,
        padding=layer.padding,
        dilation=layer.kernel_dilation,
        groups=layer.feature_group_count,
        layout="channels_last" if last else "channels_first",
        **chosen,
    )


class _Conv(Chooses):
    _op = "conv"

    def __call__(self, inputs: Array, *, precision: Any = None) -> Array:
        if precision is not None or not real_floats(inputs):
            return stock_call(self)(inputs, precision=precision)
        inputs = jnp.asarray(inputs)
        return convolve(self, inputs, *conv_parameters(self, inputs), **choices(self))


@drop_in
class Conv1D(_Conv, hk.Conv1D):
    """``hk.Conv1D`` on ``jaxops.conv``."""


@drop_in
class Conv2D(_Conv, hk.Conv2D):
    """``hk.Conv2D`` on ``jaxops.conv``."""


@drop_in
class Conv3D(_Conv, hk.Conv3D):
    """``hk.Conv3D`` on ``jaxops.conv``."""
