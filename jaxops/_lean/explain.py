"""Why each of a plan's arrays is still in memory."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxops._base.sites import Site, library_function, site_of
from jaxops._base.sizes import size_text, type_text
from jaxops._lean.graph.graph import Step, Value, readers
from jaxops._lean.graph.rules import Kind
from jaxops._lean.graph.work import Work
from jaxops._lean.loops.options import LoopOption
from jaxops._lean.plan import Fate, Option, Plan
from jaxops._lean.schedule.steps import PACK, unpacking
from jaxops._lean.search.obstacles import obstacles
from jaxops._lean.tiles.options import TileOption

_IN_A_MESSAGE = 5


class Remaining(NamedTuple):
    """So many ``copies`` of ``value``. ``step`` is the user's own step that they come from."""

    value: Value
    copies: int
    step: Step | None
    reason: str


class Group(NamedTuple):
    """Remaining arrays of one type, from one line and for one reason. ``bytes`` are of them all."""

    type: str
    copies: int
    bytes: int
    op: str
    source: str
    reason: str

    def __str__(self) -> str:
        place = f" at {self.source}" if self.source else ""
        arrays = f"{self.copies} × {self.type} from {self.op}{place}"
        return f"{size_text(self.bytes)}: {arrays}, as {self.reason}"


def grouped(plans: Iterable[Plan]) -> list[Group]:
    """The largest come first."""
    counts: collections.Counter[tuple[str, int, Site, str]] = collections.Counter()
    for value, count, step, reason in (each for plan in plans for each in remaining(plan)):
        counts[type_text(value.aval.dtype, value.shape), value.bytes, site(step), reason] += count
    groups = (Group(text, n, n * size, *at, why) for (text, size, at, why), n in counts.items())
    return sorted((group for group in groups if group.bytes), key=lambda group: -group.bytes)


def in_the_way(groups: Sequence[Group]) -> list[str]:
    """Lines for a message."""
    lines = [
        f"  {group}" for group in groups[:_IN_A_MESSAGE] if 100 * group.bytes >= groups[0].bytes
    ]
    return ["The largest arrays in the way are:", *lines] if lines else []


def site(step: Step | None) -> Site:
    if step is None or step.equation is None:
        return Site("" if step is None else step.name, "")
    function = library_function(step.equation) if step.rule.is_custom else None
    return site_of(step.equation.replace(source_info=step.source), function)


def with_children(plan: Plan) -> Iterator[tuple[Plan, int]]:
    """The plan and those of its bodies, each with the number of times that it runs."""
    return ((part, runs) for part, runs, _ in _parts(plan, 1, 1))


def _parts(plan: Plan, runs: int, held: int) -> Iterator[tuple[Plan, int, int]]:
    """This also gives how many of those runs have their residuals in memory at once."""
    yield plan, runs, held
    for option in plan.options:
        counts = stacked = tuple(child.region.iterations for child in option.children)
        if isinstance(option, LoopOption):
            counts, stacked = option.way.runs, option.way.stacked
        for child, count, at_once in zip(option.children, counts, stacked, strict=True):
            yield from _parts(child, runs * count, held * at_once)


def remaining(plan: Plan) -> Iterator[Remaining]:
    """What is saved, and what else is in memory at the peak."""
    unspent = (plan.region.budget or Work()) - plan.work
    on_host = {
        value: option.split.nested - 1
        for part, _ in with_children(plan)
        for option in part.options
        if isinstance(option, LoopOption) and not option.split.repeated
        for value in option.way.offload.values
    }
    for part, runs, count in _parts(plan, 1, 1):
        yield from _states(part, count)
        reasons = _Reasons(part, unspent / runs)
        # Of JAX's own residuals XLA stores only some, unless a loop has to stack them.
        saved = _saved(part) if part.fates is not None or part is not plan else {}
        found = [(array, _maker(v, part), reasons.saved(v)) for v, array in saved.items()]
        for _, own, value in part.estimate.alive if part is plan else ():
            if value is not None and value not in saved and own.operation is not PACK:
                found.append((value, own, reasons.alive(value)))
        for value, maker, reason in found:
            option = reasons.option_of(maker)
            if option is None or not option.children:  # Otherwise the body's own plan tells more.
                step = option.replaces if option else _origin(maker)
                yield Remaining(value, count - on_host.get(value, 0), step, reason)


def _states(plan: Plan, count: int) -> Iterator[Remaining]:
    for option in plan.options:
        if isinstance(option, LoopOption):
            copies, reason = count * option.split.states, "the steps after it run again from it"
            way = option.way
            state = (v for v in way.iteration.whole.state if v not in way.offload.values)
            yield from (Remaining(value, copies, option.replaces, reason) for value in state)


def _saved(plan: Plan) -> dict[Value, Value]:
    """Each saved value that is not in memory anyway, with the array that holds it."""
    fates = plan.fates or dict.fromkeys(plan.joint.residuals, Fate.SAVE)
    freed = {plan.joint.forward.inputs[index] for index in plan.region.stored_only_if_saved}
    return {
        value: unpacking(value).inputs[0] if fate is Fate.PACK else value
        for value, fate in fates.items()
        if fate in (Fate.SAVE, Fate.PACK) and (value.step is not None or value in freed)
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
