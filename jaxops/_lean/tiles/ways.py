"""How one primitive runs on a tile, once it is known how one of its arrays is tiled."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from jaxops._lean.graph import axes
from jaxops._lean.graph.graph import Step, Value
from jaxops._lean.graph.rules import Total


class Place(NamedTuple):
    """Where an array has the tiled axis.

    Its ``axis`` may be several that were flattened: ``outer`` runs of the tiled axis, each entry of
    which is some elements long. A tile takes the same part of each run. The shards of a sharded
    axis are runs too, so a tile takes from each device's own.
    """

    axis: int
    outer: int = 1


# What a tile has of an array: some rows, its term of a total, or with None the whole array.
Part = Place | Total | None


class Way(NamedTuple):
    """The part of each operand that a step reads, and of each result that it makes."""

    inputs: tuple[Part, ...]
    outputs: tuple[Part, ...]
    bodies: tuple["Mapping[Step, Way]", ...] = ()


Ways = Mapping[Step, Way]


def moved(part: Part, by: int) -> Part:
    return part._replace(axis=part.axis + by) if isinstance(part, Place) else part


def shards(value: Value, axis: int) -> int:
    return math.prod(each.size for each in value.layout[axis]) if value.layout else 1


def total_bytes(value: Value) -> int:
    """A sum over tiles is kept in at least 32 bits."""
    return max(4 * value.size_per_device, value.bytes)


def way_through(step: Step, value: Value, place: Place, length: int) -> Way | None:
    """The way in which ``value`` is at ``place``, if any. The tiled axis has ``length`` entries."""
    if step.rule.pinned is None or step.has_effects:
        return None
    values = *step.inputs, *step.outputs
    if step.rule.labels is axes.reshape:
        parts = _reshaped(step, value, place, length)
    else:
        parts = _by_label(step, values.index(value), place)
    if parts is None:
        return None
    pairs = zip(values, parts, strict=True)
    if any(isinstance(p, Place) and p.outer % shards(v, p.axis) for v, p in pairs):
        return None  # A tile would be on some of the devices only.
    return Way(tuple(parts[: len(step.inputs)]), tuple(parts[len(step.inputs) :]))


def _reshaped(step: Step, value: Value, place: Place, length: int) -> Sequence[Part] | None:
    """As many elements come before the tiled axis in the operand as in the result."""
    if not value.size:
        return None
    before = math.prod(value.shape[: place.axis]) * place.outer

    def place_in(shape: Sequence[int]) -> Place | None:
        for axis, size in enumerate(shape):
            outer, rest = divmod(before, math.prod(shape[:axis]))
            if not rest and size % (outer * length) == 0:
                return Place(axis, outer)
            if rest or outer < size:
                break
        return None

    places = [place_in(each.shape) for each in (*step.inputs, *step.outputs)]
    return None if None in places or step.params["dimensions"] is not None else places


def _by_label(step: Step, position: int, place: Place) -> Sequence[Part] | None:
    rule, count = step.rule, len(step.inputs)
    labels = rule.labels(step.equation)
    label: Hashable = labels[position][place.axis]
    if rule.pinned is None or label in rule.pinned(step.equation):
        return None
    parts: list[Part] = [
        Place([*each].index(label), place.outer) if label in each else None for each in labels
    ]
    if not any(parts[:count]) and not rule.makes_axes:
        return None
    is_table = rule.labels in (axes.gather, axes.scatter) and not (parts[1] or parts[2])
    if is_table and shards(step.inputs[0], place.axis) > 1:  # Each tile would send every index.
        return None
    if rule.labels is axes.ragged_product and place.outer > 1:  # A group's rows are neighbours.
        return None
    if all(parts[count:]):
        return parts
    if rule.total is None or (rule.total is Total.SUM and step.outputs[0].has_dtype(bool)):
        return None
    if rule.is_update and rule.total is Total.SUM:
        parts[0] = Total.SUM  # What it adds to must count only once.
    return [*parts[:count], rule.total]
