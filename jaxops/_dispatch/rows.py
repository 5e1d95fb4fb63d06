"""Which axes of a fusion become the rows of a kernel's matrix, from shapes alone."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._base.packing import Packed
from jaxops._base.shapes import Shape, with_rank
from jaxops._formula.fusion import Fusion, Values

_PREFERRED_WIDTH = 2048  # A row of about this width suits one block.


def row_width(fusion: Fusion, shape: Shape) -> int:
    """The row of an elementwise op is the last axis of an output that is summed, if it has one."""
    if fusion.own_kernel:
        return 0
    if fusion.axes:
        return math.prod(shape[axis] for axis in fusion.axes)
    summed = (output.shape for output in fusion.outputs.values() if output.shape != shape)
    return max((part[-1] for part in summed if part), default=0)


def needs_copies(fusion: Fusion, arrays: Values) -> bool:
    """Whether XLA would have to transpose, broadcast or convert an operand for the kernel."""
    if sorted(fusion.axes) != list(range(-len(fusion.axes), 0)):
        return True
    shape, parts = fusion.shape(arrays), part_shapes(fusion, arrays)
    split = row_axes(fusion, shape, parts)
    partial = any(part != shape == covered_shape(shape, part, split) for part in parts)
    return partial or any(isinstance(a, Packed) or a.dtype == jnp.bool_ for a in arrays.values())


def part_shapes(fusion: Fusion, arrays: Values) -> list[Shape]:
    rank = len(fusion.shape(arrays))
    return [with_rank(part.shape, rank) for part in (*arrays.values(), *fusion.outputs.values())]


def row_axes(fusion: Fusion, shape: Shape, parts: list[Shape]) -> int:
    """How many leading axes number the rows."""
    if fusion.axes:
        return len(shape) - len(fusion.axes)
    return min(range(len(shape) + 1), key=lambda split: _split_cost(shape, parts, split))


def covered_shape(shape: Shape, part: Shape, split: int) -> Shape:
    """``part``, broadcast until each side of ``split`` is either whole or of size 1."""
    sides = (slice(None, split), slice(split, None))
    return sum(((shape if math.prod(part[side]) > 1 else part)[side] for side in sides), ())


def matrix_types(fusion: Fusion, arrays: Values) -> tuple[Fusion, Values]:
    """The fusion over matrices and its operands' types, given that the row's axes are the last."""
    shape = fusion.shape(arrays)
    split = row_axes(fusion, shape, part_shapes(fusion, arrays))

    def matrix(part: Any) -> jax.ShapeDtypeStruct:
        covered = covered_shape(shape, with_rank(part.shape, len(shape)), split)
        sides = math.prod(covered[:split]), math.prod(covered[split:])
        return jax.ShapeDtypeStruct(sides, part.dtype)

    outputs = {name: matrix(output) for name, output in fusion.outputs.items()}
    operands = {name: matrix(array) for name, array in arrays.items()}
    return replace(fusion, outputs=outputs, axes=(-1,) if fusion.axes else ()), operands


def _split_cost(shape: Shape, parts: list[Shape], split: int) -> tuple[int, float]:
    """Elements moved, then the distance from the row width that suits one block."""
    moved = sum(math.prod(covered_shape(shape, part, split)) for part in parts)
    return moved, abs(math.log(math.prod(shape[split:]) / _PREFERRED_WIDTH))
