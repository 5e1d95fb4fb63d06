"""Tries the most promising plans first, and keeps those that are worth their work."""

import functools
import math
from collections.abc import Iterator, Sequence

from jaxops._lean.graph.joint import Joint
from jaxops._lean.plan import Option, Plan, Region
from jaxops._lean.search import selection
from jaxops._lean.search.repeats import Boundaries
from jaxops._lean.search.variant import Variant

# The estimates of one search cover about this many steps in all, so a deep graph gets fewer.
_STEPS_TO_ESTIMATE = 100_000
_FEWEST_TRIALS, _MOST_TRIALS = 8, 32
_BISECTIONS, _BISECTIONS_TO_FIT = 3, 4
_EVEN_LEVELS = 8

_Ladder = tuple[Variant, Boundaries]  # Its plans repeat ever more costly steps.


def candidates(plain: Joint, options: Sequence[Option], region: Region) -> list[Plan]:
    """Plans within the budget. The first is JAX's own."""
    variant = functools.cache(lambda taken: Variant.of(plain, taken, region))
    trials = min(max(_STEPS_TO_ESTIMATE // plain.size, _FEWEST_TRIALS), _MOST_TRIALS)
    chosen = selection.selections(options, region, trials // 4, lambda taken: variant(taken).quick)
    plans: dict[Plan, None] = {}
    for plan in _proposals([*map(variant, chosen)], region):
        if not plan.changes_nothing:
            plans[plan] = None
        if len(plans) == trials:
            break
    return [Variant(plain, (), region).unscheduled, *plans]


def ranked(plans: Sequence[Plan]) -> list[Plan]:
    """From the least work. Among those that take none, JAX's residuals come first."""
    return sorted(plans, key=lambda p: (p.work.time, p.fates is not None, p.work.time and p.score))


def _proposals(variants: Sequence[Variant], region: Region) -> Iterator[Plan]:
    """The first variant has only the options that cost no work."""
    if region.policy is not None:
        yield from (variant.unscheduled for variant in variants)
        return
    yield from (variant.quick for variant in variants)
    yield variants[0].plan((), None)
    if region.budget is not None:
        ladders = [(variant, variant.repeats.narrow) for variant in variants]
        yield from map(_fullest, ladders)
        if region.memory is not None:
            yield from _just_enough(ladders, region.memory)
        best_first = sorted(variants, key=lambda variant: _score((variant, variant.repeats.narrow)))
        for variant in best_first:
            for boundaries in (*variant.repeats.coarse, ()):
                ladders.append((variant, boundaries))
                yield _fullest(ladders[-1])
            if region.memory is not None:
                yield from _just_enough(ladders, region.memory)
                if any(_fullest(ladder).ceiling <= region.memory for ladder in ladders):
                    return
            for ladder in sorted(ladders, key=_score)[:2]:
                yield from _with_less_work(ladder)
        ladders.sort(key=_score)
        # A body's parent may want to give it any part of the allowance.
        yield from _evenly(ladders[0]) if region.iterations else ()
        for ladder in ladders[1:3]:
            yield from _with_less_work(ladder)
    yield from (variant.unscheduled for variant in variants)


def _fullest(ladder: _Ladder) -> Plan:
    variant, boundaries = ladder
    return variant.plan(boundaries, variant.allowance)


def _score(ladder: _Ladder) -> float:
    return _fullest(ladder).score


def _with_less_work(ladder: _Ladder) -> Iterator[Plan]:
    """Bisects for the least work that does about as well as all, and tries the rungs above."""
    (variant, boundaries), best = ladder, _fullest(ladder)
    low, high = 0.0, min(variant.allowance, variant.repeats.rungs(boundaries)[-1])
    for _ in range(_BISECTIONS):
        yield (plan := variant.plan(boundaries, middle := (low + high) / 2))
        if best.score < plan.region.target.worth_more_work * plan.score:
            low = middle
        else:
            high, best = middle, min(best, plan, key=lambda plan: plan.score)
    rungs = variant.repeats.rungs(boundaries)
    yield from (variant.plan(boundaries, time) for time in rungs if low < time < variant.allowance)


def _just_enough(ladders: Sequence[_Ladder], memory: float) -> Iterator[Plan]:
    """Bisects for the least work that fits, on the two ladders that reach lowest."""
    least = math.inf
    for ladder in sorted(ladders, key=_score)[:2]:
        variant, boundaries = ladder
        if (fullest := _fullest(ladder)).ceiling > memory:
            continue
        least = min(least, fullest.work.time)
        low, high = 0.0, least - variant.time_of_options
        for _ in range(_BISECTIONS_TO_FIT if high > 0 else 0):
            yield (plan := variant.plan(boundaries, middle := (low + high) / 2))
            if plan.ceiling > memory:
                low = middle
            else:
                high, least = middle, min(least, plan.work.time)


def _evenly(ladder: _Ladder) -> Iterator[Plan]:
    variant, boundaries = ladder
    most = min(variant.allowance, variant.repeats.rungs(boundaries)[-1])
    for level in range(1, _EVEN_LEVELS):
        yield variant.plan(boundaries, most * level / _EVEN_LEVELS)


def frontier(plans: Sequence[Plan]) -> list[Plan]:
    """JAX's own plan, then each candidate that needs clearly less than the cheaper, or is safer."""
    found = [plain := plans[0]]
    target = plain.region.target
    for plan in plans[1:]:
        last = found[-1]
        is_sure = plan.score + target.small < target.surely_below * plain.score
        is_lower = plan.score < target.worth_more_work * last.score
        if is_sure and ((is_lower and plan.peak <= last.peak) or _is_safer(plan, found)):
            found.append(plan)
    return found


def _is_safer(plan: Plan, cheaper: Sequence[Plan]) -> bool:
    """Whether for a little more work it saves much less, in case that is what makes the peak."""
    target, last = plan.region.target, cheaper[-1]
    work = (plan.work - last.work).share_of(plan.region.plain)
    freed = last.saved_bytes - plan.saved_bytes
    price = target.saved_for_work * work
    if work <= 0 or freed <= price * last.peak:
        return False
    if plan.peak <= last.peak and last.saved_bytes > target.saved_near_peak * last.peak:
        return True
    # What is saved is known exactly, so freeing most of it cheaply settles a tie between estimates.
    is_tied = target.worth_more_work * plan.peak <= min(each.peak for each in cheaper)
    return is_tied and freed > max(plan.saved_bytes, price * last.saved_bytes)
