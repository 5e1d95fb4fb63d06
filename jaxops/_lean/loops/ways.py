"""The ways to run a scan that are worth offering: nested, with two plans, or on the host."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxops._lean.graph.graph import Value
from jaxops._lean.graph.rules import iterations
from jaxops._lean.graph.work import Work, total
from jaxops._lean.loops.host import Offload
from jaxops._lean.loops.iteration import Iteration
from jaxops._lean.loops.nest import unrolling
from jaxops._lean.loops.prices import LONG, Prices
from jaxops._lean.loops.split import Sizes, Split, best_split, flat_split
from jaxops._lean.plan import Region
from jaxops._lean.schedule.copies import can_offload


class Way(NamedTuple):
    """How to run a scan.

    Attributes:
        iterations: its steps. If the tail has another plan for the body, that comes second.
        held: the bytes of states and residuals on the device, over all copies of the loop.
        copies: the cost of ``offload``.
    """

    iterations: tuple[Iteration, ...]
    split: Split
    held: float
    offload: Offload = Offload()
    copies: Work = Work()

    @property
    def iteration(self) -> Iteration:
        return self.iterations[0]

    @property
    def runs(self) -> tuple[int, ...]:
        """How many steps each of the ``iterations`` takes."""
        nested, tail = self.split.nested, self.split.tail
        return (nested, tail) if len(self.iterations) > 1 else (nested + tail,)

    @property
    def stacked(self) -> tuple[int, ...]:
        """How many of those have their residuals at once, on the device or the host."""
        if len(self.iterations) > 1:
            return self.split.lengths[-1], self.split.tail
        return (self.split.stacked,) if self.split.repeated else self.runs


def sizes_of(iteration: Iteration, region: Region) -> Sizes:
    state, stacked = iteration.whole.state, iteration.whole.stacked
    return Sizes(bytes_of(state), bytes_of(stacked), max(region.iterations, 1))


def nested(
    iteration: Iteration, sizes: Sizes, prices: Prices, allowance: Work, deepest: int
) -> Iterator[Way]:
    """The best for each depth. Only so many steps may run again, so the rest are the tail."""
    length, unroll = iterations(iteration.loop.equation), unrolling(iteration.loop.params)
    for levels in range(1, min(deepest, length.bit_length() // 2) + 1):
        most = prices.most_steps(allowance, levels)
        # A long loop always has a tail, so that the program is the same for every length.
        if split := best_split(length, levels, sizes, most, unroll, has_tail=length >= LONG):
            yield Way((iteration,), split, sizes.held(split))


def with_two_plans(frontier: Sequence[Iteration], region: Region) -> Iterator[Way]:
    """The first steps take a plan that is too costly for all, so that a budget is met closely."""
    length = iterations(frontier[0].loop.equation)
    for rest, first in itertools.combinations(frontier, 2):
        left = region.allowance - rest.plan.work * length
        turns = left.pays_for(first.plan.work - rest.plan.work)
        if turns >= length or not Work().is_within(left) or not first.whole.is_like(rest.whole):
            continue
        if split := flat_split(length, None, turns):
            sizes = sizes_of(first, region), sizes_of(rest, region)
            held = split.nested * sizes[0].residuals + split.tail * sizes[1].residuals
            yield Way((first, rest), split, held * sizes[0].copies)


class OnTheHost:
    """The first steps wait there, as far as the allowance goes. The tail stays on the device."""

    def __init__(self, iteration: Iteration, sizes: Sizes, allowance: Work) -> None:
        self._iteration, self._sizes, self._allowance = iteration, sizes, allowance
        self._target = iteration.plan.region.target
        self._length = iterations(iteration.loop.equation)
        passes = iteration.forward, iteration.whole.backward
        self._times = [total(step.work for step in each.steps).time for each in passes]

    def residuals(self) -> Iterator[Way]:
        """With all that a step saves, or with as much as its work hides."""
        values = self._large(self._iteration.whole.stacked)
        room = min(self._times) / self._target.link
        hidden: list[Value] = []
        for value in sorted(values, key=lambda value: -value.bytes):
            if bytes_of([*hidden, value]) <= room:
                hidden.append(value)
        for chosen in dict.fromkeys([frozenset(values), frozenset(hidden)]):
            yield from self._ways(chosen, None, self._length)

    def states(self, prices: Prices) -> Iterator[Way]:
        """Each step's, or as few as fit on the host, or as few as the work between them hides."""
        size = bytes_of(values := frozenset(self._large(self._iteration.whole.state)))
        to_fit = self._length * size / max(self._allowance.host, 1)
        to_hide = self._target.link * size / max(self._times[0], 1)
        for span in dict.fromkeys(math.ceil(max(1, n)) for n in (1, to_fit, max(to_fit, to_hide))):
            yield from self._ways(values, span, prices.most_steps(self._allowance, 1, span == 1))

    def _large(self, values: Sequence[Value]) -> list[Value]:
        return [value for value in values if can_offload(value, self._target)]

    def _ways(self, values: frozenset[Value], span: int | None, most_steps: int) -> Iterator[Way]:
        size, steps = bytes_of(values), span or 1
        for overlaps in (True, False) if values else ():
            hidden = (overlaps * steps * time for time in self._times)
            waiting = sum(max(self._target.link * size - time, 0) for time in hidden)
            each = Work(waiting=waiting, host=size)
            turns = min(self._allowance.pays_for(each), most_steps // steps)
            if split := flat_split(self._length, span, turns):
                held = self._held(split, size) + overlaps * size
                offload, copies = Offload(values, overlaps), each * split.lengths[0]
                yield Way((self._iteration,), split, held, offload, copies)

    def _held(self, split: Split, offloaded: int) -> int:
        sizes = self._sizes
        if split.repeated:
            return sizes._replace(state=sizes.state - offloaded).held(split) + offloaded
        return self._length * sizes.residuals - (split.nested - 1) * offloaded


def bytes_of(values: Iterable[Value]) -> int:
    return sum(value.bytes for value in values)
