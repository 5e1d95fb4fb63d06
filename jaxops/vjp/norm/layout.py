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
        reduced: the axes of the statistics.
        features: the axes that scale and bias lie along.
        centered: the mean is subtracted.
        group_size: the statistics also span this many neighbours along the last axis.
        axis_names: mapped axes across which the statistics continue.
        dtype: of the result, if not the promoted dtype of the operands.
        fusible_output: by default no kernel makes the result. XLA can then compute it again
            for an activation that follows, where it would have to keep a kernel's.
    """

    reduced: tuple[int, ...]
    features: tuple[int, ...]
    centered: bool = True
    group_size: int = 1
    axis_names: tuple[Any, ...] = ()
    returns_statistics: bool = False
    dtype: Any = None
    fusible_output: bool = False

    @property
    def is_per_image(self) -> bool:
        """Whether the statistics are over space, for each example and group of channels."""
        return bool(self.reduced) and -1 not in self.reduced and not self.returns_statistics

    def feature_shape(self, x_shape: Shape) -> Shape:
        return tuple(x_shape[axis] for axis in sorted(self.features))

    def parameter_shape(self, shape: Shape, x_shape: Shape) -> Shape:
        """The shape in which a scale or a bias broadcasts against ``x``."""
        is_per_feature = shape == self.feature_shape(x_shape)
        return along(x_shape, self.features) if is_per_feature else with_rank(shape, len(x_shape))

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
    return Layout(
        tuple(range(1 - len(shape), -1)), features, group_size=max(shape[-1] // groups, 1)
    )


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
