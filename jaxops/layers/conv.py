"""Convolution layers. NNX and Linen give their settings the same names."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.checks import reject
from jaxops._base.windows import WindowAxis, window_geometry
from jaxops.layers.shell import choices, real_floats
from jaxops.vjp.spatial.conv import conv

_PAD_MODES = {"CIRCULAR": "wrap", "REFLECT": "reflect"}


def window_of(layer: Any) -> tuple[int, ...]:
    size = layer.kernel_size
    return (size,) if isinstance(size, int) else tuple(size)


def masked(kernel: Array, mask: Array | None) -> Array:
    if mask is None:
        return kernel
    if mask.shape != kernel.shape:
        reject("conv", "mask", f"of the kernel's shape {kernel.shape}", f"shape {mask.shape}")
    return kernel * mask


def serves_flax(layer: Any, x: Array) -> bool:
    unset = ("precision", "preferred_element_type", "conv_general_dilated_cls")
    return (
        1 <= len(window_of(layer)) <= 3
        and (layer.input_dilation is None or bool(np.all(np.equal(layer.input_dilation, 1))))
        and layer.conv_general_dilated in (None, lax.conv_general_dilated)
        and all(getattr(layer, name, None) is None for name in unset)
        and real_floats(x, layer.dtype, layer.param_dtype)
    )


def flax_conv(layer: Any, x: Array, kernel: Array, bias: Array | None) -> Array:
    padding, dilation = layer.padding, layer.kernel_dilation
    if isinstance(padding, str) and padding in (*_PAD_MODES, "CAUSAL"):
        geometry = window_geometry("conv", "x", x.shape, window_of(layer), 1, 0, dilation, True)
        x, padding = _flax_padding(x, padding, geometry)
    geometry_options = {"strides": layer.strides, "padding": padding, "dilation": dilation}
    groups = layer.feature_group_count
    return conv(x, kernel, bias, groups=groups, **geometry_options, **choices(layer))


def _flax_padding(x: Array, name: str, geometry: tuple[WindowAxis, ...]) -> tuple[Array, Any]:
    """``x`` with any padding that is not zeros, and the zeros left for the op to add."""
    if name == "CAUSAL":
        if len(geometry) != 1:
            reject("conv", "padding", f"other than causal for {len(geometry)} axes", repr(name))
        return x, [(geometry[0].span - 1, 0)]
    widths = [(0, 0)] * x.ndim
    for side in geometry:
        widths[side.axis] = ((side.span - 1) // 2, side.span // 2)
    return jnp.pad(x, widths, _PAD_MODES[name]), "VALID"
