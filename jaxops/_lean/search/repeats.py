"""Proposes the steps to repeat: minimum cuts that take ever more costly steps."""

import functools
import itertools
from collections.abc import Collection, Sequence

import jax.numpy as jnp
import numpy as np

from jaxops._lean.cost.stored import materialised
from jaxops._lean.graph import chains
from jaxops._lean.graph.graph import Step, Value
from jaxops._lean.graph.joint import Joint
from jaxops._lean.graph.rules import Kind
from jaxops._lean.graph.work import Work, total
from jaxops._lean.plan import Fate, Region
from jaxops._lean.search.cut import Network
from jaxops._lean.search.obstacles import activations, obstacles
from jaxops._lean.search.segments import Segments

Boundaries = tuple[int, ...]
_ANY_PRODUCT = 2.0**24  # At this many FLOPs for a byte, every product is worth repeating.


class Repeats:
    """The cuts of one joint graph. No repeat crosses the ``boundaries`` that it is given."""

    def __init__(self, joint: Joint, region: Region) -> None:
        self._joint, self._target = joint, region.target
        self._steps = steps = joint.forward.steps
        stored = materialised(steps)
        inputs = [joint.forward.inputs[index] for index in region.stored_only_if_saved]
        prices = {value: float(value.bytes) for value in inputs}
        for value in (value for step in steps for value in step.outputs):
            price = value.bytes / 8 if self._is_packed(value) else value.bytes
            prices[value] = price * (1 if value in stored else self._target.extra_write)
        self._network = Network(steps, prices, joint.residuals)

        fixed = obstacles(joint, region)
        self._costs = np.array([np.inf if s in fixed else self._cost(s) for s in steps], float)
        self._position = {step: index for index, step in enumerate(steps)}
        self._costly = {step: work for step, work in _costly(joint).items() if step not in fixed}
        self.most = total(self._costly.values())
        # With an allowance, no link of a chain runs again for free.
        self._charged_costs = self._costs.copy()
        self._charged_costs[[self._position[step] for step in self._costly]] = np.inf

        chained = (v for step in steps if step.origin in joint.link_of for v in step.outputs)
        states = {value for value in chained if not chains.is_view_of_input(value)}
        alive = {v for v in activations(joint.forward, region) | states if v.has_dtype(jnp.inexact)}
        saved = self._saved(self._network.repeated(self._charged_costs))
        self._segments = Segments(steps, alive, saved, joint.link_of)
        self._ranked = functools.cache(self._rank)

    @property
    def narrow(self) -> Boundaries:
        """These make short segments."""
        return self._segments.narrow

    @functools.cached_property
    def coarse(self) -> list[Boundaries]:
        """These make the long ones that suit repeated products."""
        return self._segments.coarse()

    def rungs(self, boundaries: Boundaries) -> list[float]:
        """The time of each cut, as a saved byte is priced ever higher."""
        return [*itertools.accumulate(self._work(rung).time for rung in self._ranked(boundaries))]

    def cheap(self, boundaries: Boundaries) -> frozenset[Step]:
        """The cut that needs no allowance."""
        return self._repeated(boundaries, self._costs.copy())

    def within(
        self, boundaries: Boundaries, time: float, budget: Work
    ) -> tuple[frozenset[Step], Work]:
        """The cut that may repeat the best costly steps that fit in both limits, and its work."""
        allowed = []
        for step in itertools.chain(*self._ranked(boundaries)):
            if (work := self._costly[step]).time <= time and work.is_within(budget):
                allowed.append(step)
                time, budget = time - work.time, budget - work
        repeated = self._cut(boundaries, _ANY_PRODUCT, allowed)
        return repeated, self._work(repeated.intersection(allowed))

    def fates(self, repeated: Collection[Step]) -> dict[Value, Fate]:
        found = {v: Fate.PACK if self._is_packed(v) else Fate.SAVE for v in self._saved(repeated)}
        return found | {value: Fate.REPEAT for step in repeated for value in step.outputs}

    def _work(self, steps: Collection[Step]) -> Work:
        return total(self._costly[step] for step in steps)

    def _rank(self, boundaries: Boundaries) -> list[list[Step]]:
        """The steps that each higher price adds, from those that free most for their time.

        What is saved late is freed early, so among equals the first layers gain most.
        """
        rungs, taken = [], set()
        for rate in self._rates():
            repeated = self._cut(boundaries, rate, self._costly)
            rungs.append([s for s in self._costly if s in repeated and s not in taken])
            taken.update(rungs[-1])
        return rungs

    def _rates(self) -> list[float]:
        """FLOPs that a saved byte may be worth, around those at which some step breaks even."""
        ratios = (w.time / max(s.outputs[0].bytes, 1) for s, w in self._costly.items() if w)
        powers = {np.floor(np.log2(ratio)) + above for ratio in ratios for above in (1, 2)}
        return [2.0**power for power in sorted(powers)] + [_ANY_PRODUCT]

    def _cut(
        self, boundaries: Boundaries, rate: float, allowed: Collection[Step]
    ) -> frozenset[Step]:
        costs = self._charged_costs.copy()
        for step in allowed:
            costs[self._position[step]] = self._costly[step].time / rate
        return self._repeated(boundaries, costs)

    def _repeated(self, boundaries: Boundaries, costs: np.ndarray) -> frozenset[Step]:
        costs[self._segments.crossing(boundaries)] = np.inf
        return self._network.repeated(costs)

    def _saved(self, repeated: Collection[Step]) -> set[Value]:
        read: Sequence[Value] = [*self._joint.residuals, *(v for s in repeated for v in s.inputs)]
        return {value for value in read if value.step not in repeated and value.constant is None}

    def _is_packed(self, value: Value) -> bool:
        is_large = value.step is not None and value.size >= self._target.small
        return is_large and value.has_dtype(jnp.bool_)

    def _cost(self, step: Step) -> float:
        target = self._target
        if step.kind >= Kind.PRODUCT:
            return np.inf
        if step.kind is Kind.REDUCTION:
            return target.reduction_price * max(value.size_per_device for value in step.inputs)
        price = target.view_price if step.kind is Kind.VIEW else target.pointwise_price
        price = target.draw_price if step.rule.is_draw else price
        return price * max((value.size_per_device for value in step.outputs), default=0)


def _costly(joint: Joint) -> dict[Step, Work]:
    """The steps that need an allowance.

    A link's cheap steps add to the price of its routines, or else of the steps that end it,
    by their size.
    """
    steps, link_of = joint.forward.steps, joint.link_of
    found = {step: Work(step.flops) for step in steps if step.kind is Kind.PRODUCT}
    found |= {step: step.work for step in steps if step.kind is Kind.ROUTINE}
    ends = {value.step for value in chains.leaving(steps, link_of)}
    for number, run in itertools.groupby(steps, lambda step: link_of.get(step.origin)):
        if number is not None:
            link = [*run]
            payers = [s for s in link if s.kind is Kind.ROUTINE] or [s for s in link if s in ends]
            traffic = sum(s.work.traffic for s in joint.links[number] if s.kind < Kind.ROUTINE)
            size = max(sum(step.outputs[0].size for step in payers), 1)
            for step in payers:
                share = Work(0, traffic * step.outputs[0].size // size)
                found[step] = found.get(step, Work()) + share
    return {step: found[step] for step in steps if step in found}
