"""Divides a graph into loops. One ends where a step needs the results of all its tiles.

A loop makes every tile that it needs itself, so the next loop repeats what both of them need.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxops._lean.graph.graph import Graph, Step, Value, dependents, is_exact_test
from jaxops._lean.graph.rules import Total
from jaxops._lean.tiles.spread import made_parts
from jaxops._lean.tiles.ways import Ways


class Loop(NamedTuple):
    """It runs ``steps`` on each tile, reads its ``inputs`` whole, and gives whole ``outputs``."""

    inputs: Sequence[Value]
    steps: Sequence[Step]
    outputs: Sequence[Value]


Stage = Step | Loop


class Stages:
    """``in_order`` has the loops, and the steps that run outside them."""

    def __init__(self, graph: Graph, ways: Ways) -> None:
        self.graph, self.ways = graph, ways
        self._made = made_parts({step: ways[step] for step in graph.steps if step in ways})
        # Times count back from the end. Loops run at odd times, and other steps at even ones.
        due = dict.fromkeys(graph.outputs, 0)  # The value must be whole by then.
        first_tile: dict[Value, int] = {}
        at: dict[int, list[Step]] = collections.defaultdict(list)
        results: dict[int, list[Value]] = collections.defaultdict(list)
        for step in reversed(graph.steps):
            if step in ways:
                ends = {value: (due[value] + 1) | 1 for value in step.outputs if value in due}
                for value, end in ends.items():
                    results[end].append(value)
                time = max([*ends.values(), *(first_tile.get(v, 1) for v in step.outputs)])
            else:
                time = max((due.get(value, 0) for value in step.outputs), default=0)
                at[time := time + time % 2].append(step)
            for value, is_tile in self._reads(step):
                times = first_tile if is_tile else due
                times[value] = max(times.get(value, 0), time)
        self.in_order: list[Stage] = []
        for time in sorted({*at, *results}, reverse=True):
            self.in_order += [self._loop(results[time][::-1])] if time % 2 else at[time][::-1]
        self.loops = [stage for stage in self.in_order if isinstance(stage, Loop)]

    def _reads(self, step: Step) -> Iterator[tuple[Value, bool]]:
        """Each operand, and whether the step reads it just as a tile makes it."""
        parts = self.ways[step].inputs if step in self.ways else [False] * len(step.inputs)
        for value, part in zip(step.inputs, parts, strict=True):
            yield value, value in self._made and self._made[value] == part

    def _loop(self, outputs: Sequence[Value]) -> Loop:
        needed, steps = set(outputs), []
        inputs: dict[Value, None] = {}
        for step in reversed(self.graph.steps):
            if not needed.isdisjoint(step.outputs):
                steps.append(step)
                for value, is_tile in self._reads(step):
                    if is_tile:
                        needed.add(value)
                    elif value.constant is None:
                        inputs[value] = None
        return Loop([*inputs][::-1], steps[::-1], outputs)

    @property
    def flops(self) -> int:
        each = (stage.steps if isinstance(stage, Loop) else [stage] for stage in self.in_order)
        return sum(step.flops for steps in each for step in steps)

    @property
    def totals(self) -> list[Value]:
        return [value for value, part in self._made.items() if isinstance(part, Total)]

    def fragile_test(self, earlier: Sequence[Value] = ()) -> Step | None:
        """A step that compares a tile exactly with what another loop made from the same numbers.

        Two loops may round a formula differently, and then no entry would equal the maximum.
        """
        earlier = [*earlier]
        for loop in self.loops:
            stale = dependents(self.graph.steps, earlier)
            for step in loop.steps:
                compares = len(step.inputs) > 1 and all(v.constant is None for v in step.inputs)
                if compares and is_exact_test(step) and not stale.isdisjoint(step.inputs):
                    return step
            earlier += loop.outputs
        return None
