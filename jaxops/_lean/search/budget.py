"""Finds the least work with which a step fits in some memory.

Allowances grow until a plan fits. A bisection then takes back what was not needed.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jaxops._lean.plan import PASSES_IN_A_STEP, Plan, Request

_ONE_PASS = 1 / PASSES_IN_A_STEP
_MORE_PASSES = (2, 4)  # These shares serve only long loops, for which each pass takes another root.
_FINER_TILES = (2, 4, 8)
_WORTH_FINER_TILES = 0.1  # A tile must be this share of the peak.
_CLOSE_ENOUGH = 0.93  # A plan that uses this share of the memory leaves little work to take back.
_RESOLUTION = 0.05  # Two allowances that differ by this share count as one.
_LEAST_STEP = 0.25  # Each round narrows the range of allowances by at least this share.
# The bisection plans about this many steps in all, so a deep graph gets fewer rounds.
_STEPS_TO_PLAN, _MOST_ROUNDS = 8_000, 5


class Allowance(NamedTuple):
    """What one search may spend.

    Attributes:
        repeats: the share of the step's work that may be spent again.
        waiting: the share of the step's time for which it may wait for the host.
        host: the bytes that it may pin.
        finer: how many times smaller a tile may be than is efficient.
    """

    repeats: float = 0
    waiting: float = 0
    host: float = 0
    finer: int = 1


Planner = Callable[[Allowance, float | None], Plan]  # It also takes a peak that is low enough.


def within_memory(request: Request, planner: Planner) -> Plan:
    """If nothing fits, this is the plan that comes nearest."""
    assert request.memory is not None
    if (free := planner(Allowance(), None)).ceiling <= request.memory:
        return free
    search = _Search(request, planner, free)
    for allowance in search.growing():
        if search.fits(search.plan(allowance)):
            return search.with_less_work(allowance)
    return search.lowest


def best_of(plans: Iterable[Plan], memory: float) -> Plan | None:
    """The fastest that fits, if any does."""
    fitting = (plan for plan in plans if plan.ceiling <= memory)
    return min(fitting, key=lambda plan: (plan.work.time, plan.work.host, plan.peak), default=None)


class _Search:
    """``free`` is the plan with no extra work, which does not fit."""

    def __init__(self, request: Request, planner: Planner, free: Plan) -> None:
        assert request.memory is not None
        self._memory, self._host, self._planner = request.memory, request.offload, planner
        self._cap = math.inf if request.recompute is None else request.recompute
        # A smaller gain over it may be no more than the estimate's error.
        self._goal = min(self._memory, free.region.target.surely_below * free.ceiling)
        self._plans = {Allowance(): free}

    def plan(self, allowance: Allowance) -> Plan:
        if allowance not in self._plans:
            self._plans[allowance] = self._planner(allowance, self._goal)
        return self._plans[allowance]

    def fits(self, plan: Plan) -> bool:
        return plan.ceiling <= self._goal

    @property
    def lowest(self) -> Plan:
        return self._plans[self._lowest_allowance()]

    def _lowest_allowance(self) -> Allowance:
        """A later one counts only if it is clearly lower or safer, or if it alone may fit."""
        best, *others = self._plans
        for allowance in others:
            plan, last = self._plans[allowance], self._plans[best]
            is_lower = plan.expected < plan.region.target.worth_more_work * last.expected
            # XLA may not reuse a tile's memory as the estimate expects, so a smaller one is safer.
            is_safer = plan.tile_bytes < last.tile_bytes and allowance.finer > best.finer
            if is_lower or (is_safer and plan.expected <= last.expected):
                best = allowance
            if plan.expected <= self._memory < last.expected:
                best = allowance
        return best

    def _at(self, share: float, like: Allowance) -> Allowance:
        """To wait for a copy takes longer than to make most values again, so repeats come first."""
        waiting = max(share - min(self._cap, _ONE_PASS), 0) if like.host else 0
        return like._replace(repeats=min(share, self._cap), waiting=waiting)

    def growing(self) -> Iterator[Allowance]:
        """From the fastest. Each depends on what those before it have reached."""
        start = Allowance(host=self._host if self.lowest.region.target.link else 0)
        yield from (last := self._at(share, start) for share in (0, _ONE_PASS, 1))
        for share in _MORE_PASSES:
            if self._lowest_allowance() == last:
                yield (last := self._at(share, start))
        last = self._lowest_allowance()._replace(host=start.host)
        if last.host:
            yield (last := last._replace(waiting=math.inf))
        for finer in _FINER_TILES:
            if self.lowest.tile_bytes < _WORTH_FINER_TILES * self.lowest.peak:
                return
            yield (last := last._replace(finer=finer))
            if self._lowest_allowance() != last:
                return

    def with_less_work(self, enough: Allowance) -> Plan:
        best, low, too_little = self.plan(enough), 0.0, self.plan(Allowance())
        for each, plan in self._plans.items():
            if each.finer == enough.finer and not self.fits(plan) and each.repeats < enough.repeats:
                low, too_little = each.repeats, plan
        for _ in range(min(_STEPS_TO_PLAN // best.joint.size, _MOST_ROUNDS)):
            high = self._share_for(best)
            if low >= (1 - _RESOLUTION) * high or self._is_settled(best):
                break
            # The peak falls ever more slowly, so a straight line gives an allowance that fits.
            excess = too_little.ceiling - (1 + _CLOSE_ENOUGH) / 2 * self._goal
            part = excess / (too_little.ceiling - best.ceiling)
            middle = low + min(max(part, _LEAST_STEP), 1 - _LEAST_STEP) * (high - low)
            plan = self.plan(allowance := self._at(middle, enough))
            if not self.fits(plan):
                low, too_little = middle, plan
            elif plan.work.time < best.work.time:
                best, enough = plan, allowance
            else:
                low = middle
        return self._with_less_on_the_host(best, enough)

    def _is_settled(self, plan: Plan) -> bool:
        return plan.ceiling > _CLOSE_ENOUGH * self._goal and not plan.work.waiting

    def _share_for(self, plan: Plan) -> float:
        """The least at which ``_at`` allows its work."""
        work, whole = plan.work, plan.region.plain
        waiting = work.waiting and min(self._cap, _ONE_PASS) + work.waiting / whole.time
        return max(work.repeats.share_of(whole), waiting)

    def _with_less_on_the_host(self, plan: Plan, allowance: Allowance) -> Plan:
        """Copies overlap work if the device has room for that, and what else fits stays there."""
        hidden = allowance._replace(waiting=0)
        if plan.work.waiting and best_of([plan, self.plan(hidden)], self._goal) is not plan:
            plan, allowance = self.plan(hidden), hidden
        room = _CLOSE_ENOUGH * self._goal - plan.ceiling
        if not plan.work.host or room <= 0:
            return plan
        lighter = self.plan(allowance._replace(host=max(plan.work.host - room, 0)))
        return best_of([plan, lighter], self._goal) or plan
