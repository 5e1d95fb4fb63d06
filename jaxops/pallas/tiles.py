"""Moves the chunks of a tile between memory and registers."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._base import compat
from jaxops.pallas.tiling import THREADS, WARP, Tiling


@dataclass(frozen=True)
class Tile:
    """The shapes and layouts of a chunk, and of a value per row.

    Where the whole block works on one row, these are a vector and a scalar. Layouts only tell the
    compiler which thread holds which element, so the interpreter goes without them.
    """

    tiling: Tiling
    interpret: bool

    @property
    def is_vector(self) -> bool:
        return self.tiling.threads_per_row == THREADS

    @property
    def shape(self) -> tuple[int, ...]:
        return (
            (self.tiling.chunk,) if self.is_vector else (self.tiling.tile_rows, self.tiling.chunk)
        )

    @property
    def layout(self) -> Any:
        lanes, vector = self.tiling.threads_per_row, self.tiling.vector
        if self.is_vector:
            return compat.mosaic().Layout.WG_STRIDED(self.shape, vec_size=vector)
        block, warp = ((threads // lanes, lanes * vector) for threads in (THREADS, WARP))
        return compat.tiled_layout((block, warp, (vector,)))

    def index(self) -> Array:
        axis = len(self.shape) - 1
        if self.interpret:
            return lax.broadcasted_iota(jnp.int32, self.shape, axis)
        return compat.mosaic().broadcasted_iota(jnp.int32, self.shape, axis, layout=self.layout)

    def spread(self, value: Array, axis: int = 0) -> Array:
        """Fill a chunk with a scalar, or with a vector that lies along ``axis``."""
        if value.shape == self.shape:
            return value
        chunk = lax.broadcast_in_dim(value, self.shape, (axis,) * value.ndim)
        return chunk if self.interpret else compat.mosaic().layout_cast(chunk, self.layout)

    def per_row(self, value: Array) -> Array:
        """Give each row a scalar."""
        if value.shape == self.shape[:-1]:
            return value
        rows = lax.broadcast(value, self.shape[:-1])
        return rows if self.interpret else compat.mosaic().layout_cast(rows, self.layout.reduce(1))

    def load(self, ref: Any, index: tuple[Any, ...], axis: int | None = None) -> Array:
        """Load a whole chunk or a scalar, or a vector that lies along ``axis``."""
        if self.interpret or not ref.at[index].shape:
            return ref[index]
        layout = self.layout if axis is None or self.is_vector else self.layout.reduce(1 - axis)
        return compat.load(ref.at[index], layout)

    def store(self, ref: Any, index: tuple[Any, ...], value: Array) -> None:
        if self.interpret or not value.shape:
            ref[index] = value.astype(ref.dtype)
        else:
            compat.store(ref.at[index], value.astype(ref.dtype))
