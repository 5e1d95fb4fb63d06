"""Shapes under broadcasting."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

Shape = tuple[int, ...]


def with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + tuple(shape)


def sum_to_shape(array: Array, shape: Shape, total: Callable[..., Array] = jnp.sum) -> Array:
    """The transpose of broadcasting from ``shape``."""
    aligned = with_rank(shape, array.ndim)
    axes = tuple(axis for axis, size in enumerate(aligned) if size != array.shape[axis])
    return (total(array, axes) if axes else array).reshape(shape)
