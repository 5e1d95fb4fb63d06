"""What tells the norms apart: the axes of their statistics and of their parameters."""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from jaxops._base.checks import (
    as_axes,
    as_int,
    reject,
)
from jaxops._base.shapes import Shape, with_rank

Axes = int | Sequence[int]


class Layout(NamedTuple):
    """All axes are negative, so that a new batch axis does not move them.

    Attributes:
        reduced: the axes of the statistics, counted after the last axis is split into groups.
        features: the axes that scale and bias lie along.
        centered: the mean is subtracted.
        axis_names: mapped axes across which the statistics continue.
        dtype: of the result, if not the promoted dtype of the operands.
    """

    reduced: tuple[int, ...]
    features: tuple[int, ...]
    centered: bool = True
    groups: int | None = None
    axis_names: tuple[Any, ...] = ()
    returns_statistics: bool = False
    dtype: Any = None

    def feature_shape(self, x_shape: Shape) -> Shape:
        return tuple(x_shape[axis] for axis in sorted(self.features))

    def grouped_shape(self, shape: Shape) -> Shape:
        """``shape``, which broadcasts against ``x``, with its last axis split into groups."""
        if self.groups is None:
            return shape
        *leading, channels = with_rank(shape, 1)
        if channels == 1:
            return (*leading, 1, 1)
        return (*leading, self.groups, channels // self.groups)

    def parameter_shape(self, shape: Shape, x_shape: Shape) -> Shape:
        """The shape in which a scale or a bias broadcasts against the grouped ``x``."""
        if shape == self.feature_shape(x_shape):
            shape = along(x_shape, self.features)
        return self.grouped_shape(shape)

    def grouped(self, array: Array) -> Array:
        return array.reshape(self.grouped_shape(array.shape))

    def parameter(self, value: Any, x_shape: Shape) -> Any:
        """A scale or a bias, which may also be a number or None, as the formulas take it."""
        if not isinstance(value, Array):
            return value
        return value.reshape(self.parameter_shape(value.shape, x_shape))


def along(shape: Shape, axes: tuple[int, ...]) -> Shape:
    """``shape`` with ones outside ``axes``."""
    return tuple(size if axis in axes else 1 for axis, size in enumerate(shape, -len(shape)))


def row_layout(name: str, x: Any, axis: Axes) -> Layout:
    axes = as_axes(name, axis, x)
    return Layout(axes, axes, centered=name == "layer_norm")


def group_layout(x: Any, num_groups: int) -> Layout:
    features = as_axes("group_norm", -1, x)
    groups, shape = as_int("group_norm", "num_groups", num_groups, minimum=1), np.shape(x)
    if shape[-1] % groups:
        reject("group_norm", "num_groups", f"a divisor of the {shape[-1]} channels", groups)
    return Layout((*range(-len(shape), -2), -1), features, groups=groups)


def batch_layout(x: Any, axis: Axes, axis_name: Hashable | None) -> Layout:
    features = as_axes("batch_norm", axis, x)
    others = tuple(axis for axis in range(-np.ndim(x), 0) if axis not in features)
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    names = () if axis_name is None else names
    for name in names:
        _check_bound(name)
    return Layout(others, features, axis_names=names, returns_statistics=True)


def _check_bound(axis_name: Hashable) -> None:
    with contextlib.suppress(NameError):
        lax.axis_size(axis_name)
        return
    reject("batch_norm", "axis_name", "an axis of an enclosing shard_map or vmap", repr(axis_name))
