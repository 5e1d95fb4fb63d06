"""How a kernel's matrices lie in memory, and how XLA completes its partial sums."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._base.dtypes import is_float
from jaxops._base.shapes import Shape
from jaxops._formula.fusion import Fusion, Values
from jaxops.pallas.tiling import Tiling, Work


class Extent(enum.Enum):
    """What an array has a value for."""

    WHOLE = "each element"
    ROW = "each row"
    COLUMN = "each column"
    SCALAR = "all elements together"


def extent(matrix: Any, shape: Shape) -> Extent:
    if matrix.shape == shape:
        return Extent.WHOLE
    rows, width = matrix.shape
    return Extent.ROW if rows > 1 else Extent.COLUMN if width > 1 else Extent.SCALAR


def work_of(fusion: Fusion, arrays: Values) -> Work:
    """What the shapes and dtypes of a fusion of matrices tell of its launch."""
    shape = rows, width = fusion.shape(arrays)

    def itemsizes(parts: Values, kind: Extent) -> tuple[int, ...]:
        return tuple(part.dtype.itemsize for part in parts.values() if extent(part, shape) is kind)

    along_rows = (p for p in (*arrays.values(), *fusion.outputs.values()) if p.shape[1] == width)
    return Work(
        rows,
        width,
        min((part.dtype.itemsize for part in along_rows if is_float(part)), default=4),
        itemsizes(arrays, Extent.WHOLE),
        itemsizes(arrays, Extent.COLUMN),
        len(itemsizes(fusion.outputs, Extent.COLUMN)),
        reduces_rows=bool(fusion.axes),
    )


def stored(matrix: Array, kind: Extent, tiling: Tiling) -> Array:
    if matrix.dtype == jnp.bool_:
        matrix = matrix.astype(jnp.int8)  # Mosaic cannot load booleans.
    return matrix if kind is Extent.WHOLE and not tiling.run else matrix.ravel()


def allocate(
    output: jax.ShapeDtypeStruct, kind: Extent, dtype: Any, tiling: Tiling
) -> jax.ShapeDtypeStruct:
    """No two blocks add to one address, so there are no atomics and results repeat exactly."""
    match kind:
        case Extent.WHOLE:
            return jax.ShapeDtypeStruct(output.shape[: 1 if tiling.run else 2], output.dtype)
        case Extent.ROW:
            return jax.ShapeDtypeStruct((tiling.rows,), dtype)
        case Extent.SCALAR:
            return jax.ShapeDtypeStruct(
                (tiling.tiles if tiling.run else tiling.covered_rows,), dtype
            )
        case Extent.COLUMN:
            # A last chunk that overlaps gets columns of its own, past the others.
            return jax.ShapeDtypeStruct((tiling.groups, tiling.width + tiling.overlap), dtype)


def finish(output: jax.ShapeDtypeStruct, kind: Extent, buffer: Array, tiling: Tiling) -> Array:
    if kind is Extent.SCALAR:
        buffer = buffer.sum()
    elif kind is Extent.COLUMN:
        buffer = buffer.sum(0)
        if tiling.overlap:
            last = len(buffer) - tiling.chunk
            buffer = jnp.concatenate([buffer[:last], buffer[last + tiling.overlap :]])
    return buffer.reshape(output.shape).astype(output.dtype)
