"""One step of a scan, under a plan for its body, as the few graphs that nested loops run."""

import functools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from jaxops._lean.graph.graph import Graph, Step, Value, dependents
from jaxops._lean.graph.jaxprs import carries
from jaxops._lean.graph.rules import Kind
from jaxops._lean.plan import Plan
from jaxops._lean.schedule.order import Scheduler
from jaxops._lean.schedule.steps import BARRIER, PACK, barrier


class Reversal(NamedTuple):
    """How to go back through a step, for the cotangents of some of the loop's results.

    Attributes:
        carried: the carries that get a cotangent, from the loop's results or from the next step.
        given: the body's outputs that have a derivative and get a cotangent.
        argnums: the body's inputs that get a gradient.
        state: the carries from which the step runs again. A metric or a log is not among them.
        stacked: the residuals that differ between steps, and are not slices of an operand.
        advance: gives the next ``state``.
        saving: gives the next ``state``, then ``stacked``.
        only_saving: gives ``stacked``.
        backward: gives the gradients. It reads ``cotangents``, one for each of ``given``.
    """

    carried: list[int]
    given: tuple[int, ...]
    argnums: tuple[int, ...]
    state: list[Value]
    stacked: list[Value]
    advance: Graph
    saving: Graph
    only_saving: Graph
    backward: Graph
    cotangents: Sequence[Value]

    def is_like(self, other: "Reversal") -> bool:
        """Whether one may go on where the other ends."""
        return (self.carried, self.argnums) == (other.carried, other.argnums)


class Iteration:
    """The body's inputs are ``constants``, ``carries`` and ``slices``.

    Attributes:
        hoisted: makes what is the same in every step, as JAX does before a loop.
        whole: the ``Reversal`` for all the cotangents.
    """

    def __init__(self, loop: Step, plan: Plan) -> None:
        self.loop, self.plan, self.joint = loop, plan, plan.joint
        self._scheduler = Scheduler(plan.joint, plan.region)
        self.positions = positions = carries(loop)
        inputs = self.joint.forward.inputs
        self.constants, self.slices = inputs[: positions.start], inputs[positions.stop :]
        self.carries = inputs[positions.start : positions.stop]
        self._next = dict(zip(self.carries, self.joint.outputs, strict=False))
        self._schedule = functools.cache(self._make_schedule)
        self.hoisted = self._invariant_part()
        self.reversal = functools.cache(self._reversal)
        self.whole = self.reversal(self.joint.differentiable_outputs)

    @functools.cached_property
    def forward(self) -> Graph:
        """It gives the body's outputs."""
        return self._part(self.joint.forward.steps, self.joint.outputs)

    @functools.cached_property
    def forward_and_saving(self) -> Graph:
        """It gives the body's outputs, then all that is stacked."""
        steps = self._schedule(self.whole.given)[0]
        return self._part(steps, [*self.joint.outputs, *self.whole.stacked])

    def _make_schedule(self, given: tuple[int, ...]) -> tuple[Sequence[Step], Graph, list[Value]]:
        """The forward steps, the backward graph, and what the first saves for the second."""
        fates = self.plan.fates
        backward = self._scheduler.backward(self.joint.backward(given).graph, fates)
        return self._scheduler.forward(backward, fates).steps, backward.graph, backward.saved

    def _invariant_part(self) -> Graph:
        saved = self._schedule(self.joint.differentiable_outputs)[2]
        steps = [*self.joint.forward.steps, *_packing(saved)]
        varying = dependents(steps, [*self.carries, *self.slices])
        steps = [step for step in steps if varying.isdisjoint(step.outputs)]
        # A broadcast is free where it is read, and would be a whole array out here.
        whole = (s for s in steps if not (s.kind is Kind.VIEW and s.rule.makes_axes))
        outputs = [value for step in whole for value in step.outputs]
        outputs += (value for value in saved if value.step and value not in varying)
        return Graph(self.constants, steps, [*dict.fromkeys(outputs)])

    def _reversal(self, used: tuple[int, ...]) -> Reversal:
        carried, given = self._with_earlier_steps(used)
        steps, backward, saved = self._schedule(given)
        backward = self._part(backward.steps, backward.outputs)
        varying = set(backward.inputs) - {*self.constants, *self.slices, *self.hoisted.outputs}
        stacked = [value for value in saved if value in varying]
        state = self._state_behind(stacked)
        following = [self._next[value] for value in state]
        whole, argnums = self.joint.backward(given)
        advance = self._part(self.joint.forward.steps, following)
        saving = self._part(steps, [*following, *stacked])
        graphs = advance, saving, self._part(steps, stacked), backward
        return Reversal(carried, given, argnums, state, stacked, *graphs, whole.inputs)

    def _with_earlier_steps(self, used: Collection[int]) -> tuple[list[int], tuple[int, ...]]:
        """Any other carry gets no cotangent, since a real zero makes NaN of an infinite slope."""
        differentiable, found = self.joint.differentiable_outputs, set(used)
        while True:
            given = tuple(index for index in differentiable if index in found)
            reached = (i for i in self.joint.reached(given) if i in self.positions)
            if (carried := set(map(self.positions.index, reached))) <= found:
                return sorted(i for i in found if i < len(self.positions)), given
            found |= carried

    def _state_behind(self, stacked: Sequence[Value]) -> list[Value]:
        steps = [*self.joint.forward.steps, *_packing(stacked)]
        state: list[Value] = []
        while True:
            read = set(self._part(steps, [*stacked, *map(self._next.__getitem__, state)]).inputs)
            if (found := [value for value in self.carries if value in read]) == state:
                return state
            state = found

    def _part(self, schedule: Sequence[Step], outputs: Sequence[Value]) -> Graph:
        """The steps that ``outputs`` need beyond what is hoisted. Its inputs are what they read."""
        hoisted = set(self.hoisted.outputs)
        needed, steps = dict.fromkeys(_variables(outputs)), []
        for step in reversed(schedule):
            wanted = [v for v in dict.fromkeys(step.outputs) if v in needed and v not in hoisted]
            if wanted:
                steps.append(barrier(wanted) if step.operation is BARRIER else step)
                for value in wanted:
                    del needed[value]
                needed.update(dict.fromkeys(_variables(steps[-1].inputs)))
        return Graph([*needed], steps[::-1], outputs)


def _packing(saved: Iterable[Value]) -> list[Step]:
    return [value.step for value in saved if value.step and value.step.operation is PACK]


def _variables(values: Iterable[Value]) -> Iterable[Value]:
    return (value for value in values if value.constant is None)
