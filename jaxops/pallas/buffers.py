"""How a kernel's matrices lie in memory, and how XLA completes its partial sums."""

import enum
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.pallas.tiling import THREADS, Tiling


class Extent(enum.Enum):
    """What an array has a value for."""

    WHOLE = "each element"
    ROW = "each row"
    COLUMN = "each column"
    SCALAR = "all elements together"


def extent(matrix: Any, tiling: Tiling) -> Extent:
    if matrix.shape == (tiling.rows, tiling.width):
        return Extent.WHOLE
    rows, width = matrix.shape
    return Extent.ROW if rows > 1 else Extent.COLUMN if width > 1 else Extent.SCALAR


def stored(matrix: Array, tiling: Tiling) -> Array:
    if matrix.dtype == jnp.bool_:
        matrix = matrix.astype(jnp.int8)  # Mosaic cannot load booleans
    return matrix if extent(matrix, tiling) is Extent.WHOLE and not tiling.run else matrix.ravel()


def allocate(output: jax.ShapeDtypeStruct, dtype: Any, tiling: Tiling) -> jax.ShapeDtypeStruct:
    """No two blocks add to one address, so there are no atomics and results repeat exactly."""
    match extent(output, tiling):
        case Extent.WHOLE:
            return jax.ShapeDtypeStruct(output.shape[: 1 if tiling.run else 2], output.dtype)
        case Extent.ROW:
            return jax.ShapeDtypeStruct((tiling.rows,), dtype)
        case Extent.SCALAR:
            return jax.ShapeDtypeStruct(
                (tiling.blocks if tiling.run else tiling.covered_rows,), dtype
            )
        case Extent.COLUMN:
            rows = () if tiling.threads_per_row == THREADS else (tiling.tile_rows,)
            width = tiling.width + tiling.segments[-1].skip
            return jax.ShapeDtypeStruct((tiling.blocks, *rows, width), dtype)


def finish(output: jax.ShapeDtypeStruct, buffer: Array, tiling: Tiling) -> Array:
    kind, last = extent(output, tiling), tiling.segments[-1]
    if kind is Extent.SCALAR:
        buffer = buffer.sum()
    elif kind is Extent.COLUMN:
        buffer = buffer.sum(tuple(range(buffer.ndim - 1)))
        if last.skip:
            own = last.start + last.skip
            buffer = jnp.concatenate([buffer[:own], buffer[own + last.skip :]])
    return buffer.reshape(output.shape).astype(output.dtype)
