"""Finds the parts of a graph that hold its large arrays.

For each size, the arrays that are at least that large join the steps that touch them into areas.
As the size falls the areas grow and merge, until one is the whole step.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from scipy.cluster.hierarchy import DisjointSet

from jaxops._lean.graph.graph import (
    Graph,
    Step,
    Value,
    between,
    dependents,
    operands_from_outside,
    readers,
)
from jaxops._lean.graph.joint import Joint

_MOST_SIZES = 10
_GAP = 1.25  # Sizes that are closer than this count as one.
_LONGEST_TAIL = 200  # These are steps from an area to its loss.
_TAIL_FLOPS = 0.01  # Each may have this share of the area's FLOPs.


class Area(NamedTuple):
    """A part of a graph that nothing leaves and enters again.

    Attributes:
        own: its steps, without those that only spell out a mask or a bias that others share.
        least: its large arrays have at least so many elements on a device.
        loss: the position of the one scalar output through which it reaches the loss, if any.
    """

    graph: Graph
    own: frozenset[Step]
    least: int
    loss: int | None = None

    @property
    def largest(self) -> Value:
        made = (value for step in self.graph.steps for value in step.outputs)
        return max(made, key=lambda value: (value.bytes, value.maker in self.own))

    @property
    def flops(self) -> int:
        return sum(step.flops for step in self.graph.steps)


class Areas:
    """The areas of ``plain``'s graph.

    Args:
        can_tile: whether a step may join large arrays into one.
        smallest: the bytes of the smallest tile.
        walls: no area holds one of these steps, or reaches from before one to after it.

    Attributes:
        in_the_way: each step that may not, with the bytes of the large array that it touches.
    """

    def __init__(
        self,
        plain: Joint,
        can_tile: Callable[[Step], bool],
        smallest: int,
        walls: Collection[Step] = (),
    ) -> None:
        self._graph = graph = plain.graph
        self._plain, self._smallest = plain, smallest
        self._readers, self._returned = readers(graph.steps), set(graph.outputs)
        self._position = {step: index for index, step in enumerate(graph.steps)}
        self._excluded = {step for step in graph.steps if step in walls or not can_tile(step)}
        self._depths = _walls_before(graph.steps, walls)
        self._excluded |= _masks_from(self._excluded, graph.steps)
        self._weights = self._find_weights()
        self._cheap = functools.cache(self._find_cheap)
        self.in_the_way: dict[Step, int] = {}

    def _find_weights(self) -> set[Value]:
        """What is only an argument in another form, on its way into products."""
        copies = set(self._graph.inputs)
        for step in self._graph.steps:
            computed = (v for v in step.inputs if v.step and v.shape and v not in copies)
            if step.is_fusible and all(value.size < step.outputs[0].size for value in computed):
                size = max((value.size for value in step.inputs if value in copies), default=0)
                copies.update(value for value in step.outputs if value.size <= size)
        found: set[Value] = set()
        for step in reversed(self._graph.steps):
            for value in copies.intersection(step.outputs):
                users = self._readers.get(value, ())
                if all(u.flops or u.rule.is_lookup or found.issuperset(u.outputs) for u in users):
                    found.add(value)
        return found

    def __iter__(self) -> Iterator[Area]:
        """Those that are smaller at their ends than inside, from the narrowest."""
        values = [v for s in self._graph.steps for v in s.outputs if v not in self._weights]
        if max((value.bytes for value in values), default=0) < 2 * self._smallest:
            return
        sizes = sorted({v.size_per_device for v in values if 16 * v.bytes >= self._smallest})
        levels = [b for a, b in zip([0, *sizes], sizes, strict=False) if b > _GAP * a][::-1]
        if len(levels) > _MOST_SIZES:
            levels = [*levels[: _MOST_SIZES - 1], levels[-1]]
        seen = set()
        for least in levels:
            for group in self._groups(least):
                if (area := self._area(group, least)) is None:
                    continue
                if (steps := frozenset(area.graph.steps)) not in seen and self._is_worthwhile(area):
                    seen.add(steps)
                    yield area

    def _is_large(self, value: Value, least: int) -> bool:
        is_computed = value.step is not None and value not in self._weights
        return is_computed and value.size_per_device >= least

    def _find_cheap(self, least: int) -> set[Value]:
        """The large values that XLA could fuse from small ones. Each area makes its own copy."""
        found: set[Value] = set()
        for step in self._graph.steps:
            large = (value for value in step.inputs if self._is_large(value, least))
            is_fused = step.is_fusible and step not in self._excluded and found.issuperset(large)
            if is_fused and all(self._is_large(value, least) for value in step.outputs):
                found.update(step.outputs)
        return found

    def _groups(self, least: int) -> list[set[Step]]:
        """A mask that many layers share does not join them."""
        groups, cheap = DisjointSet(), self._cheap(least)
        for step in self._graph.steps:
            large = [value for value in step.inputs if self._is_large(value, least)]
            touched = [*large, *(value for value in step.outputs if self._is_large(value, least))]
            if not touched:
                continue
            if step in self._excluded:
                self.in_the_way.setdefault(step, max(value.bytes for value in touched))
                continue
            groups.add(step)
            for value in [v for v in large if v not in cheap] or large:
                if value.step in groups and self._depths[value.step] == self._depths[step]:
                    groups.merge(step, value.step)
        return groups.subsets()

    def _area(self, group: Collection[Step], least: int) -> Area | None:
        own, cheap = self._convex(group), self._cheap(least)
        if not self._excluded.isdisjoint(own):
            return None
        steps, pending = set(own), [value for step in own for value in step.inputs]
        while pending:
            if (value := pending.pop()) in cheap and value.step not in steps:
                steps.add(value.maker)
                pending += value.maker.inputs
        ordered, outputs = sorted(steps, key=self._position.__getitem__), []
        needed: set[Value] = set()  # The copy of a cheap value outside the area reads these.
        for step in reversed(ordered):
            for value in step.outputs:
                is_read = not steps.issuperset(self._readers.get(value, ()))
                if is_read or value in needed or value in self._returned:
                    if value in cheap:
                        needed.update(step.inputs)
                    else:
                        outputs.append(value)
        if not outputs:
            return None
        ordered = between(ordered, (), outputs)
        graph = Graph(operands_from_outside(ordered), ordered, outputs[::-1])
        return Area(graph, frozenset(s for s in own if not cheap.issuperset(s.outputs)), least)

    def _convex(self, group: Collection[Step]) -> list[Step]:
        """With every step that comes after one of them and before another."""
        positions = [self._position[step] for step in group]
        span = self._graph.steps[min(positions) : max(positions) + 1]
        made = [value for step in group for value in step.outputs]
        after = dependents(span, made)
        return [step for step in between(span, (), made) if not after.isdisjoint(step.outputs)]

    def _is_worthwhile(self, area: Area) -> bool:
        computed = (v for v in area.graph.inputs if v.step and v not in self._weights)
        ends = [*computed, *area.graph.outputs]
        has_loop = any(step.rule.is_loop for step in area.own)  # Its stacks are larger still.
        is_large = area.largest.bytes >= 2 * self._smallest
        return is_large and (has_loop or sum(value.bytes for value in ends) < area.largest.bytes)

    def up_to_a_scalar(self, area: Area) -> Area | None:
        """With the small steps after it, until only one scalar leads on to the loss."""
        steps, leading = set(area.own), self._leading_to_loss

        def waiting(values: Iterable[Value]) -> Iterator[Step]:
            users = (step for value in values for step in self._readers.get(value, ()))
            return (s for s in users if s not in steps and not leading.isdisjoint(s.outputs))

        def still_live(values: Iterable[Value]) -> set[Value]:
            found = leading.intersection(values)
            return {value for value in found if value in self._losses or any(waiting([value]))}

        live = still_live(area.graph.outputs)
        while len(live) > 1 or any(value.shape for value in live):
            step = min(waiting(live), key=self._position.__getitem__, default=None)
            if step is None or step in self._excluded or len(steps) > len(area.own) + _LONGEST_TAIL:
                return None
            makes_large = any(self._is_large(value, area.least) for value in step.outputs)
            if makes_large or step.flops > _TAIL_FLOPS * area.flops:
                return None
            steps.add(step)
            live = still_live([*live, *step.outputs])
        if not live or (longer := self._area(steps, area.least)) is None:
            return None
        (loss,) = live
        if not loss.has_dtype(jnp.floating) or loss not in longer.graph.outputs:
            return None
        steps |= longer.own
        if still_live(longer.graph.outputs) != live:
            return None
        return longer._replace(loss=[*longer.graph.outputs].index(loss))

    @functools.cached_property
    def _losses(self) -> set[Value]:
        """After a scalar, a function's other outputs are most likely metrics."""
        outputs = [self._graph.outputs[index] for index in self._plain.differentiable_outputs]
        return set(outputs if not outputs or outputs[0].shape else outputs[:1])

    @functools.cached_property
    def _leading_to_loss(self) -> set[Value]:
        found, tangents = set(self._losses), self._plain.with_tangents
        for step in reversed(self._graph.steps):
            if not found.isdisjoint(step.outputs):
                found |= tangents.intersection(step.inputs)
        return found


def _walls_before(steps: Sequence[Step], walls: Collection[Step]) -> dict[Step | None, int]:
    """For each step, the most on any way to it."""
    found: dict[Step | None, int] = {}
    for step in steps:
        before = max((found.get(value.step, 0) for value in step.inputs), default=0)
        found[step] = before + (step in walls)
    return found


def _masks_from(excluded: Collection[Step], steps: Sequence[Step]) -> set[Step]:
    """The steps that turn a whole draw into a mask, which is smaller and can be packed."""
    found = {step for step in excluded if step.rule.is_draw}
    bits = {v for step in found for v in step.outputs if v.has_dtype(jnp.unsignedinteger)}
    for step in steps:
        drawn = [value for value in step.inputs if value in bits]
        if drawn and all(v in bits or v.size < drawn[0].size for v in step.inputs):
            found.add(step)
            bits.update(value for value in step.outputs if not value.has_dtype(jnp.bool_))
    return found
