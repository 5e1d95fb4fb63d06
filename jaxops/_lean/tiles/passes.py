"""The loops of an area's two passes, for one choice of the tiled axis."""

import functools
from collections.abc import Sequence

from jaxops._lean.graph.graph import Graph, Step, Value, between, dependents, operands_from_outside
from jaxops._lean.graph.joint import Joint
from jaxops._lean.graph.rules import Total
from jaxops._lean.tiles.flat import Flat
from jaxops._lean.tiles.spread import BlockedError, Spread, made_parts, parts_of
from jaxops._lean.tiles.stages import Stages
from jaxops._lean.tiles.ways import Part, Place, Way, Ways, shards, total_bytes


class Passes:
    """An area's ``forward`` graph, and its ``backward`` one for some outputs, in plain primitives.

    Args:
        least: a value of this many elements on a device is large.
    """

    def __init__(self, joint: Joint, least: int) -> None:
        self.joint, self._least = joint, least
        self._flat = flat = Flat().add(joint.forward.steps)
        self.forward = Graph(joint.forward.inputs, flat.steps, flat.of(joint.outputs))
        self.backward = functools.cache(self._backward)
        made = (value for step in flat.steps for value in step.outputs)
        self.largest = max(made, key=lambda value: (value.size, -value.size_per_device))
        self._huge = max(least, self.largest.size_per_device // 4)

    def _backward(self, given: tuple[int, ...]) -> Graph:
        graph = self.joint.backward(given).graph
        flat = Flat(self._flat.values).add(graph.steps)
        return Graph(graph.inputs, flat.steps, flat.of(graph.outputs))

    def is_large(self, value: Value) -> bool:
        return value.step is not None and value.size_per_device >= self._least

    def is_huge(self, value: Value) -> bool:
        """Whether tiles would gain little if it were whole."""
        return value.step is not None and value.size_per_device >= self._huge


class Tiling:
    """``passes`` in tiles along an axis of ``seed``. It raises ``BlockedError`` if they cannot be.

    Args:
        loss: the position of a scalar output whose gradients the forward pass forms, if any.

    Attributes:
        forward: gives the outputs, and then either those gradients or the ``saved`` totals.
        backward: for some other outputs, goes from the inputs, ``saved`` and their cotangents.
        flops: those that are spent again.
    """

    def __init__(self, passes: Passes, seed: Value, axis: int, loss: int | None) -> None:
        self.passes, self.loss = passes, loss
        self._seed = seed, Place(axis, shards(seed, axis))
        self.length = seed.shape[axis] // shards(seed, axis)
        self.backward = functools.cache(self._backward)
        self._ways = functools.cache(self._find_ways)
        self._given = given = passes.joint.differentiable_outputs if loss is None else (loss,)
        forward, backward, ways = passes.forward, passes.backward(given), self._ways(given)
        steps = [*forward.steps, *backward.steps]
        self.saved: list[Value] = []
        if loss is None:
            totals = set(Stages(forward, ways).totals)
            read = operands_from_outside(between(steps, totals, backward.outputs))
            self.saved = [value for value in read if value in totals]
            self.forward = _stages(steps, forward.inputs, [*forward.outputs, *self.saved], ways)
            self.stages = [self.forward, self.backward(given)]
        else:
            inputs = [*forward.inputs, *backward.inputs]
            self.forward = _stages(steps, inputs, [*forward.outputs, *backward.outputs], ways)
            self.stages = [self.forward]
        for stages in self.stages:
            if test := stages.fragile_test(self.saved if stages is not self.forward else ()):
                raise BlockedError(test)
        once = between(steps, (), [*forward.outputs, *backward.outputs])
        self.flops = sum(each.flops for each in self.stages) - sum(step.flops for step in once)

    def _backward(self, given: tuple[int, ...]) -> Stages:
        forward, backward = self.passes.forward, self.passes.backward(given)
        inputs = [*forward.inputs, *self.saved, *backward.inputs]
        steps = [*forward.steps, *backward.steps]
        return _stages(steps, inputs, backward.outputs, self._ways(given))

    def _find_ways(self, given: tuple[int, ...]) -> Ways:
        passes = self.passes
        forward, backward = passes.forward, passes.backward(given)
        steps, ends = [*forward.steps, *backward.steps], {*forward.outputs, *backward.outputs}

        def must_be_tiled(value: Value) -> bool:
            return given == self._given and passes.is_huge(value) and value not in ends

        spread = Spread(steps, self.length, passes.is_large, must_be_tiled)
        spread.follow(*self._seed)
        if passes.largest not in spread.places:
            raise BlockedError(passes.largest.maker)
        # Where an area is linear its gradient reads no large value, but has some of their shapes.
        made = (value for step in forward.steps for value in step.outputs)
        like = {(v.maker.origin, v.shape): spread.places[v] for v in made if v in spread.places}
        late = _after_totals(steps, spread.ways)
        for step in backward.steps:
            for value in filter(passes.is_large, step.outputs):
                place = like.get((step.origin, value.shape))
                is_wanted = value not in late or must_be_tiled(value)
                if place and is_wanted and step not in spread.ways:
                    spread.follow(value, place)
        return _without_small_ends(steps, spread.ways, passes)


def _stages(
    steps: Sequence[Step], inputs: Sequence[Value], outputs: Sequence[Value], ways: Ways
) -> Stages:
    return Stages(Graph(inputs, between(steps, set(inputs), outputs), outputs), ways)


def _after_totals(steps: Sequence[Step], ways: Ways) -> set[Value]:
    totals = {value for value, part in made_parts(ways).items() if isinstance(part, Total)}
    return dependents(steps, totals) - totals


def _sums_few_rows(step: Step, way: Way) -> bool:
    """Whether a product's factors are smaller than its running total, and so are better whole."""
    if not step.rule.flops or way.outputs != (Total.SUM,):
        return False
    return sum(value.bytes for value in step.inputs) < total_bytes(step.outputs[0])


def _without_small_ends(steps: Sequence[Step], ways: Ways, passes: Passes) -> Ways:
    """A small step stays in a loop only on the way to a large one. The others run on whole arrays.

    One that waits for a total could cost another loop, so it must be on the way to a huge one.
    """
    kept, late = {}, _after_totals(steps, ways)
    read: set[tuple[Value, Part]] = set()
    for step in reversed(steps):
        if (way := ways.get(step)) is None or _sums_few_rows(step, way):
            continue
        parts, count = [*parts_of(step, way)], len(step.inputs)
        matters = passes.is_large if late.isdisjoint(step.outputs) else passes.is_huge
        if any(part and matters(v) for v, part in parts) or not read.isdisjoint(parts[count:]):
            kept[step] = way
            read.update(parts[:count])
    return kept
