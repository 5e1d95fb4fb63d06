"""The primitives that must know where a tile lies, or that have a better form on one."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._base import compat
from jaxops._lean.graph import axes
from jaxops._lean.graph.constants import number
from jaxops._lean.graph.graph import Step, is_ascending
from jaxops._lean.tiles import bits
from jaxops._lean.tiles.tile import Tile, replaced
from jaxops._lean.tiles.ways import Place, Way


def bind_with(step: Step, operands: Sequence[Any], changes: Mapping[str, Any]) -> Sequence[Any]:
    """``changes`` replace some of the primitive's parameters."""
    equation = (
        step.equation.replace(params={**step.params, **changes}) if changes else step.equation
    )
    return compat.bind(equation, step.source, *operands)


def _iota(step: Step, way: Way, tile: Tile, operands: Any, changes: Any) -> Sequence[Array] | None:
    (place,), (whole,) = way.outputs, step.outputs
    if not isinstance(place, Place) or place.axis != step.params["dimension"]:
        return None
    positions, shape = tile.positions(whole.shape, place), tile.shape(whole.shape, place)
    sharding = step.params["sharding"]
    return [
        lax.broadcast_in_dim(
            positions.astype(whole.aval.dtype), shape, [place.axis], out_sharding=sharding
        )
    ]


def _random_bits(
    step: Step, way: Way, tile: Tile, operands: Any, changes: Any
) -> Sequence[Array] | None:
    (place,), (whole,), (keys,) = way.outputs, step.outputs, operands
    if not isinstance(place, Place) or place.axis < keys.ndim:
        return None
    positions = [jnp.arange(size, dtype=jnp.int32) for size in whole.shape]
    positions[place.axis] = tile.positions(whole.shape, place)

    def draw(keys: Array, positions: Sequence[Array]) -> Array:
        return bits.random_bits(keys, whole.shape[keys.ndim :], positions, whole.aval.dtype)

    if any((sharding := whole.aval.sharding).spec):  # Each device then draws only its own shard.
        draw = jax.sharding.auto_axes(draw, axes=sharding.mesh.explicit_axes, out_sharding=sharding)
    return [draw(keys, positions[keys.ndim :])]


def _ragged_product(
    step: Step, way: Way, tile: Tile, operands: Any, changes: Any
) -> Sequence[Array]:
    """Each group keeps those of its rows that are in the tile."""
    (left, right, sizes), place = operands, way.inputs[0]
    assert isinstance(place, Place)
    first = tile.start * tile.inner(step.inputs[0].shape, place)
    ends = jnp.clip(sizes.astype(jnp.int32).cumsum() - first, 0, left.shape[place.axis])
    return bind_with(step, [left, right, jnp.diff(ends, prepend=0).astype(sizes.dtype)], changes)


def _signed(dtype: Any) -> Any:
    """One in which an index less a tile's start may be negative."""
    return jnp.int64 if dtype.itemsize == 8 else jnp.int32


def _by_entry(
    step: Step, way: Way, tile: Tile, operands: Any, changes: Any
) -> Sequence[Array] | None:
    """A gather from a tile of a table, or a scatter into one, takes the indices that fall in it."""
    place, (table, indices, *updates) = way.inputs[0], operands
    _, _, looked_up, _, _ = step.params["dimension_numbers"]
    if not isinstance(place, Place) or place.axis not in looked_up:
        return None
    whole, column = step.inputs[0].shape, looked_up.index(place.axis)
    indices = indices.astype(_signed(indices.dtype))
    # An index out of range goes to the tile at that end, and is out of range there too.
    nearest = indices[..., column].clip(0, whole[place.axis] - 1)
    run, position = jnp.divmod(nearest, whole[place.axis] // place.outer)
    position -= (tile.start * tile.inner(whole, place)).astype(position.dtype)
    in_a_run = table.shape[place.axis] // place.outer
    is_here = (position >= 0) & (position < in_a_run)
    indices = indices.at[..., column].add(run * in_a_run + position - nearest)
    changes |= {"unique_indices": False, "indices_are_sorted": False}
    labels = step.rule.labels(step.equation)
    kept = [[*labels[2]].index(label) for label in labels[1][:-1]]

    def masked(slices: Array) -> Array:
        mask = lax.broadcast_in_dim(is_here, slices.shape, kept)
        return lax.select(mask, slices, jnp.zeros_like(slices))

    if step.rule.labels is axes.gather:
        return [*map(masked, bind_with(step, [table, indices], changes))]
    return bind_with(step, [table, indices, *map(masked, updates)], changes)


def _scatter_add(
    step: Step, way: Way, tile: Tile, operands: Any, changes: Any
) -> Sequence[Array] | None:
    """One number for each row, as a label's gradient, becomes a ``where``.

    XLA can fuse that with the rest of the row's gradient, and a scatter needs an array of its own.
    """
    (zeros, indices, updates), numbers = operands, step.params["dimension_numbers"]
    _, dropped, looked_up, batched, index_batched = numbers
    rows = [n for axis, n in enumerate(zeros.shape) if axis not in looked_up]
    is_one_per_row = (
        len(looked_up) == 1
        and looked_up[0] in dropped
        and indices.size == updates.size == math.prod(rows)
        and all(n == 1 or a in (*batched, *looked_up) for a, n in enumerate(step.inputs[0].shape))
        and is_ascending(batched)
        and is_ascending(index_batched)
    )
    place = way.inputs[0]
    is_by_rows = isinstance(place, Place) and place.axis in batched
    if not is_one_per_row or not is_by_rows or number(step.inputs[0]) != 0:
        return _by_entry(step, way, tile, operands, changes)
    (axis,) = looked_up
    shape = replaced(zeros.shape, axis, 1)
    labels = indices.reshape(shape).astype(_signed(indices.dtype))
    if step.params["mode"] == lax.GatherScatterMode.CLIP:
        labels = labels.clip(0, zeros.shape[axis] - 1)
    # The zeros bring their sharding. Added to the classes, XLA would store the sum for the loop.
    labels += zeros.astype(labels.dtype)
    classes = lax.broadcasted_iota(labels.dtype, zeros.shape, axis)
    return [jnp.where(classes == labels, updates.reshape(shape), zeros)]


# Each gives None where the step's own primitive will do.
BY_NAME: dict[str, Callable[..., Sequence[Array] | None]] = {
    "iota": _iota,
    "random_bits": _random_bits,
    "ragged_dot_general": _ragged_product,
    "gather": _by_entry,
    "scatter-add": _scatter_add,
}
