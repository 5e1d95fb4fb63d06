"""Follows one axis from a large array through every step that it reaches."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax.numpy as jnp

from jaxops._lean.graph.graph import Graph, Step, Value, readers
from jaxops._lean.graph.jaxprs import carries
from jaxops._lean.graph.rules import Linear, Total
from jaxops._lean.tiles.ways import Part, Place, Way, Ways, moved, way_through

Through = Callable[[Step, Value, Place, int], Way | None]  # It is called as ``way_through`` is.


class BlockedError(Exception):
    """``step`` needs a large array whole."""

    def __init__(self, step: Step) -> None:
        self.step = step


class Spread:
    """Gives steps their ``ways``, starting from the largest arrays.

    Args:
        is_large: the axis is followed back only through such values, and on through any.
        must_be_tiled: whether it is no use to go on if a step needs this value whole.
        through: finds a step's way, where the usual rules do not apply.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        length: int,
        is_large: Callable[[Value], bool] = lambda value: True,
        must_be_tiled: Callable[[Value], bool] = lambda value: False,
        through: Through | None = None,
    ) -> None:
        self._through = through
        self.ways: dict[Step, Way] = {}
        self.places: dict[Value, Place] = {}
        self._length, self._is_large, self._must_be_tiled = length, is_large, must_be_tiled
        self._readers = readers(steps)
        self._makers = {value: step for step in steps for value in step.outputs}
        self._pending: list[tuple[int, int, Value]] = []

    def follow(self, value: Value, place: Place) -> None:
        self._settle(value, place)
        while self._pending:
            *_, value = heapq.heappop(self._pending)
            maker = [self._makers[value]] if value in self._makers else []
            for step in (*maker, *self._readers.get(value, ())):
                if step not in self.ways:
                    self._visit(step, value)
                if not self._agrees(step, value) and self._must_be_tiled(value):
                    raise BlockedError(step)

    def _settle(self, value: Value, place: Place) -> None:
        if value not in self.places:
            self.places[value] = place
            heapq.heappush(self._pending, (-value.size, len(self.places), value))

    def _visit(self, step: Step, value: Value) -> None:
        through = self._through or (_way_through_bodies if step.bodies else way_through)
        if (way := through(step, value, self.places[value], self._length)) is None:
            return
        self.ways[step] = way
        for each, part in parts_of(step, way):
            if isinstance(part, Place) and (each in step.outputs or self._is_large(each)):
                self._settle(each, part)

    def _agrees(self, step: Step, value: Value) -> bool:
        if step not in self.ways:
            return False
        place = self.places[value]
        return all(part == place for each, part in parts_of(step, self.ways[step]) if each is value)


def parts_of(step: Step, way: Way) -> Iterator[tuple[Value, Part]]:
    return zip((*step.inputs, *step.outputs), (*way.inputs, *way.outputs), strict=True)


def made_parts(ways: Ways) -> dict[Value, Part]:
    return {
        value: part
        for step, way in ways.items()
        for value, part in zip(step.outputs, way.outputs, strict=True)
    }


def _way_through_bodies(step: Step, value: Value, place: Place, length: int) -> Way | None:
    """A scan, a branch or a checkpoint runs on a tile if all that is in it does so in one loop."""
    if step.has_effects or not (step.rule.is_checkpoint or step.name in ("scan", "cond")):
        return None
    values = *step.operands_of(step.bodies[0]), *step.outputs
    ends = [(*body.inputs, *body.outputs) for body in step.bodies]
    # A scan's stacked arrays have one more axis in front.
    stacked = [len(v.shape) - len(inner.shape) for v, inner in zip(values, ends[0], strict=True)]
    if value not in values or place.axis < stacked[position := values.index(value)]:
        return None
    first_result = len(step.bodies[0].inputs)
    links = [*zip(carries(step), itertools.count(first_result))]

    parts: dict[int, Part] = {position: moved(place, -stacked[position])}
    while True:
        found = [body_ways(body, parts, length) for body in step.bodies]
        if None in found:
            return None
        before = dict(parts)
        for _, each in filter(None, found):
            parts = each | parts
        for pair in links:
            if part := parts.get(pair[0]) or parts.get(pair[1]):
                parts = dict.fromkeys(pair, part) | parts
        if parts == before:
            break
    if any(parts.get(a) != parts.get(b) for a, b in links):
        return None
    outer = [moved(parts.get(index), count) for index, count in enumerate(stacked)]
    inputs = (None,) * (len(step.inputs) - first_result) + tuple(outer[:first_result])
    return Way(inputs, tuple(outer[first_result:]), tuple(w for w, _ in filter(None, found)))


def body_ways(
    body: Graph, given: Mapping[int, Part], length: int, through: Through | None = None
) -> tuple[Ways, dict[int, Part]] | None:
    """The ways of its steps, and the parts of its inputs and outputs by their joint position."""
    ends, spread = (*body.inputs, *body.outputs), Spread(body.steps, length, through=through)
    for position, part in given.items():
        if isinstance(part, Place):
            spread.follow(ends[position], part)
    held: dict[Value, Part] = {
        v: given.get(i, spread.places.get(v)) for i, v in enumerate(body.inputs)
    }
    ways = spread.ways
    for step in body.steps:
        have = [held.get(value) for value in step.inputs]
        if step not in ways and Total.SUM in have and _passes_sums(step):
            sums = (Total.SUM if value.has_dtype(jnp.inexact) else None for value in step.inputs)
            ways[step] = Way(tuple(sums), (Total.SUM,) * len(step.outputs))
        if step not in ways and step.flops:  # Each tile would repeat it.
            return None
        way = ways.get(step) or Way((None,) * len(step.inputs), (None,) * len(step.outputs))
        if any(part and part != wanted for part, wanted in zip(have, way.inputs, strict=True)):
            return None
        held.update(zip(step.outputs, way.outputs, strict=True))
    parts = {i: held[value] for i, value in enumerate(ends) if held.get(value)}
    if any(given.get(i, part) != part for i, part in parts.items()):
        return None
    # On a mesh a body's totals would be summed across devices for each tile.
    is_on_mesh = any(value.layout for value in ends)
    if any(isinstance(p, Total) and (p is not Total.SUM or is_on_mesh) for p in parts.values()):
        return None
    return ways, parts


def _passes_sums(step: Step) -> bool:
    """Whether it may run on each tile's term, and not on their sum."""
    is_float = all(value.has_dtype(jnp.inexact) for value in step.outputs)
    return step.rule.linear is Linear.JOINTLY and is_float and not step.rule.is_lookup
