"""The maximum of sliding windows with its position, and the gradient from that position.

Both directions are slices and selects, which XLA fuses; its own reduce-window and
select-and-scatter are far slower.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.dtypes import widen
from jaxops._base.packing import bits_for, code_dtype
from jaxops._base.sharding import explicit_spec, with_auto_sharding
from jaxops._base.windows import Geometry, WindowAxis, tap_count
from jaxops._formula.stable_math import select

UNROLL_LIMIT = 32  # More steps than this become a loop, so compile time has a bound.


def first_real_taps(side: WindowAxis) -> np.ndarray:
    """For each window that starts in the leading padding, its first tap past that padding."""
    starts = np.arange(0, min(side.before, side.outputs * side.stride), side.stride)
    return -((starts - side.before) // side.dilation)


def max_and_argmax(x: Array, geometry: Geometry) -> tuple[Array, Array]:
    """Each window's first maximum, and its tap."""
    dtype = code_dtype(bits_for(tap_count(geometry)))
    if any(side.outputs == 0 for side in geometry):
        for side in geometry:
            x = lax.slice_in_dim(
                _pad(x, {side.axis: (0, side.outputs)}, 0), 0, side.outputs, axis=side.axis
            )
        return x, jnp.zeros_like(x, dtype)
    if tap_count(geometry) <= UNROLL_LIMIT:
        return _best_tap(x, None, geometry, 1, dtype)
    # One axis at a time costs the sum of the window's sides, not their product. Going from the
    # last axis to the first keeps the row-major order of ties.
    taps, weight = None, 1
    for side in reversed(geometry):
        if side.outputs == 1:
            x, taps = _best_of_one_window(x, taps, side, weight, dtype)
        else:
            x, taps = _best_tap(x, taps, [side], weight, dtype)
        weight *= side.window
    assert taps is not None
    return x, taps


def _best_tap(
    x: Array, inner: Array | None, geometry: Geometry, weight: int, dtype: Any
) -> tuple[Array, Array]:
    """Pool over ``geometry``; the winner's code is ``weight`` times its tap plus its ``inner``."""
    padding = {side.axis: (side.before, side.after) for side in geometry}
    padded = _pad(x, padding, _lowest(x.dtype))
    padded_inner: Any = None if inner is None else _pad(inner, padding, 0)
    first = _first_real_tap(geometry)

    def candidate(tap: Any) -> tuple[Array, Array]:
        offsets = digits(tap, [side.window for side in geometry])
        values = within_windows(padded, geometry, offsets)
        code = jnp.asarray(tap * weight).astype(dtype)
        return values, code if inner is None else within_windows(
            padded_inner, geometry, offsets
        ) + code

    def step(tap: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (best, best_code), (values, code) = state, candidate(tap)
        wins = ~(values <= best) & (best == best)  # The first NaN wins, and stays.
        if first is not None:
            wins |= first == tap  # Even -inf displaces padding.
        return select(wins, values, best), select(wins, code, best_code)

    values, code = candidate(0)
    return _fold(step, (values, select(values < values, code, code)), tap_count(geometry))


def _best_of_one_window(
    x: Array, inner: Array | None, side: WindowAxis, weight: int, dtype: Any
) -> tuple[Array, Array]:
    """As ``_best_tap``, by one reduction where that would take a step per tap."""
    first, axis = -(-side.before // side.dilation), side.axis % x.ndim
    start, stop = first * side.dilation - side.before, min(side.span - side.before, side.size)

    def taps(array: Array) -> Array:
        return lax.slice_in_dim(array, start, stop, side.dilation, axis)

    winner = jnp.argmax(taps(x), axis, keepdims=True)  # The first NaN wins here too.

    def pick(array: Array) -> Array:
        def gather(array: Array, winner: Array) -> Array:
            return jnp.take_along_axis(array, winner, axis, mode="promise_in_bounds")

        return with_auto_sharding(
            gather, taps(array), winner, out_specs=jax.P(*explicit_spec(winner))
        )

    code = (winner + first).astype(dtype) * dtype.type(weight)
    return pick(x), code if inner is None else code + pick(inner)


def _first_real_tap(geometry: Geometry) -> Array | None:
    """Per window, the first tap that is not padding; None if that is always tap 0."""
    if not any(side.before for side in geometry):
        return None
    first = jnp.int32(0)
    for side in geometry:
        leading = jnp.asarray(first_real_taps(side), jnp.int32)
        taps = _pad(leading, {0: (0, side.outputs - len(leading))}, 0)
        first = first * side.window + taps.reshape(-1, *[1] * (-1 - side.axis))
    return first


def within_windows(padded: Array, geometry: Geometry, offsets: Sequence[Any]) -> Array:
    """The element at ``offsets`` within every window."""
    for side, offset in zip(geometry, offsets, strict=True):
        length = (side.outputs - 1) * side.stride + 1
        padded = _slice(padded, side.axis, offset * side.dilation, length, side.stride)
    return padded


class _Cover(NamedTuple):
    """Steps that together bring every window along an axis to every position that it covers.

    A padded position is ``block * period + phase``. Each step takes one window per block, and
    broadcasts it over the phases.
    """

    side: WindowAxis
    by_window: bool  # The whole axis is one block, and each step takes the next window.
    steps: int

    @classmethod
    def shortest(cls, side: WindowAxis) -> "_Cover":
        """The other way has a block per stride, and gives block ``b`` the window ``b - lag``."""
        lags = len(np.unique(np.arange(side.window) * side.dilation // side.stride))
        by_window = 0 < side.outputs < lags
        return cls(side, by_window, side.outputs if by_window else lags)

    @property
    def period(self) -> int:
        return self.side.before + self.side.size if self.by_window else self.side.stride

    @property
    def blocks(self) -> int:
        return -(-(self.side.before + self.side.size) // self.period)

    @property
    def padding(self) -> tuple[int, int]:
        """Around the windows, so that every step finds one for every block."""
        if self.by_window:
            return 0, 0
        return (self.side.span - 1) // self.side.stride, self.blocks - self.side.outputs

    def at(self, step: Any) -> tuple[Any, Any]:
        """The first block's window among the padded ones, and the offset of phase 0 within it."""
        side = self.side
        if self.by_window:
            return step, -step * side.stride
        lag = step * max(side.dilation, side.stride) // side.stride
        return self.padding[0] - lag, lag * side.stride


def gather_gradient(g: Array, winners: Array, geometry: Geometry) -> Array:
    """Each input position adds up the windows that cover it and that it won."""
    covers = [_Cover.shortest(side) for side in geometry]
    padding = {cover.side.axis: cover.padding for cover in covers}
    steps = math.prod(cover.steps for cover in covers)
    g = _pad(widen(g) if steps > 1 else g, padding, 0)
    winners = _pad(winners, padding, 0)
    phase_axes = [side.axis % g.ndim + position + 1 for position, side in enumerate(geometry)]
    rank = g.ndim + len(geometry)

    def term(step: Any) -> Array:
        shifted_g, shifted_winners = g, winners
        tap, is_tap = jnp.int32(0), jnp.bool_(True)
        per_axis = digits(step, [cover.steps for cover in covers])
        for cover, digit, axis in zip(covers, per_axis, phase_axes, strict=True):
            side, (window, origin) = cover.side, cover.at(digit)
            shifted_g = _slice(shifted_g, side.axis, window, cover.blocks)
            shifted_winners = _slice(shifted_winners, side.axis, window, cover.blocks)
            phases = lax.iota(jnp.int32, cover.period).reshape(-1, *[1] * (rank - 1 - axis))
            offset = origin + phases
            tap = tap * side.window + offset // side.dilation
            is_tap &= (offset % side.dilation == 0) & (offset < side.span)
            if cover.by_window:
                is_tap &= offset >= 0
        won = is_tap & (jnp.expand_dims(shifted_winners, phase_axes) == tap.astype(winners.dtype))
        return select(won, jnp.expand_dims(shifted_g, phase_axes), 0)

    total = _fold(lambda step, total: total + term(step), term(0), steps)
    for axis in reversed(phase_axes):  # Explicit sharding can follow only one merge at a time.
        total = lax.collapse(total, axis - 1, axis + 1)
    for side in geometry:
        total = _slice(total, side.axis, side.before, side.size)
    return total


def _fold(step: Callable[[Any, Any], Any], first: Any, count: int) -> Any:
    """Apply steps 1 to ``count - 1`` to the result of step 0."""
    if count > UNROLL_LIMIT:
        return lax.fori_loop(1, count, step, first)
    return functools.reduce(lambda state, index: step(index, state), range(1, count), first)


def digits(number: Any, bases: Sequence[int]) -> list[Any]:
    places = [(math.prod(bases[i + 1 :]), base) for i, base in enumerate(bases)]
    if isinstance(number, int):
        return [number // place % base for place, base in places]
    # A traced number is never negative, so it needs none of the code that rounds down.
    like = number.dtype.type
    return [lax.rem(lax.div(number, like(place)), like(base)) for place, base in places]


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
        # Some 8-bit floats have no infinity, and turn it into NaN.
        return -np.inf if np.isinf(np.float32(-np.inf).astype(dtype)) else jnp.finfo(dtype).min
    return False if dtype == jnp.bool_ else jnp.iinfo(dtype).min
