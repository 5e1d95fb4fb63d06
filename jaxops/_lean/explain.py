"""Why each of a plan's arrays is still in memory."""

import collections
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxops._lean.graph.graph import Step, Value, readers
from jaxops._lean.graph.rules import Kind
from jaxops._lean.graph.work import Work
from jaxops._lean.loops.options import LoopOption
from jaxops._lean.plan import Fate, Option, Plan
from jaxops._lean.schedule.steps import PACK, unpacking
from jaxops._lean.search.obstacles import obstacles
from jaxops._lean.tiles.options import TileOption


class Remaining(NamedTuple):
    """So many ``copies`` of ``value``. ``step`` is the user's own step that they come from."""

    value: Value
    copies: int
    step: Step | None
    reason: str


def with_children(plan: Plan) -> Iterator[tuple[Plan, int]]:
    """The plan and those of its bodies, each with the number of times that it runs."""
    return ((part, runs) for part, runs, _ in _parts(plan, 1, 1))


def _parts(plan: Plan, runs: int, held: int) -> Iterator[tuple[Plan, int, int]]:
    """This also gives how many of those runs have their residuals in memory at once."""
    yield plan, runs, held
    for option in plan.options:
        for child in option.children:
            count = child.region.iterations
            stacked = option.split.stacked if isinstance(option, LoopOption) else count
            yield from _parts(child, runs * count, held * stacked)


def remaining(plan: Plan) -> Iterator[Remaining]:
    """What is saved, and what else is in memory at the peak."""
    unspent = (plan.region.budget or Work()) - plan.work
    for part, runs, count in _parts(plan, 1, 1):
        yield from _states(part, count)
        reasons = _Reasons(part, unspent / runs)
        # Of JAX's own residuals XLA stores only some, unless a loop has to stack them.
        saved = _saved(part) if part.fates is not None or part is not plan else {}
        found = [(array, _maker(v, part), reasons.saved(v)) for v, array in saved.items()]
        for _, step, value in part.estimate.alive if part is plan else ():
            if value is not None and value not in saved and step.operation is not PACK:
                found.append((value, step, reasons.alive(value)))
        for value, maker, reason in found:
            option = reasons.option_of(maker)
            if option is None or not option.children:  # Otherwise the body's own plan tells more.
                yield Remaining(value, count, option.replaces if option else _origin(maker), reason)


def _states(plan: Plan, count: int) -> Iterator[Remaining]:
    for option in plan.options:
        if isinstance(option, LoopOption):
            copies, reason = count * option.split.states, "the steps after it run again from it"
            yield from (Remaining(v, copies, option.replaces, reason) for v in option.state)


def _saved(plan: Plan) -> dict[Value, Value]:
    """Each saved value that is not in memory anyway, with the array that holds it."""
    fates = plan.fates or dict.fromkeys(plan.joint.residuals, Fate.SAVE)
    freed = {plan.joint.forward.inputs[index] for index in plan.region.stored_only_if_saved}
    return {
        value: unpacking(value).inputs[0] if fate is Fate.PACK else value
        for value, fate in fates.items()
        if fate is not Fate.REPEAT and (value.step is not None or value in freed)
    }


def _maker(value: Value, plan: Plan) -> Step | None:
    """For a body's input, the first step that reads it stands in."""
    return value.step or next((s for s in plan.joint.forward.steps if value in s.inputs), None)


def _origin(step: Step | None) -> Step | None:
    return step and (step.origin or step)


class _Reasons:
    def __init__(self, plan: Plan, unspent: Work) -> None:
        self._options: Mapping[Step | None, Option] = {each.step: each for each in plan.options}
        self._obstacles = obstacles(plan.joint, plan.region)
        self._readers = readers([*plan.joint.forward.steps, *plan.joint.whole_backward.steps])
        self._unspent = unspent

    def option_of(self, step: Step | None) -> Option | None:
        return self._options.get(step and step.origin)

    def saved(self, value: Value) -> str:
        if option := self.option_of(value.step):
            keeper = "the loop over tiles" if isinstance(option, TileOption) else option.name
            return f"{keeper} keeps it for the gradient"
        if value.step is None:
            return "it is an input of the body, from which the rest is repeated"
        if (step := self._in_the_way(value)) is None:
            return "it takes no more to save than what it is made from"
        if isinstance(self.option_of(step), TileOption):
            return "a loop over tiles is never repeated"
        if step in self._obstacles:
            return f"{step.name} {self._obstacles[step].value}"
        if not step.work or not step.work.is_within(self._unspent):
            return f"repeating {step.name} needs a larger recompute"
        return f"repeating {step.name} would hardly lower the peak"

    def alive(self, value: Value) -> str:
        if value.step is not None and value.step.kind >= Kind.PRODUCT:
            return f"{value.step.name} makes it whole"
        unfused = (step for step in self._readers.get(value, ()) if step.kind >= Kind.PRODUCT)
        reader = next(unfused, None)
        return f"{reader.name} reads it whole" if reader else "XLA stores it between two fusions"

    def _in_the_way(self, value: Value) -> Step | None:
        """The nearest step before ``value`` that makes as much, and is not free to repeat."""
        pending, seen = collections.deque([value]), {value}
        while pending:
            if (step := pending.popleft().step) is None:
                continue
            if step in self._obstacles or step.kind >= Kind.PRODUCT:
                return step
            large = [each for each in step.inputs if each.size >= value.size and each not in seen]
            pending += large
            seen.update(large)
        return None
