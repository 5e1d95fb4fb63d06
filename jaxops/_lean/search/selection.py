"""Shares an allowance among the options, and weighs each against the graph without it."""

import collections
from collections.abc import Callable, Collection, Hashable, Sequence

from jaxops._lean.graph.graph import Step
from jaxops._lean.graph.work import Work, total
from jaxops._lean.plan import Option, Plan, Region

Selection = tuple[Option, ...]
Planner = Callable[[Selection], Plan]

_FREE = 1e-30  # This stands for a share of 0, so free options come first, by their gain.
_SLIGHT = 0.1  # This share of a gain is a mere refinement.


def selections(
    options: Sequence[Option], region: Region, trials: int, plan: Planner
) -> list[Selection]:
    """Those that deserve a search for repeats, which gets the rest of the allowance."""
    fullest = _best_within(options, region.allowance, region.plain)
    wanted = total(option.work for option in fullest).repeats
    shares = (0,) if trials < 4 else (0, 0.25, 0.5, 0.75)
    allowances = (wanted * share + region.offload for share in shares)
    smaller = (_best_within(options, allowance, region.plain) for allowance in allowances)
    found = dict.fromkeys([*smaller, fullest])
    return [*dict.fromkeys(_without_harm(taken, region, trials, plan) for taken in found)]


def _best_within(options: Sequence[Option], allowance: Work, plain: Work) -> Selection:
    """At most one for each step, taken in the order of their gain for their share of ``plain``.

    One pass pays for all of a program's loops with nothing to spare. So a refinement of one waits
    for a later round, lest it take the last FLOPs that another needs.
    """
    taken: dict[Collection[Step], Option] = {}

    def gain(option: Option) -> float:
        return option.gain - (taken[option.covers].gain if option.covers in taken else 0)

    def price(option: Option) -> Work:
        return option.work - (taken[option.covers].work if option.covers in taken else Work())

    def affordable(among: Sequence[Option]) -> list[Option]:
        return [each for each in among if gain(each) > 0 and price(each).is_within(allowance)]

    def is_refinement(option: Option, rivals: Sequence[Option]) -> bool:
        if option.covers in taken and gain(option) < _SLIGHT * max(map(gain, rivals)):
            return True
        cheaper = (r for r in rivals if r.covers == option.covers and r.work < option.work)
        return any(gain(rival) >= (1 - _SLIGHT) * gain(option) for rival in cheaper)

    while found := affordable(options):
        this_round = [option for option in found if not is_refinement(option, found)]
        # An exchange may hand back one part of the allowance, so none is ruled out for good.
        while left := affordable(this_round or found):
            best = max(left, key=lambda each: gain(each) / max(price(each).share_of(plain), _FREE))
            allowance -= price(best)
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
