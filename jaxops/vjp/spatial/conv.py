"""Convolution with a bias, in one to three spatial axes."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._base.checks import as_int, check_operand, reject
from jaxops._base.dtypes import add_bias, cast, is_float, widen
from jaxops._base.shapes import Shape, sum_to_shape
from jaxops._base.sharding import explicit_spec, free_entry, with_auto_sharding
from jaxops._base.windows import Ints, Padding, is_channels_last, slides
from jaxops._formula.fusion import Values
from jaxops.vjp.core.call import apply
from jaxops.vjp.core.record import Call, Draw, Math, Op, Residual, Saved, register
from jaxops.vjp.spatial import conv_cpu


def _dimensions(rank: int, channels_last: bool) -> tuple[str, str, str]:
    space = "DHW"[-rank:]
    if channels_last:
        return f"N{space}C", f"{space}IO", f"N{space}C"
    return f"NC{space}", f"OI{space}", f"NC{space}"


def _convolve(settings: Values, x: Array, kernel: Array) -> Array:
    geometry = settings["geometry"]
    batch, image = x.shape[: 1 - kernel.ndim], x.shape[1 - kernel.ndim :]
    out = lax.conv_general_dilated(
        x.reshape(math.prod(batch), *image),
        kernel,
        window_strides=[slide.stride for slide in geometry],
        padding=[(slide.before, slide.after) for slide in geometry],
        rhs_dilation=[slide.dilation for slide in geometry],
        dimension_numbers=_dimensions(len(geometry), settings["channels_last"]),
        feature_group_count=settings["groups"],
    )
    return out.reshape(*batch, *out.shape[1:])


def _bias_shape(settings: Values, features: int) -> tuple[int, ...]:
    return (features,) + (1,) * (0 if settings["channels_last"] else len(settings["geometry"]))


def _out_spec(x: Array, kernel: Array, channels_last: bool) -> jax.P:
    """Batch axes are sharded as in ``x``, and features as in ``kernel``."""
    batch, space = explicit_spec(x)[: 1 - kernel.ndim], (None,) * (kernel.ndim - 2)
    features = free_entry(explicit_spec(kernel)[-1 if channels_last else 0], batch)
    return jax.P(*batch, *space, features) if channels_last else jax.P(*batch, features, *space)


def _by_platform(
    settings: Values, result: str, x_shape: Shape, general: Callable[..., Array], *operands: Array
) -> Array:
    """``general(*operands)``, unless a CPU has a better way to this result. A GPU keeps cuDNN."""
    geometry, last = settings["geometry"], settings["channels_last"]
    rank = len(geometry)
    channel = -1 if last else -rank - 1
    form = conv_cpu.forms(geometry, settings["groups"], x_shape[channel]).get(result)
    empty = 0 in (*x_shape, *operands[1].shape, *(slide.outputs for slide in geometry))
    if form is None or empty or not is_float(operands[0]):
        return general(*operands)
    moved = [replace(slide, axis=axis) for axis, slide in enumerate(geometry, -rank - 1)]
    kernel_axes = (-2, -1) if last else (1, 0)

    def images(array: Array) -> Array:
        array = jnp.moveaxis(array, channel, -1)
        return array.reshape(math.prod(array.shape[: -rank - 1]), *array.shape[-rank - 1 :])

    def on_cpu(first: Array, second: Array) -> Array:
        if result == "kernel":
            # Or XLA lays out the windows of x in the forward pass, and keeps them.
            first, second = lax.optimization_barrier((first, second))
            return jnp.moveaxis(form(moved, images(first), images(second)), (-2, -1), kernel_axes)
        out = form(moved, images(first), jnp.moveaxis(second, kernel_axes, (-2, -1)))
        return jnp.moveaxis(out.reshape(*x_shape[: -rank - 1], *out.shape[1:]), -1, channel)

    return lax.platform_dependent(*operands, cpu=on_cpu, default=general)


def _forward(values: Values, tuned: bool = False) -> Array:
    def convolve(x: Array, kernel: Array, bias: Array | None) -> Array:
        dtype = jnp.result_type(x, kernel, *([] if bias is None else [bias]))
        operands, general = (
            (cast(x, dtype), cast(kernel, dtype)),
            functools.partial(_convolve, values),
        )
        out = (
            _by_platform(values, "out", x.shape, general, *operands)
            if tuned
            else general(*operands)
        )
        return out if bias is None else add_bias(out, bias.reshape(_bias_shape(values, len(bias))))

    x, kernel = values["x"], values["kernel"]
    spec = _out_spec(x, kernel, values["channels_last"])
    return with_auto_sharding(convolve, x, kernel, values["bias"], out_specs=spec)


_PARTNER = {"x": "kernel", "kernel": "x"}


def _save(call: Call, values: Values) -> Saved:
    partners = [_PARTNER[name] for name in call.wanted if name in _PARTNER]
    return Saved(_forward(values, tuned=True), {name: values[name] for name in partners}, {})


def _transposed(call: Call, name: str, g: Array, partner: Array) -> Array:
    """The gradient of ``x`` or ``kernel``: the convolution is linear in each."""

    def convolve(operand: Array) -> Array:
        return _convolve(call.settings, **{name: operand, _PARTNER[name]: partner})

    operand = jnp.zeros_like(g, shape=call.types[name].shape)
    return (
        operand
        if g.size == 0 or operand.size == 0
        else jax.linear_transpose(convolve, operand)(g)[0]
    )


def _backward(call: Call, saved: Values, g: Array) -> Values:
    def gradient(name: str, saved: Values, g: Array) -> Array:
        if name == "bias":
            shape = call.types[name].shape
            return sum_to_shape(widen(g), _bias_shape(call.settings, shape[0])).reshape(shape)
        general, partner = functools.partial(_transposed, call, name), saved[_PARTNER[name]]
        x_shape = call.types["x"].shape
        return _by_platform(call.settings, name, x_shape, general, g, cast(partner, g.dtype))

    return with_auto_sharding(
        lambda saved, g: {name: gradient(name, saved, g) for name in call.wanted},
        saved,
        g,
        out_specs=call.specs(),
    )


def _check(values: Values) -> None:
    x, kernel, bias, groups = (values[name] for name in ("x", "kernel", "bias", "groups"))
    if values["channels_last"]:
        channels, (per_group, features) = x.shape[-1], kernel.shape[-2:]
    else:
        channels, (features, per_group) = x.shape[1 - kernel.ndim], kernel.shape[:2]
    if channels % groups or features % groups:
        reject(
            "conv", "groups", f"a divisor of {channels} channels and {features} features", groups
        )
    if per_group * groups != channels:
        accepted = (
            f"shaped for {channels // groups} input channels per group, as x has shape {x.shape}"
        )
        reject("conv", "kernel", accepted, f"shape {kernel.shape}, which is for {per_group}")
    if bias is not None and jnp.shape(bias) not in ((features,), (features, 1)):
        reject(
            "conv", "bias", f"of shape ({features},) or ({features}, 1)", f"shape {jnp.shape(bias)}"
        )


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
        "conv",
        _forward,
        {"input": Residual(_save, _backward)},
        _check,
        _stock,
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
        optional=("bias",),
        has_kernel=False,
        math=Math(
            ("out[i] = sum(x[i * strides + k * dilation] @ kernel[k] for k in window) + bias"),
            (
                "dx[i * strides + k * dilation] += g[i] @ kernel[k].T; "
                "dkernel[k] += outer(x[i * strides + k * dilation], g[i])"
            ),
        ),
        tuned=functools.partial(_forward, tuned=True),
    )
)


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
    check_operand("conv", "x", x)
    check_operand("conv", "kernel", kernel)
    channels_last, shape = is_channels_last("conv", layout), np.shape(kernel)
    window = shape[:-2] if channels_last else shape[2:]
    if not 1 <= len(window) <= 3 or 0 in window:
        reject(
            "conv",
            "kernel",
            "an array with 1 to 3 non-empty spatial axes and 2 for channels",
            f"shape {shape}",
        )
    return apply(
        _CONV,
        {"x": x, "kernel": kernel, "bias": bias},
        residual,
        implementation,
        geometry=slides(
            "conv", "x", np.shape(x), window, strides, padding, dilation, channels_last
        ),
        groups=as_int("conv", "groups", groups, minimum=1),
        channels_last=channels_last,
    )
