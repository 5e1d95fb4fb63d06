"""The maximum of sliding windows with its position, and the gradient from that position.

A tap is a position within the window, numbered in row-major order. Both directions are slices
and selects, which XLA fuses; its own reduce-window and select-and-scatter are far slower.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.dtypes import widen
from jaxops._base.packing import bits_for, code_dtype
from jaxops._base.windows import Slide
from jaxops._formula.stable_math import select

Geometry = Sequence[Slide]

UNROLL_LIMIT = 32  # more steps than this become a loop, so compile time has a bound


def tap_count(geometry: Geometry) -> int:
    return math.prod(slide.window for slide in geometry)


def first_real_taps(slide: Slide) -> np.ndarray:
    """For each window that starts in the leading padding, its first tap past that padding."""
    starts = np.arange(0, min(slide.before, slide.outputs * slide.stride), slide.stride)
    return -((starts - slide.before) // slide.dilation)


def max_and_argmax(x: Array, geometry: Geometry) -> tuple[Array, Array]:
    """Each window's first maximum, and its tap."""
    dtype = code_dtype(bits_for(tap_count(geometry)))
    if any(slide.outputs == 0 for slide in geometry):
        for slide in geometry:
            x = lax.slice_in_dim(
                _pad(x, {slide.axis: (0, slide.outputs)}, 0), 0, slide.outputs, axis=slide.axis
            )
        return x, jnp.zeros_like(x, dtype)
    if tap_count(geometry) <= UNROLL_LIMIT:
        return _best_tap(x, None, geometry, 1, dtype)
    # One axis at a time costs the sum of the window's sides, not their product. Going from the
    # last axis to the first keeps the row-major order of ties.
    taps, weight = None, 1
    for slide in reversed(geometry):
        x, taps = _best_tap(x, taps, [slide], weight, dtype)
        weight *= slide.window
    assert taps is not None
    return x, taps


def _best_tap(
    x: Array, inner: Array | None, geometry: Geometry, weight: int, dtype: Any
) -> tuple[Array, Array]:
    """Pool over ``geometry``; the winner's code is ``weight`` times its tap plus its ``inner``."""
    padding = {slide.axis: (slide.before, slide.after) for slide in geometry}
    padded = _pad(x, padding, _lowest(x.dtype))
    padded_inner: Any = None if inner is None else _pad(inner, padding, 0)
    first = _first_real_tap(geometry)

    def candidate(tap: Any) -> tuple[Array, Array]:
        offsets = digits(tap, [slide.window for slide in geometry])
        values = within_windows(padded, geometry, offsets)
        code = jnp.asarray(tap * weight).astype(dtype)
        return values, code if inner is None else within_windows(
            padded_inner, geometry, offsets
        ) + code

    def step(tap: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (best, best_code), (values, code) = state, candidate(tap)
        wins = ~(values <= best) & (best == best)  # the first NaN wins, and stays
        if first is not None:
            wins |= first == tap  # even -inf displaces padding
        return select(wins, values, best), select(wins, code, best_code)

    values, code = candidate(0)
    return _fold(step, (values, select(values < values, code, code)), tap_count(geometry))


def _first_real_tap(geometry: Geometry) -> Array | None:
    """Per window, the first tap that is not padding; None if that is always tap 0."""
    if not any(slide.before for slide in geometry):
        return None
    first = jnp.int32(0)
    for slide in geometry:
        leading = jnp.asarray(first_real_taps(slide), jnp.int32)
        taps = _pad(leading, {0: (0, slide.outputs - len(leading))}, 0)
        first = first * slide.window + taps.reshape(-1, *[1] * (-1 - slide.axis))
    return first


def within_windows(padded: Array, geometry: Geometry, offsets: Sequence[Any]) -> Array:
    """The element at ``offsets`` within every window."""
    for slide, offset in zip(geometry, offsets, strict=True):
        length = (slide.outputs - 1) * slide.stride + 1
        padded = _slice(padded, slide.axis, offset * slide.dilation, length, slide.stride)
    return padded


def gather_gradient(g: Array, winners: Array, geometry: Geometry) -> Array:
    """Each input position adds up the windows that cover it and that it won.

    Along an axis, a padded position is ``block * stride + phase``. The window ``block - lag``
    reaches it at the offset ``lag * stride + phase``, so for one lag every block reads the same
    shifted ``g``, broadcast over the phases.
    """
    lags = [np.unique(np.arange(s.window) * s.dilation // s.stride) for s in geometry]
    blocks = [-(-(slide.before + slide.size) // slide.stride) for slide in geometry]
    padding = {
        slide.axis: (int(lag[-1]), count - slide.outputs)
        for slide, lag, count in zip(geometry, lags, blocks, strict=True)
    }
    overlapping = math.prod(map(len, lags))
    g = _pad(widen(g) if overlapping > 1 else g, padding, 0)
    winners = _pad(winners, padding, 0)
    axes = [slide.axis % g.ndim for slide in geometry]
    phase_axes = [axis + position + 1 for position, axis in enumerate(axes)]
    rank = g.ndim + len(geometry)

    def term(step: Any) -> Array:
        shifted_g, shifted_winners = g, winners
        tap, is_tap = jnp.int32(0), jnp.bool_(True)
        choices = digits(step, list(map(len, lags)))
        for slide, options, choice, count, axis in zip(
            geometry, lags, choices, blocks, phase_axes, strict=True
        ):
            lag = choice * max(slide.dilation, slide.stride) // slide.stride
            shifted_g = _slice(shifted_g, slide.axis, int(options[-1]) - lag, count)
            shifted_winners = _slice(shifted_winners, slide.axis, int(options[-1]) - lag, count)
            phases = lax.iota(jnp.int32, slide.stride).reshape(-1, *[1] * (rank - 1 - axis))
            offset = lag * slide.stride + phases
            tap = tap * slide.window + offset // slide.dilation
            is_tap &= (offset % slide.dilation == 0) & (offset < slide.span)
        won = is_tap & (jnp.expand_dims(shifted_winners, phase_axes) == tap.astype(winners.dtype))
        return select(won, jnp.expand_dims(shifted_g, phase_axes), 0)

    total = _fold(lambda step, total: total + term(step), term(0), overlapping)
    for axis in reversed(phase_axes):  # one merge at a time, which Explicit sharding can follow
        total = lax.collapse(total, axis - 1, axis + 1)
    for slide in geometry:
        total = _slice(total, slide.axis, slide.before, slide.size)
    return total


def _fold(step: Callable[[Any, Any], Any], first: Any, count: int) -> Any:
    """Apply steps 1 to ``count - 1`` to the result of step 0."""
    if count > UNROLL_LIMIT:
        return lax.fori_loop(1, count, step, first)
    return functools.reduce(lambda state, index: step(index, state), range(1, count), first)


def digits(number: Any, bases: Sequence[int]) -> list[Any]:
    return [number // math.prod(bases[i + 1 :]) % base for i, base in enumerate(bases)]


def _slice(x: Array, axis: int, start: Any, length: int, stride: int = 1) -> Array:
    if not isinstance(start, int):
        x, start = lax.dynamic_slice_in_dim(x, start, length, axis % x.ndim), 0
    return lax.slice_in_dim(x, start, start + length, stride, axis % x.ndim)


def _pad(x: Array, padding: dict[int, tuple[int, int]], fill: Any) -> Array:
    widths = [(0, 0, 0)] * x.ndim
    for axis, (before, after) in padding.items():
        widths[axis] = (before, after, 0)
    return lax.pad(x, jnp.asarray(fill, x.dtype), widths) if any(map(any, widths)) else x


def _lowest(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.floating):
        return -np.inf
    return False if dtype == jnp.bool_ else jnp.iinfo(dtype).min
