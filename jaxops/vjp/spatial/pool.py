"""Max pooling that saves which tap of each window won."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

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
from jaxops._base.packing import Packed, bits_for, pack
from jaxops._base.windows import (
    Geometry,
    Ints,
    Padding,
    WindowAxis,
    is_channels_last,
    is_sequence,
    tap_count,
    window_geometry,
)
from jaxops._dispatch.choice import (
    GpuKernels,
)
from jaxops._formula.fusion import Backend, Values, fuse
from jaxops.vjp.core.apply import apply
from jaxops.vjp.core.call import Call
from jaxops.vjp.core.record import Draw, Math, Op, Residual, Saved, register
from jaxops.vjp.spatial.argmax import first_real_taps, gather_gradient, max_and_argmax


def max_pool(
    inputs: ArrayLike,
    window_shape: Sequence[int],
    strides: Ints | None = None,
    padding: Padding = "VALID",
    *,
    dilation: Ints | None = 1,
    ceil_mode: bool = False,
    layout: str = "channels_last",
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """The maximum of each window over one to three spatial axes.

    The first maximum in row-major order takes the gradient. A NaN wins, and padding never does.
    Residuals: ``"indices"`` (2 bits per output for 2×2, 4 for 3×3), ``"input"``.

    Args:
        inputs: ``(..., H, W, C)``, or ``(..., C, H, W)`` for ``layout="channels_first"``, with any
            number of batch axes.
        window_shape: one size per spatial axis.
        strides, dilation: an int, or one per spatial axis. As in Flax, ``None`` means 1.
        padding: ``"VALID"``, ``"SAME"``, ``"SAME_LOWER"``, an int, or per axis an int or a pair.
        ceil_mode: round the output size up, but start no window in the trailing padding.

    >>> print(jaxops.max_pool(jnp.array([[1.0], [5.0], [4.0], [2.0]]), (2,), strides=2).ravel())
    [5. 4.]
    """
    inputs = as_operand("max_pool", "inputs", inputs)
    if not is_sequence(window_shape) or not 1 <= len(window_shape) <= 3:
        reject("max_pool", "window_shape", "a sequence of 1 to 3 sizes", window_shape)
    window = [as_int("max_pool", "window_shape", size, minimum=1) for size in window_shape]
    channels_last = is_channels_last("max_pool", layout)
    geometry = window_geometry(
        "max_pool", "inputs", np.shape(inputs), window, strides, padding, dilation, channels_last
    )
    if ceil_mode:
        geometry = tuple(side.rounded_up() for side in geometry)
    return apply(_MAX_POOL, {"inputs": inputs}, residual, implementation, geometry=geometry)


def _forward(inputs: Array, geometry: Geometry) -> Array:
    return max_and_argmax(inputs, geometry)[0]


def _save_indices(call: Call, inputs: Array, geometry: Geometry) -> Saved:
    out, winners = max_and_argmax(inputs, geometry)
    return Saved(out, {}, {"winners": pack(winners, bits_for(tap_count(geometry)))})


def _from_indices(call: Call, g: Array, winners: Packed, geometry: Geometry) -> Values:
    taps = winners.unpack()
    # A CPU vectorises the pooling only if the packing is not fused into it.
    if any(side.span > side.stride for side in geometry) and not call.request.device.is_gpu:
        taps = lax.optimization_barrier(taps)
    return {"inputs": _gradient(call, g, taps, geometry)}


def _save_input(call: Call, inputs: Array, geometry: Geometry) -> Saved:
    return Saved(_forward(inputs, geometry), {"inputs": inputs})


def _from_input(call: Call, g: Array, inputs: Array, geometry: Geometry) -> Values:
    return {"inputs": _gradient(call, g, max_and_argmax(inputs, geometry)[1], geometry)}


def _gradient(call: Call, g: Array, winners: Array, geometry: Geometry) -> Array:
    may_use_kernel = call.request.names_kernel or call.request.tuning is not None
    if not may_use_kernel or g.size == 0:
        return gather_gradient(g, winners, geometry)
    # It is imported here, so that a program without kernels does not wait for their code.
    from jaxops.pallas.gather import gather_windows

    # For the kernel, channels come last, and windows and positions each get one axis.
    rank = len(geometry)
    channel = -1 if geometry[-1].axis == -2 else -rank - 1
    moved = tuple(replace(side, axis=axis) for axis, side in enumerate(geometry, -rank - 1))
    batch, channels = g.shape[: -rank - 1], g.shape[channel]

    def flat(array: Array) -> Array:
        return lax.collapse(array, array.ndim - rank - 1, array.ndim - 1)

    def spatial(array: Array, sizes: list[int]) -> Array:
        return array.reshape(*array.shape[:-2], *sizes, array.shape[-1])

    def formula(backend: Backend, g: Array, codes: Array) -> Values:
        pair = jnp.broadcast_arrays(g, codes)
        g, codes = (spatial(array[..., 0, :], [side.outputs for side in moved]) for array in pair)
        return {"inputs": flat(gather_gradient(g, codes, moved))[..., None, :, :]}

    operands = {
        name: flat(jnp.moveaxis(array, channel, -1))[..., None, :]
        for name, array in (("g", g), ("codes", winners))
    }
    sizes = [side.size for side in moved]
    outputs = {"inputs": jax.ShapeDtypeStruct((*batch, 1, math.prod(sizes), channels), g.dtype)}
    results = fuse(
        call.run_backward,
        formula,
        operands,
        outputs,
        axes=(-3, -2),
        own_kernel=functools.partial(gather_windows, moved),
    )
    return jnp.moveaxis(spatial(results["inputs"][..., 0, :, :], sizes), -1, channel)


def _check(inputs: Array, geometry: Geometry) -> None:
    for side in geometry:
        padding = (side.before, side.after)
        if min(padding) < 0:
            reject("max_pool", "padding", "at least 0", padding)
        if side.outputs and not _every_window_meets_input(side):
            accepted = (
                f"such that no window lies wholly in it (window {side.window}, dilation "
                f"{side.dilation}, axis of size {side.size})"
            )
            reject("max_pool", "padding", accepted, padding)


def _every_window_meets_input(side: WindowAxis) -> bool:
    if side.before >= side.span or (side.outputs - 1) * side.stride >= side.before + side.size:
        return False
    taps = first_real_taps(side)
    positions = np.arange(len(taps)) * side.stride + taps * side.dilation - side.before
    return bool(np.all(positions < side.size))


def _stock(
    inputs: Array, window_shape: tuple[int, ...], strides: tuple[int, ...], padding: str = "VALID"
) -> Array:
    return lax.reduce_window(
        inputs, -jnp.inf, lax.max, (1, *window_shape, 1), (1, *strides, 1), padding
    )


_IMAGES = Draw(("batch", 5, 4, "features"))

_MAX_POOL = register(
    Op(
        max_pool,
        _forward,
        {
            "indices": Residual(_save_indices, _from_indices),
            "input": Residual(_save_input, _from_input, recomputes=True),
        },
        _check,
        gpu_kernels=GpuKernels(),
        samples=[
            {"inputs": _IMAGES, "window_shape": (2, 2), "strides": (2, 2)},
            {"inputs": _IMAGES, "window_shape": (3, 3), "strides": (2, 2), "padding": "SAME"},
        ],
        stock=_stock,
        math=Math(
            "out[i] = max(inputs[i * strides + k * dilation] for k in window)",
            "dinputs[first maximum of window i] += g[i]",
        ),
    )
)
