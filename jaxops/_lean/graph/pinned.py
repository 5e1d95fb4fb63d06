"""The axes along which a primitive cannot run a tile at a time, by their labels in ``axes``."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import jax
import numpy as np

from jaxops._lean.graph import axes

Pinned = Callable[[Any], Collection[Hashable]]
_BY_ENTRY = "gather", "scatter-add"  # These can leave out the indices that are not in a tile.


def _at(equation: Any, positions: Collection[int]) -> list[Hashable]:
    """The labels of the axes at these positions, in every operand and result."""
    labelled = (each for labels in axes.by_position(equation) for each in enumerate(labels))
    return [label for position, label in labelled if position in positions]


def none(equation: Any) -> Collection[Hashable]:
    return ()


def named(parameter: str) -> Pinned:
    """The axes that a parameter names, or else the last."""

    def along(equation: Any) -> Collection[Hashable]:
        last = len(axes.shapes(equation)[0]) - 1
        return _at(equation, np.ravel(equation.params.get(parameter, last)).tolist())

    return along


def resized(equation: Any) -> Collection[Hashable]:
    """A slice that keeps an axis's size takes all of it, in order."""
    sizes = zip(*filter(None, axes.shapes(equation)), strict=False)
    return _at(equation, [axis for axis, each in enumerate(sizes) if len(set(each)) > 1])


def padded(equation: Any) -> Collection[Hashable]:
    padding = equation.params["padding_config"]
    return _at(equation, [axis for axis, each in enumerate(padding) if any(each)])


def windowed(equation: Any) -> Collection[Hashable]:
    params = equation.params
    names = "window_dimensions", "window_strides", "base_dilation"
    settings = zip(params["padding"], *(params[n] for n in names if n in params), strict=True)
    moved = [axis for axis, (pad, *sizes) in enumerate(settings) if any(pad) or max(sizes) > 1]
    return _at(equation, moved)


def convolved(equation: Any) -> Collection[Hashable]:
    """A kernel's gradient has the images' batch as its input channels."""
    has_batch_groups, has_feature_groups = (
        equation.params[name] > 1 for name in ("batch_group_count", "feature_group_count")
    )
    passes: dict[Hashable, bool] = {
        "batch": not has_batch_groups,
        "in": not has_feature_groups,
        "out": not has_batch_groups and not has_feature_groups,
    }
    labels = (label for each in axes.convolution(equation) for label in each)
    return [label for label in labels if not passes.get(label)]


def ragged(equation: Any) -> Collection[Hashable]:
    labels = axes.ragged_product(equation)
    is_plain = len(labels[2]) == 1 and equation.params["group_offset"] is None
    return [label for each in labels for label in each if label != "rows" or not is_plain]


def indexed(equation: Any) -> Collection[Hashable]:
    """A table can be tiled where its slices take all of it, or one entry that an index names."""
    _, dropped, looked_up, batched, _ = equation.params["dimension_numbers"]
    is_gather = equation.primitive.name == "gather"
    table, indices, slices = (axes.gather if is_gather else axes.scatter)(equation)[:3]
    found = [indices[-1], *(label for label in slices if label not in (*table, *indices))]
    for axis, label in enumerate(table):
        is_whole = axis not in looked_up and label in slices
        is_named = axis in looked_up and axis in dropped and equation.primitive.name in _BY_ENTRY
        if not (is_whole or is_named or axis in batched):
            found.append(label)
    return found


def drawn(equation: Any) -> Collection[Hashable]:
    """Only with partitionable Threefry do an element's bits follow from the key and its index."""
    is_threefry = str(equation.invars[0].aval.dtype) == "key<fry>"
    with equation.ctx.manager:
        is_partitionable = jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
    if is_threefry and is_partitionable and len(equation.outvars) == 1:
        return ()
    return axes.by_position(equation)[-1]
