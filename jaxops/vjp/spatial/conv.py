"""Convolution with a bias, in one to three spatial axes."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._base.checks import (
    as_int,
    as_operand,
    reject,
)
from jaxops._base.dtypes import add_bias, cast, is_float, widen
from jaxops._base.shapes import Shape, sum_to_shape
from jaxops._base.sharding import explicit_spec, free_entry, with_auto_sharding
from jaxops._base.windows import (
    Ints,
    Padding,
    WindowAxis,
    is_channels_last,
    window_geometry,
)
from jaxops._formula.fusion import Values
from jaxops.vjp.core.apply import apply
from jaxops.vjp.core.call import Call
from jaxops.vjp.core.record import Draw, Math, Op, Residual, Saved, register
from jaxops.vjp.spatial import conv_cpu


def conv(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Ints | None = 1,
    padding: Padding = "VALID",
    dilation: Ints | None = 1,
    groups: int = 1,
    layout: str = "channels_last",
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """Cross-correlate ``x`` with ``kernel`` over one to three spatial axes, and add ``bias``.

    Residual: ``"input"``; ``x`` and ``kernel`` are each saved only for the other's gradient.

    Args:
        x: ``(..., H, W, C)``, or ``(..., C, H, W)`` for ``layout="channels_first"``, with any
            number of batch axes.
        kernel: ``(KH, KW, C // groups, F)``, or ``(F, C // groups, KH, KW)`` for channels first.
        bias: ``(F,)`` or ``(F, 1)``.
        strides, dilation: an int, or one per spatial axis. The dilation is the kernel's.
        padding: ``"VALID"``, ``"SAME"``, ``"SAME_LOWER"``, an int, or per axis an int or a pair.

    >>> jaxops.conv(jnp.ones((8, 28, 28, 3)), jnp.ones((3, 3, 3, 16)), strides=2, padding=1).shape
    (8, 14, 14, 16)
    """
    x = as_operand("conv", "x", x)
    kernel = as_operand("conv", "kernel", kernel)
    channels_last, shape = is_channels_last("conv", layout), np.shape(kernel)
    window = shape[:-2] if channels_last else shape[2:]
    if not 1 <= len(window) <= 3 or 0 in window:
        accepted = "an array with 1 to 3 non-empty spatial axes and 2 for channels"
        reject("conv", "kernel", accepted, f"shape {shape}")
    geometry = window_geometry(
        "conv", "x", np.shape(x), window, strides, padding, dilation, channels_last
    )
    settings = _Settings(geometry, as_int("conv", "groups", groups, minimum=1), channels_last)
    operands = {"x": x, "kernel": kernel, "bias": bias}
    return apply(_CONV, operands, residual, implementation, settings=settings)


class _Settings(NamedTuple):
    geometry: tuple[WindowAxis, ...]
    groups: int
    channels_last: bool

    @property
    def channel_axis(self) -> int:
        return -1 if self.channels_last else -len(self.geometry) - 1

    def bias_shape(self, features: int) -> Shape:
        return (features,) + (1,) * (-1 - self.channel_axis)


def _dimensions(rank: int, channels_last: bool) -> tuple[str, str, str]:
    space = "DHW"[-rank:]
    if channels_last:
        return f"N{space}C", f"{space}IO", f"N{space}C"
    return f"NC{space}", f"OI{space}", f"NC{space}"


def _convolve(settings: _Settings, x: Array, kernel: Array) -> Array:
    geometry = settings.geometry
    batch, image = x.shape[: 1 - kernel.ndim], x.shape[1 - kernel.ndim :]
    out = lax.conv_general_dilated(
        x.reshape(math.prod(batch), *image),
        kernel,
        window_strides=[side.stride for side in geometry],
        padding=[(side.before, side.after) for side in geometry],
        rhs_dilation=[side.dilation for side in geometry],
        dimension_numbers=_dimensions(len(geometry), settings.channels_last),
        feature_group_count=settings.groups,
    )
    return out.reshape(*batch, *out.shape[1:])


def _out_spec(x: Array, kernel: Array, channels_last: bool) -> jax.P:
    """Batch axes are sharded as in ``x``, and features as in ``kernel``."""
    batch, space = explicit_spec(x)[: 1 - kernel.ndim], (None,) * (kernel.ndim - 2)
    features = free_entry(explicit_spec(kernel)[-1 if channels_last else 0], batch)
    return jax.P(*batch, *space, features) if channels_last else jax.P(*batch, features, *space)


def _by_platform(
    settings: _Settings,
    result: str,
    x_shape: Shape,
    general: Callable[..., Array],
    *operands: Array,
) -> Array:
    """``general(*operands)``, unless a CPU has a better way to this result. A GPU keeps cuDNN."""
    geometry, channel, rank = settings.geometry, settings.channel_axis, len(settings.geometry)
    # The operands are x or the cotangent, then the kernel; for its gradient, the cotangent and x.
    kernel_features = operands[1].shape[-1 if settings.channels_last else 0]
    features = operands[0].shape[channel] if result == "kernel" else kernel_features
    form = conv_cpu.forms(geometry, settings.groups, x_shape[channel], features).get(result)
    empty = 0 in (*x_shape, *operands[1].shape, *(side.outputs for side in geometry))
    if form is None or empty or not is_float(operands[0]):
        return general(*operands)
    moved = [replace(side, axis=axis) for axis, side in enumerate(geometry, -rank - 1)]
    kernel_axes = (-2, -1) if settings.channels_last else (1, 0)

    def images(array: Array) -> Array:
        array = jnp.moveaxis(array, channel, -1)
        return array.reshape(math.prod(array.shape[: -rank - 1]), *array.shape[-rank - 1 :])

    def on_cpu(first: Array, second: Array) -> Array:
        if result == "kernel":
            # Without this XLA lays out the windows of x in the forward pass, and keeps them.
            first, second = lax.optimization_barrier((first, second))
            return jnp.moveaxis(form(moved, images(first), images(second)), (-2, -1), kernel_axes)
        out = form(moved, images(first), jnp.moveaxis(second, kernel_axes, (-2, -1)))
        return jnp.moveaxis(out.reshape(*x_shape[: -rank - 1], *out.shape[1:]), -1, channel)

    return lax.platform_dependent(*operands, cpu=on_cpu, default=general)


def _forward(
    x: Array, kernel: Array, bias: Array | None, settings: _Settings, for_autodiff: bool = False
) -> Array:
    def convolve(x: Array, kernel: Array, bias: Array | None) -> Array:
        dtype = jnp.result_type(x, kernel, *([] if bias is None else [bias]))
        x, kernel, general = (
            cast(x, dtype),
            cast(kernel, dtype),
            functools.partial(_convolve, settings),
        )
        out = (
            general(x, kernel)
            if for_autodiff
            else _by_platform(settings, "out", x.shape, general, x, kernel)
        )
        if bias is None:
            return out
        bias = bias.reshape(settings.bias_shape(len(bias)))
        # The two sums are equal, but only the plain one becomes part of cuDNN's convolution.
        return add_bias(out, bias) if for_autodiff else out + cast(bias, dtype)

    spec = _out_spec(x, kernel, settings.channels_last)
    return with_auto_sharding(convolve, x, kernel, bias, out_specs=spec)


def _save(call: Call, x: Array, kernel: Array, bias: Array | None, settings: _Settings) -> Saved:
    reused = {
        "x": x if "kernel" in call.wanted else None,
        "kernel": kernel if "x" in call.wanted else None,
    }
    return Saved(_forward(x, kernel, bias, settings), reused)


def _transpose(linear: Callable[[Array], Array], shape: Shape, g: Array) -> Array:
    """The gradient of ``x`` or ``kernel``, of this shape. The convolution is linear in each."""
    zeros = jnp.zeros_like(g, shape=shape)
    return zeros if g.size == 0 or zeros.size == 0 else jax.linear_transpose(linear, zeros)(g)[0]


def _input_gradient(settings: _Settings, shape: Shape, g: Array, kernel: Array) -> Array:
    def general(g: Array, kernel: Array) -> Array:
        return _transpose(lambda x: _convolve(settings, x, kernel), shape, g)

    return _by_platform(settings, "x", shape, general, g, cast(kernel, g.dtype))


def _kernel_gradient(settings: _Settings, shape: Shape, g: Array, x: Array) -> Array:
    def general(g: Array, x: Array) -> Array:
        return _transpose(functools.partial(_convolve, settings, x), shape, g)

    return _by_platform(settings, "kernel", x.shape, general, g, cast(x, g.dtype))


def _bias_gradient(settings: _Settings, shape: Shape, g: Array) -> Array:
    return sum_to_shape(widen(g), settings.bias_shape(shape[0])).reshape(shape)


def _backward(
    call: Call, g: Array, x: Array | None, kernel: Array | None, settings: _Settings
) -> Values:
    def of(name: str, gradient: Callable[..., Array]) -> Callable[..., Array]:
        bound = functools.partial(gradient, settings, call.types[name].shape)
        return functools.partial(with_auto_sharding, bound, out_specs=call.spec(name))

    gradients: dict[str, Any] = {}
    if "bias" in call.wanted:
        gradients["bias"] = call.sum_over_batch("bias", of("bias", _bias_gradient), g)
    if x is not None:
        gradients["kernel"] = call.sum_over_batch("kernel", of("kernel", _kernel_gradient), g, x)
    if kernel is not None:
        gradients["x"] = of("x", _input_gradient)(g, kernel)
    return gradients


def _check(x: Array, kernel: Array, bias: Array | None, settings: _Settings) -> None:
    channels, groups = x.shape[settings.channel_axis], settings.groups
    per_group, features = kernel.shape[-2:] if settings.channels_last else kernel.shape[1::-1]
    if channels % groups or features % groups:
        accepted = f"a divisor of {channels} channels and {features} features"
        reject("conv", "groups", accepted, groups)
    if per_group * groups != channels:
        accepted = (
            f"shaped for {channels // groups} input channels per group, as x has shape {x.shape}"
        )
        reject("conv", "kernel", accepted, f"shape {kernel.shape}, which is for {per_group}")
    if bias is not None and jnp.shape(bias) not in ((features,), (features, 1)):
        accepted = f"of shape ({features},) or ({features}, 1)"
        reject("conv", "bias", accepted, f"shape {jnp.shape(bias)}")


def _stock(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    *,
    strides: int = 1,
    padding: str = "VALID",
    groups: int = 1,
) -> Array:
    rank = kernel.ndim - 2
    dimensions = _dimensions(rank, channels_last=True)
    out = lax.conv_general_dilated(
        x, kernel, [strides] * rank, padding, None, None, dimensions, groups
    )
    return out if bias is None else out + bias


_CONV = register(
    Op(
        conv,
        _forward,
        {"input": Residual(_save, _backward)},
        _check,
        autodiff_forward=functools.partial(_forward, for_autodiff=True),
        optional=("bias",),
        samples=[
            {
                "x": Draw(("batch", 5, 4, "features"), -1, 1),
                "kernel": Draw((3, 2, "features", 4), -0.5, 0.5),
                "bias": Draw((4,)),
                "strides": 2,
                "padding": "SAME",
            },
            {"x": Draw(("batch", 6, 4)), "kernel": Draw((3, 1, 4), -1, 1), "groups": 4},
        ],
        stock=_stock,
        math=Math(
            "out[i] = sum(x[i * strides + k * dilation] @ kernel[k] for k in window) + bias",
            "dx[i * strides + k * dilation] += g[i] @ kernel[k].T; "
            "dkernel[k] += outer(x[i * strides + k * dilation], g[i])",
        ),
    )
)
