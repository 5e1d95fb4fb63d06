"""Shares an allowance among the options, and weighs each against the graph without it."""

import collections
from collections.abc import Callable, Collection, Hashable, Sequence

from jaxops._lean.graph.graph import Step
from jaxops._lean.plan import Option, Plan, Region

Selection = tuple[Option, ...]
Planner = Callable[[Selection], Plan]


def selections(
    options: Sequence[Option], region: Region, trials: int, plan: Planner
) -> list[Selection]:
    """Those that deserve a search for repeats, which gets the rest of the allowance."""
    wanted = sum(option.flops for option in _best_within(options, region.budget or 0))
    shares = (0, 1) if trials < 4 else (0, 0.25, 0.5, 0.75, 1)
    found = dict.fromkeys(_best_within(options, share * wanted) for share in shares)
    return [*dict.fromkeys(_without_harm(taken, region, trials, plan) for taken in found)]


def _best_within(options: Sequence[Option], allowance: float) -> Selection:
    """At most one for each step, taken in the order of their gain for each FLOP."""
    taken: dict[Collection[Step], Option] = {}

    def change(option: Option) -> tuple[float, int]:
        before = taken.get(option.covers)
        gain, flops = (before.gain, before.flops) if before else (0, 0)
        return option.gain - gain, option.flops - flops

    def rate(option: Option) -> float:
        gain, flops = change(option)
        return gain / max(flops, 1)

    remaining = [*options]
    while remaining := [o for o in remaining if change(o)[0] > 0 and change(o)[1] <= allowance]:
        best = max(remaining, key=rate)
        allowance -= change(best)[1]
        taken[best.covers] = best
    return tuple(option for option in options if taken.get(option.covers) is option)


def _without_harm(taken: Selection, region: Region, trials: int, plan: Planner) -> Selection:
    """Drops the options that raise the peak, and those that take time and do not lower it.

    Starting from all of them finds two that lower the peak only together.
    """
    for group in _groups(taken, trials):
        others = tuple(option for option in taken if option not in group)
        if any(option.must_gain for option in group):
            limit = plan(taken).score / region.target.worth_keeping
        else:
            limit = region.target.worth_dropping * plan(taken).score
            if plan(taken).score - _bytes_at_peak(group, plan(taken)) > limit:
                continue
        if plan(others).score <= limit:
            taken = others
    return taken


def _bytes_at_peak(options: Sequence[Option], plan: Plan) -> int:
    """What the options' own steps hold then. Dropping them could free no more than about that."""
    own = {option.step for option in options}
    return sum(each.bytes for each in plan.estimate.alive if each.step.origin in own)


def _groups(options: Selection, trials: int) -> list[list[Option]]:
    """A model's layers are weighed together. With too many kinds, so are all those of one op."""
    groups: dict[Hashable, list[Option]] = collections.defaultdict(list)
    has_few_kinds = len({option.alike for option in options}) <= trials
    for option in options:
        groups[option.alike if has_few_kinds else option.name].append(option)
    return [*groups.values()]
