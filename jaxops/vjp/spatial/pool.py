"""Max pooling that saves which tap of each window won."""

import math
from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._base.checks import as_int, check_operand, reject
from jaxops._base.packing import bits_for, pack
from jaxops._base.windows import Ints, Padding, Slide, is_channels_last, is_sequence, slides
from jaxops._formula.fusion import Values
from jaxops.vjp.core.call import apply
from jaxops.vjp.core.record import Call, Draw, Math, Op, Residual, Saved, register
from jaxops.vjp.spatial.argmax import first_real_taps, gather_gradient, max_and_argmax, tap_count


def _forward(values: Values) -> Array:
    return max_and_argmax(values["inputs"], values["geometry"])[0]


def _save_indices(call: Call, values: Values) -> Saved:
    out, winners = max_and_argmax(values["inputs"], values["geometry"])
    return Saved(out, {}, {"winners": pack(winners, bits_for(tap_count(values["geometry"])))})


def _from_indices(call: Call, saved: Values, g: Array) -> Values:
    winners = saved["winners"].unpack()
    # A CPU vectorises the pooling only if the packing is not fused into it.
    overlaps = any(slide.span > slide.stride for slide in call.settings["geometry"])
    apart = overlaps and not call.request.on_gpu
    return _gather(call, g, lax.optimization_barrier(winners) if apart else winners)


def _save_input(call: Call, values: Values) -> Saved:
    return Saved(_forward(values), {"inputs": values["inputs"]}, {})


def _from_input(call: Call, saved: Values, g: Array) -> Values:
    return _gather(call, g, max_and_argmax(saved["inputs"], call.settings["geometry"])[1])


def _gather(call: Call, g: Array, winners: Array) -> Values:
    geometry, inputs = call.settings["geometry"], call.types["inputs"]
    if not call.request.names_kernel or g.size == 0:
        return {"inputs": gather_gradient(g, winners, geometry)}
    # For the kernel, channels come last, and windows and positions each get one axis.
    rank = len(geometry)
    channel = -1 if geometry[-1].axis == -2 else -rank - 1
    moved = tuple(replace(slide, axis=axis) for axis, slide in enumerate(geometry, -rank - 1))
    batch, channels = g.shape[: -rank - 1], g.shape[channel]

    def flat(array: Array) -> Array:
        return lax.collapse(array, array.ndim - rank - 1, array.ndim - 1)

    def spatial(array: Array, sizes: list[int]) -> Array:
        return array.reshape(*array.shape[:-2], *sizes, array.shape[-1])

    def formula(values: Values) -> Values:
        pair = jnp.broadcast_arrays(values["g"], values["codes"])
        g, codes = (spatial(array[..., 0, :], [slide.outputs for slide in moved]) for array in pair)
        return {"inputs": flat(gather_gradient(g, codes, moved))[..., None, :, :]}

    arrays = {
        n: flat(jnp.moveaxis(a, channel, -1))[..., None, :]
        for n, a in (("g", g), ("codes", winners))
    }
    sizes = [slide.size for slide in moved]
    output = jax.ShapeDtypeStruct((*batch, 1, math.prod(sizes), channels), inputs.dtype)
    result = call.fuse(formula, arrays, {"inputs": output}, axes=(-3, -2), windows=moved)["inputs"]
    return {"inputs": jnp.moveaxis(spatial(result[..., 0, :, :], sizes), -1, channel)}


def _check(values: Values) -> None:
    for slide in values["geometry"]:
        padding = (slide.before, slide.after)
        if min(padding) < 0:
            reject("max_pool", "padding", "at least 0", padding)
        if slide.outputs and not _every_window_meets_input(slide):
            accepted = (
                f"such that no window lies wholly in it (window {slide.window}, dilation "
                f"{slide.dilation}, axis of size {slide.size})"
            )
            reject("max_pool", "padding", accepted, padding)


def _every_window_meets_input(slide: Slide) -> bool:
    if (
        slide.before >= slide.span
        or (slide.outputs - 1) * slide.stride >= slide.before + slide.size
    ):
        return False
    taps = first_real_taps(slide)
    positions = np.arange(len(taps)) * slide.stride + taps * slide.dilation - slide.before
    return bool(np.all(positions < slide.size))


def _stock(
    inputs: Array, window_shape: tuple[int, ...], strides: tuple[int, ...], padding: str = "VALID"
) -> Array:
    return lax.reduce_window(
        inputs, -jnp.inf, lax.max, (1, *window_shape, 1), (1, *strides, 1), padding
    )


_IMAGES = Draw(("batch", 5, 4, "features"))

_MAX_POOL = register(
    Op(
        "max_pool",
        _forward,
        {
            "indices": Residual(_save_indices, _from_indices),
            "input": Residual(_save_input, _from_input, recomputes=True),
        },
        _check,
        _stock,
        math=Math(
            ("out[i] = max(inputs[i * strides + k * dilation] for k in window)"),
            "dinputs[first maximum of window i] += g[i]",
        ),
        samples=[
            {"inputs": _IMAGES, "window_shape": (2, 2), "strides": (2, 2)},
            {"inputs": _IMAGES, "window_shape": (3, 3), "strides": (2, 2), "padding": "SAME"},
        ],
    )
)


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
    check_operand("max_pool", "inputs", inputs)
    if not is_sequence(window_shape) or not 1 <= len(window_shape) <= 3:
        reject("max_pool", "window_shape", "a sequence of 1 to 3 sizes", window_shape)
    window = [as_int("max_pool", "window_shape", size, minimum=1) for size in window_shape]
    channels_last = is_channels_last("max_pool", layout)
    geometry = slides(
        "max_pool", "inputs", np.shape(inputs), window, strides, padding, dilation, channels_last
    )
    if ceil_mode:
        geometry = tuple(slide.rounded_up() for slide in geometry)
    return apply(_MAX_POOL, {"inputs": inputs}, residual, implementation, geometry=geometry)
