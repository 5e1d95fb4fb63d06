"""Chooses the steps to repeat: minimum cuts propose plans, and their estimated peaks decide."""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops._base import options
from jaxops._dispatch.devices import target_device
from jaxops._lean.added_steps import barrier, is_mask, keeps_barriers
from jaxops._lean.cut import Network
from jaxops._lean.graph import Graph, Step, Value, dependents
from jaxops._lean.joint import Joint
from jaxops._lean.liveness import in_memory, peak_bytes
from jaxops._lean.primitives import Kind
from jaxops._lean.schedule import Scheduler
from jaxops._lean.segments import Segments
from jaxops._lean.shortlist import shortlist

# What repeating a step costs, in bytes saved per element. XLA fuses these into their readers.
_COSTS = {Kind.VIEW: 1 / 4096, Kind.POINTWISE: 1 / 512, Kind.REDUCTION: 1}
_EXTRA_WRITE = 1.1  # Saving a value that XLA would not otherwise store costs this much more.
# A plan with more work must promise this much less, since the estimate is not exact. It follows
# XLA's GPU compiler more closely than the CPU's.
_WORTHWHILE_ON_GPU, _WORTHWHILE_ON_CPU = 0.93, 0.83
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


@dataclass(frozen=True)
class Region:
    """Where a graph runs: as the whole function, or as the body of a loop or a branch.

    Attributes:
        recompute: the share of its own product FLOPs that it may spend again.
        iterations: how many times its residuals are stacked. It is 0 for the whole function.
        charged: the positions of the inputs that are in memory only if they are saved.
        preferences: those of the ``options`` around the place where it was traced.
    """

    recompute: float
    iterations: int = 0
    charged: frozenset[int] = frozenset()
    preferences: options.Preferences = field(default_factory=options.preferences)


class Plan(NamedTuple):
    """``repeated`` is None where JAX's own choice is best."""

    joint: Joint
    scheduler: Scheduler
    repeated: frozenset[Step] | None
    flops: int
    peak: int
    saved_bytes: int


class Planner:
    def __init__(self, joint: Joint, region: Region, may_be_sharded: bool) -> None:
        self._joint, self._region = joint, region
        self._backward = joint.whole_backward
        self._steps = steps = joint.forward.steps
        inputs = joint.forward.inputs
        self._charged = {inputs[index] for index in region.charged}
        results = (v for step in steps if step.kind >= Kind.PRODUCT for v in step.outputs)
        self._activations = dependents(steps, [*self._charged, *results])
        # In a loop no repeat can merge with its original, and a barrier would copy a slice.
        unheld = set(inputs) if region.iterations > 1 else ()
        self._scheduler = Scheduler(joint.forward, unheld, hurries=not may_be_sharded)

        self._stored = stored = in_memory(steps)
        prices = {value: float(value.bytes) for value in self._charged}
        for value in (value for step in steps for value in step.outputs):
            price = value.size / 8 if is_mask(value) else value.bytes
            prices[value] = price * (1 if value in stored else _EXTRA_WRITE)
        read = [value for step in self._backward.steps for value in step.inputs]
        self._network = Network(steps, prices, read)
        self._shortlist = functools.partial(shortlist, steps=steps, prices=prices, read=read)

        fixed = _compared(self._backward)
        if may_be_sharded:
            # A weight that is cast again would be gathered again.
            fixed |= stored - self._activations
        self._costs = np.array([_cost(step, fixed) for step in steps], float)
        self._flops = np.array([step.flops for step in steps], float)
        self._is_product = np.array(
            [step.kind is Kind.PRODUCT and fixed.isdisjoint(step.outputs) for step in steps], bool
        )

    def plans(self, budget: float) -> Iterator[Plan]:
        """Those within ``budget``. A larger one only adds candidates."""
        yield self._plain()
        free = self._cut(0, ())
        saved, _ = self._scheduler.backward(self._backward, free)
        floats = {value for value in self._activations if value.has_dtype(jnp.inexact)}
        segments = Segments(self._steps, floats, set(saved))
        splits = [segments.narrow, (), *(segments.coarse() if self._region.recompute else ())]
        ladders = (self._ladder(segments, split, budget) for split in dict.fromkeys(splits))
        flops = {repeated: _flops(repeated) for ladder in ladders for repeated in ladder}
        ranked = sorted((each for each in flops if flops[each] <= budget), key=flops.__getitem__)
        yield from (self._plan(repeated) for repeated in ranked if not flops[repeated])
        yield from map(self._plan, self._shortlist([each for each in ranked if flops[each]]))

    def _ladder(
        self, segments: Segments, boundaries: Sequence[int], budget: float
    ) -> Iterator[frozenset[Step]]:
        """Cuts that repeat ever more products, and between two of them, the start of the second."""
        crossing = segments.crossing(boundaries)
        yield (last := self._cut(0, crossing))
        if not self._region.recompute:
            return
        ends = [*segments.narrow, len(self._steps)]
        shares = (0.125, 0.25, 0.5, 0.75, 1) if boundaries else (1,)
        stops = dict.fromkeys(ends[int(share * (len(ends) - 1))] for share in shares)
        for rate in self._rates():
            repeated = self._cut(rate, crossing)
            if repeated == last:
                continue
            # What is saved late is freed early, so the first layers gain most from repeats.
            for stop in sorted({*stops, *boundaries[-1:]}):
                early = frozenset(self._steps[:stop])
                yield (repeated & early) | (last - early)
            if _flops(last := repeated) > budget:
                return

    def _rates(self) -> list[float]:
        """FLOPs that a saved byte may be worth, around those at which some product breaks even."""
        ratios = (s.flops / max(s.outputs[0].bytes, 1) for s in self._steps if s.flops)
        powers = {np.floor(np.log2(ratio)) + above for ratio in ratios for above in (1, 2)}
        return [2.0**power for power in sorted(powers)] + [2.0**24]

    def _cut(self, rate: float, crossing: Sequence[int] | np.ndarray) -> frozenset[Step]:
        costs = self._costs.copy()
        if rate:
            costs[self._is_product] = self._flops[self._is_product] / rate
        costs[np.asarray(crossing, int)] = np.inf
        return self._network.repeated(costs)

    def _plan(self, repeated: frozenset[Step]) -> Plan:
        saved, backward = self._scheduler.backward(self._backward, repeated)
        forward = self._scheduler.forward(self._joint.outputs, saved)
        return self._estimated(repeated, forward, saved, backward)

    def _plain(self) -> Plan:
        forward = self._joint.forward
        read = {value for step in self._backward.steps for value in step.inputs}
        saved = [value for value in dict.fromkeys(forward.outputs) if value in read]
        return self._estimated(None, forward, saved, self._backward)

    def _estimated(
        self, repeated: frozenset[Step] | None, forward: Graph, saved: list[Value], backward: Graph
    ) -> Plan:
        # XLA cannot fuse across the end of a body.
        between = [barrier(saved)] if self._region.iterations else []
        steps = [*forward.steps, *between, *backward.steps]
        peak = peak_bytes(steps, {*self._joint.outputs, *backward.outputs})
        if not keeps_barriers():  # The loop that stands in for one copies any argument.
            held = {v for step in backward.steps if step.name == "barrier" for v in step.inputs}
            peak += max((value.bytes for value in held.intersection(forward.inputs)), default=0)
        saved_bytes = sum(v.bytes for v in saved if v.step is not None or v in self._charged)
        peak += max(self._region.iterations - 1, 0) * saved_bytes
        flops = _flops(repeated or ())
        return Plan(self._joint, self._scheduler, repeated, flops, peak, saved_bytes)


def best(plans: Sequence[Plan], is_part: bool) -> Plan:
    """The lowest peak, unless it is hardly lower than that of a plan with less work.

    Plans that repeat no product count in the order given: JAX's own, then short repeats, then long.
    A part of a model, such as one block, is also judged by what it leaves for the rest to hold.
    """

    def score(plan: Plan) -> float:
        return plan.peak + plan.saved_bytes * (0.5 if is_part else 0.01)

    share = _WORTHWHILE_ON_GPU if target_device([]).is_gpu else _WORTHWHILE_ON_CPU
    chosen = plans[0]
    for plan in sorted(plans, key=lambda plan: (plan.flops, plan.flops and score(plan))):
        if score(plan) < share * score(chosen) and plan.peak <= chosen.peak:
            chosen = plan
    return chosen


def _flops(steps: Collection[Step]) -> int:
    return sum(step.flops for step in steps)


def _cost(step: Step, fixed: Collection[Value]) -> float:
    if step.kind not in _COSTS or _is_exact_test(step) or any(v in fixed for v in step.outputs):
        return np.inf
    counted = step.inputs if step.kind is Kind.REDUCTION else step.outputs
    return _COSTS[step.kind] * max((value.size for value in counted), default=0)


def _is_exact_test(step: Step) -> bool:
    """Whether rounding could overturn a step, as in finding which input is the maximum.

    A repeat may be fused differently, and so round differently, from the value that it meets.
    """
    if step.name not in _COMPARISONS or not step.inputs[0].has_dtype(jnp.inexact):
        return False
    return step.name in ("eq", "ne") or all(value.constant is None for value in step.inputs)


def _compared(backward: Graph) -> set[Value]:
    """The values that a custom backward rule tests exactly."""
    found: set[Value] = set()
    for step in reversed(backward.steps):
        if _is_exact_test(step) or (step.is_fusible and not found.isdisjoint(step.outputs)):
            found.update(step.inputs)
    return found
