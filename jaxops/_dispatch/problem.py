"""What the choice of a backend needs to know about one fusion."""

import math
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxops._base.dtypes import is_float
from jaxops._base.shapes import Shape
from jaxops._dispatch import rows
from jaxops._formula.fusion import Fusion, Values
from jaxops.pallas.buffers import work_of
from jaxops.pallas.tiling import Work

Stage = Literal["forward", "backward"]


class Problem(NamedTuple):
    shape: Shape
    dtype: np.dtype  # This is the dtype of its arithmetic, so float32 or wider.
    row_width: int = 0  # It is 0 if there are no rows, or the shape is symbolic.
    has_row_axes: bool = True
    needs_copies: bool = False  # XLA would have to rearrange an operand for the kernel.
    partly_manual_axes: tuple[Any, ...] = ()  # A shard_map covers these mesh axes and not all.
    largest: jax.ShapeDtypeStruct | None = None  # This is its largest floating operand or result.
    work: Work | None = None  # It is given if there are rows, and no copies are needed.


def is_static(shape: Shape) -> bool:
    return not any(map(jax.export.is_symbolic_dim, shape))


def problem_of(fusion: Fusion, arrays: Values) -> Problem:
    shape, mesh = fusion.shape(arrays), jax.sharding.get_abstract_mesh()
    problem = Problem(
        shape,
        fusion.dtype(arrays),
        has_row_axes=bool(fusion.axes),
        partly_manual_axes=() if mesh.are_all_axes_manual else mesh.manual_axes,
    )
    if not is_static(shape) or 0 in shape:
        return problem
    floats = filter(is_float, (*arrays.values(), *fusion.outputs.values()))
    largest = max(floats, key=lambda part: math.prod(part.shape))
    width, needs_copies = rows.row_width(fusion, shape), rows.needs_copies(fusion, arrays)
    has_matrices = width and not needs_copies
    return problem._replace(
        row_width=width,
        needs_copies=needs_copies,
        largest=jax.ShapeDtypeStruct(largest.shape, largest.dtype),
        work=work_of(*rows.matrix_types(fusion, arrays)) if has_matrices else None,
    )
