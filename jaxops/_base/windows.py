"""The geometry of sliding windows, shared by convolution and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxops._base.checks import as_int, reject
from jaxops._base.options import check_choice
from jaxops._base.shapes import Shape

Ints = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]


@dataclass(frozen=True)
class WindowAxis:
    """How a window moves along one spatial axis."""

    axis: int  # It is negative, counted from the end of the input's shape.
    size: int
    window: int
    stride: int
    dilation: int
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.window - 1) * self.dilation + 1

    @property
    def outputs(self) -> int:
        return max((self.before + self.size + self.after - self.span) // self.stride + 1, 0)

    def rounded_up(self) -> "WindowAxis":
        """With room for a last, partial window, unless it would start in the trailing padding."""
        missing = -(self.before + self.size + self.after - self.span) % self.stride
        longer = replace(self, after=self.after + missing)
        return longer if (longer.outputs - 1) * self.stride < self.before + self.size else self


Geometry = Sequence[WindowAxis]


def tap_count(geometry: Geometry) -> int:
    """A tap is a position within the window, numbered in row-major order."""
    return math.prod(side.window for side in geometry)


def is_channels_last(op: str, layout: str) -> bool:
    check_choice(op, "layout", layout, ("channels_last", "channels_first"))
    return layout == "channels_last"


def window_geometry(
    op: str,
    argument: str,
    shape: Shape,
    window: Sequence[int],
    strides: Ints | None,
    padding: Padding,
    dilation: Ints | None,
    channels_last: bool,
) -> tuple[WindowAxis, ...]:
    """Check the geometry arguments of an op whose ``argument`` has this ``shape``."""
    rank = len(window)
    if len(shape) <= rank:
        reject(op, argument, f"an array with {rank} spatial axes and channels", f"shape {shape}")
    axes = range(-rank - 1, -1) if channels_last else range(-rank, 0)
    steps = _per_axis(op, "strides", strides, rank)
    gaps = _per_axis(op, "dilation", dilation, rank)
    unpadded = [
        WindowAxis(axis, shape[axis], *rest)
        for axis, *rest in zip(axes, window, steps, gaps, strict=True)
    ]
    pairs = _padding_pairs(op, padding, unpadded)
    return tuple(replace(s, before=b, after=a) for s, (b, a) in zip(unpadded, pairs, strict=True))


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _per_axis(op: str, argument: str, value: Any, rank: int) -> list[int]:
    values = value if is_sequence(value) else [1 if value is None else value] * rank
    if len(values) != rank:
        reject(op, argument, f"an int, or one int for each of {rank} spatial axes", value)
    return [as_int(op, argument, item, minimum=1) for item in values]


def _padding_pairs(op: str, padding: Any, unpadded: Sequence[WindowAxis]) -> list[tuple[int, ...]]:
    rank = len(unpadded)
    accepted = f"'VALID', 'SAME', 'SAME_LOWER', an int, or an int or a pair for each of {rank} axes"
    if isinstance(padding, str):
        if padding.upper() not in ("VALID", "SAME", "SAME_LOWER"):
            reject(op, "padding", accepted, repr(padding))
        return [_named_padding(padding.upper(), side) for side in unpadded]
    entries = padding if is_sequence(padding) else [padding] * rank
    pairs = [entry if is_sequence(entry) else (entry, entry) for entry in entries]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        reject(op, "padding", accepted, padding)
    return [tuple(as_int(op, "padding", side) for side in pair) for pair in pairs]


def _named_padding(name: str, side: WindowAxis) -> tuple[int, int]:
    if name == "VALID" or side.size == 0:
        return 0, 0
    outputs = -(-side.size // side.stride)
    total = max((outputs - 1) * side.stride + side.span - side.size, 0)
    less, more = total // 2, total - total // 2
    return (less, more) if name == "SAME" else (more, less)
