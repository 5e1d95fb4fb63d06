"""Which saved values wait on the host, and when they are copied each way.

The link carries one layer's values at a time. A copy out must end before the next layer's begins,
and a copy back starts no sooner than the layer before it has its own values. So the device holds
two layers' at most. Within those limits each copy gets as much work beside it as hides it.
"""

import bisect
import collections
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxops._lean.cost.target import Target
from jaxops._lean.graph.graph import Step, Value
from jaxops._lean.graph.rules import Kind
from jaxops._lean.graph.work import Work
from jaxops._lean.schedule.barriers import Waiting, largest_operand
from jaxops._lean.schedule.steps import BARRIER, barrier

Anchors = Mapping[Step, Value]  # These steps make a cotangent that is in memory anyway.
_GAPS = (0, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1, 2)


class Timeline(NamedTuple):
    """A pass as copies see it. The backward pass is mirrored, so that the same rules serve both.

    Attributes:
        stops: the positions of the steps at which a barrier can hold a copy.
        times: the work from the start to each stop.
        starts: for each value, the time at which its copy starts, and the first stop after that.
    """

    stops: list[int]
    times: list[float]
    starts: dict[Value, tuple[float, int]]

    @classmethod
    def forward(cls, steps: Sequence[Step]) -> "Timeline":
        """A copy out starts when its value is made, and ends before some product."""
        line, time = cls([], [], {}), 0.0
        for position, step in enumerate(steps):
            if step.kind >= Kind.PRODUCT and step.operation is not BARRIER and step.inputs:
                line.stops.append(position)
                line.times.append(time)
            time += step.work.time
            line.starts.update(dict.fromkeys(step.outputs, (time, len(line.stops))))
        return line

    @classmethod
    def backward(cls, steps: Sequence[Step], anchors: Anchors) -> "Timeline":
        """A copy back starts after an anchor, and ends at its first reader."""
        line, time = cls([], [], {}), 0.0
        for position, step in reversed([*enumerate(steps)]):
            if step in anchors:
                line.stops.append(position)
                line.times.append(time)
            time += step.work.time
            line.starts.update(dict.fromkeys(step.inputs, (time, len(line.stops))))
        return line

    def has_room(self, value: Value, time: float) -> bool:
        """Whether the pass goes on for so long after the copy's start, and for another stop."""
        start, stop = self.starts.get(value, (0, len(self.stops)))
        return stop + 1 < len(self.stops) and start + time <= self.times[-1]

    def copies(
        self, values: Collection[Value], link: float
    ) -> tuple[dict[int, list[Value]], float]:
        """By position, the values whose copies are held there. Then the time spent waiting."""
        layers = collections.defaultdict(list)
        for value in values:
            layers[self.starts[value][1]].append(value)
        held: dict[int, list[Value]] = collections.defaultdict(list)
        waiting, last = 0.0, len(self.stops) - 1
        for first, following in itertools.pairwise([*sorted(layers), last]):
            start = max(self.starts[value][0] for value in layers[first])
            done = start + link * sum(value.bytes for value in layers[first])
            stop = min(bisect.bisect_left(self.times, done, first + 1), following, last)
            held[self.stops[stop]] += layers[first]
            waiting += max(done - self.times[stop], 0)
        return held, waiting


def can_offload(value: Value, target: Target) -> bool:
    return value.bytes >= target.least_offloaded and value.has_dtype(jnp.number)


def choose(
    saved: Collection[Value], out: Timeline, back: Timeline, allowance: Work, target: Target
) -> tuple[list[Value], Work]:
    """The earliest values wait longest, so they come first. Gaps between them save waiting."""
    candidates = [value for value in out.starts if value in saved and can_offload(value, target)]

    def distance(first: Value, second: Value) -> float:
        return min(abs(line.starts[first][0] - line.starts[second][0]) for line in (out, back))

    def spaced(gap: float) -> tuple[list[Value], Work]:
        """Each copy has the link to itself for this share of its time."""
        taken: list[Value] = []
        host = 0
        for value in candidates:
            time = gap * target.link * value.bytes
            if not (out.has_room(value, time) and back.has_room(value, time)):
                continue
            is_busy = taken and distance(taken[-1], value) < gap * target.link * taken[-1].bytes
            if not is_busy and host + value.bytes <= allowance.host:
                taken.append(value)
                host += value.bytes
        waiting = sum(line.copies(taken, target.link)[1] for line in (out, back))
        return taken, Work(waiting=waiting, host=host)

    allowed = (each for each in map(spaced, _GAPS) if each[1].waiting <= allowance.waiting)
    return max(allowed, key=lambda each: (each[1].host, -each[1].waiting), default=([], Work()))


def going_out(steps: Sequence[Step], copies: Sequence[Value], link: float) -> Iterator[Step]:
    """The forward pass, which also makes these ``copies`` on the host.

    Each is listed where it must have ended, as the device holds its value until then. Only its
    operand limits how early XLA starts it.
    """
    copy_of = {copy.maker.inputs[0]: copy for copy in copies}
    held, _ = Timeline.forward(steps).copies(copy_of, link)
    for position, step in enumerate(steps):
        if due := [copy_of[value] for value in held.get(position, ())]:
            yield from (copy.maker for copy in due)
            yield barrier([largest_operand(step), *due])
        yield step


def coming_back(
    steps: Sequence[Step],
    fetches: Mapping[Value, Step],
    anchors: Anchors,
    waiting: Waiting,
    link: float,
) -> Iterator[Step]:
    """The backward pass, with the steps that fetch these values. It adds them to ``waiting``."""
    line = Timeline.backward(steps, anchors)
    # With only some of the outputs' cotangents, a value may be needed before any anchor.
    late = {value: None for value in fetches if line.has_room(value, 0)}
    held, _ = line.copies(late, link)
    yield from (step for value, step in fetches.items() if value not in late)
    fetched_at = {value: position for position, due in held.items() for value in due}
    made_at = {value: position for position, step in enumerate(steps) for value in step.outputs}
    # A repeat from a value that is not yet back waits for the copy instead of its anchor.
    for anchor, values in waiting.items():
        for value in values.keys() & fetches.keys():
            if anchor not in made_at or made_at[anchor] <= fetched_at.get(value, -1):
                del values[value]
    for position, step in enumerate(steps):
        yield step
        for value in held.get(position, ()):
            waiting[anchors[step]][fetches[value].inputs[0]] = None
            yield fetches[value]
