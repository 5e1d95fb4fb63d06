"""One tile of the tiled axis: its part of an array, and where that part lies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.shapes import Shape
from jaxops._lean.tiles.ways import Part, Place


class Tile(NamedTuple):
    """The entries from ``start`` to ``start + size``, of ``length``."""

    length: int
    start: Array
    size: int

    def inner(self, shape: Shape, place: Place) -> int:
        """How many elements of the whole array's axis make one entry."""
        return shape[place.axis] // (place.outer * self.length)

    def shape(self, whole: Shape, part: Part) -> Shape:
        if not isinstance(part, Place):
            return whole
        return replaced(whole, part.axis, whole[part.axis] // self.length * self.size)

    def of(self, array: Array, place: Place) -> Array:
        inner, runs = self.inner(array.shape, place), as_runs(array, place)
        axis = place.axis + (place.outer > 1)
        rows = lax.dynamic_slice_in_dim(
            runs, self.start * inner, self.size * inner, axis, allow_negative_indices=False
        )
        return rows.reshape(self.shape(array.shape, place))

    def written(self, runs: Array, rows: Array, place: Place) -> Array:
        """``runs`` is a whole array as ``as_runs`` shapes it, and ``rows`` is this tile of it."""
        axis = place.axis + (place.outer > 1)
        start = self.start * (runs.shape[axis] // self.length)
        return lax.dynamic_update_slice_in_dim(
            runs, as_runs(rows, place), start, axis, allow_negative_indices=False
        )

    def positions(self, whole: Shape, place: Place) -> Array:
        """Along the array's axis, the index of each of this tile's elements."""
        inner = self.inner(whole, place)
        shape = place.outer, self.size * inner
        runs, within = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
        return (runs * (self.length * inner) + within + self.start * inner).ravel()


def as_runs(array: Array, place: Place) -> Array:
    if place.outer == 1:
        return array
    run = array.shape[place.axis] // place.outer
    return array.reshape(replaced(array.shape, place.axis, place.outer, run))


def replaced(items: Sequence[Any], index: int, *new: Any) -> tuple[Any, ...]:
    return *items[:index], *new, *items[index + 1 :]
