"""Proposes the steps to repeat: minimum cuts that take ever more products."""

import functools
import itertools
from collections.abc import Collection, Sequence

import jax.numpy as jnp
import numpy as np

from jaxops._lean.cost.stored import materialised
from jaxops._lean.graph.graph import Step, Value
from jaxops._lean.graph.joint import Joint
from jaxops._lean.graph.rules import Kind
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
        self._products = {
            step: index
            for index, step in enumerate(steps)
            if step.kind is Kind.PRODUCT and step not in fixed
        }
        floats = {
            value for value in activations(joint.forward, region) if value.has_dtype(jnp.inexact)
        }
        saved = self._saved(self._network.repeated(self._costs))
        self._segments = Segments(steps, floats, saved)
        self._ranked = functools.cache(self._rank)

    @property
    def narrow(self) -> Boundaries:
        """These make short segments."""
        return self._segments.narrow

    @functools.cached_property
    def coarse(self) -> list[Boundaries]:
        """These make the long ones that suit repeated products."""
        return self._segments.coarse()

    def rungs(self, boundaries: Boundaries) -> list[int]:
        """The FLOPs of each cut, as a saved byte is priced ever higher."""
        flops = (sum(step.flops for step in rung) for rung in self._ranked(boundaries))
        return [*itertools.accumulate(flops)]

    def within(self, boundaries: Boundaries, allowance: float | None) -> frozenset[Step]:
        """The cut that may repeat the best products that fit in ``allowance``, if there is one."""
        if allowance is None:
            return self._cut(boundaries, 0, ())
        allowed = []
        for step in itertools.chain(*self._ranked(boundaries)):
            if step.flops <= allowance:
                allowed.append(step)
                allowance -= step.flops
        return self._cut(boundaries, _ANY_PRODUCT, allowed)

    def fates(self, repeated: Collection[Step]) -> dict[Value, Fate]:
        found = {v: Fate.PACK if self._is_packed(v) else Fate.SAVE for v in self._saved(repeated)}
        return found | {value: Fate.REPEAT for step in repeated for value in step.outputs}

    def _rank(self, boundaries: Boundaries) -> list[list[Step]]:
        """The products that each higher price adds, from those that free most for their FLOPs.

        What is saved late is freed early, so among equals the first layers gain most.
        """
        rungs, taken = [], set()
        for rate in self._rates():
            repeated = self._cut(boundaries, rate, self._products)
            rungs.append([s for s in self._products if s in repeated and s not in taken])
            taken.update(rungs[-1])
        return rungs

    def _rates(self) -> list[float]:
        """FLOPs that a saved byte may be worth, around those at which some product breaks even."""
        ratios = (s.flops / max(s.outputs[0].bytes, 1) for s in self._products if s.flops)
        powers = {np.floor(np.log2(ratio)) + above for ratio in ratios for above in (1, 2)}
        return [2.0**power for power in sorted(powers)] + [_ANY_PRODUCT]

    def _cut(
        self, boundaries: Boundaries, rate: float, products: Collection[Step]
    ) -> frozenset[Step]:
        costs = self._costs.copy()
        for step in products:
            costs[self._products[step]] = step.flops / rate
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
