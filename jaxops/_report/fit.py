"""Asks the planner for a step that fits, and compiles it to be sure."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from jaxops._base.checks import reject
from jaxops._base.public import public
from jaxops._base.sizes import as_bytes, size_text
from jaxops._lean.api import lean
from jaxops._lean.guards import warn_of_the_cap
from jaxops._report import compiler
from jaxops._report.attempts import Attempt, Attempts
from jaxops._report.shortfall import shortfall
from jaxops._report.step import GradientStep, gradient_step
from jaxops._report.traced import TracedStep

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_WORTH_A_TRY = 1.3  # A plan with no extra work may fit, though its estimate is so much too high.
_MARGIN = 0.95  # After a miss it aims this far below the limit.
_SPARE = 0.15  # With this share of the peak to spare, it looks for a plan with less work.
_SPENT = 0.8  # That plan may use this share of what was spare.
_MORE_THAN_SPENT = (1, 1.25, 2, 4, 8)


@public
def fit(
    fn: Callable[Arguments, Result],
    *args: Any,
    memory: float | str | None = None,
    offload: float | str = 0,
    optimizer: Any = None,
    argnums: Any = 0,
    has_aux: bool = False,
    target: str | None = None,
) -> Callable[Arguments, Result]:
    """``lean(fn)`` with the least extra work at which its step compiles to within ``memory``.

    It compiles at most three times, and runs nothing. The result has ``total_bytes`` and
    ``host_bytes``, as compiled, and ``recompute``. That is an allowance with which ``lean`` is
    estimated to fit too, or, if only this plan does, the share of the work that it spends again.
    The other arguments are those of ``report``.

    Args:
        memory: the limit on a report's ``total_bytes``, in bytes or as text such as ``"40GiB"`` or
            ``"80 GB"``. By default it is what JAX may allocate on the device.
        offload: as for ``lean``.

    Raises:
        ValueError: if ``memory`` is more than the GPU has, or if nothing fits. Then it gives the
            least that was reached, the largest arrays, and the batch or the devices that would do.

    >>> x = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    >>> jaxops.fit(lambda w, x: jnp.tanh(x @ w).sum(), x, x, memory="10 MB").recompute
    0
    """
    host = as_bytes("fit", "offload", offload, may_be_zero=True)
    step = gradient_step("fit", fn, args, argnums, has_aux, target, optimizer)
    attempts = Attempts(_limit(memory, step.target), host)
    if (best := _search(step, attempts)) is None:
        raise ValueError(shortfall(step, attempts))
    fitted: Any = best.traced.step.fn
    fitted.recompute = _allowance(step, best)
    fitted.total_bytes, fitted.host_bytes = best.total, best.host
    warn_of_the_cap(best.host)
    return fitted


def _search(step: GradientStep, attempts: Attempts) -> Attempt | None:
    """Each compile corrects the planner's estimate. The last is kept for its lowest plan."""
    free = TracedStep(step.within(None))
    room = attempts.limit - _besides_the_peak(free)
    hope = _WORTH_A_TRY * (room + compiler.bytes_per_device(free.trained) * bool(step.optimizer))
    if free.plan is None or free.plan.peak <= hope:
        if (first := attempts.compile(free)).fits or free.plan is None:
            return first if first.fits else None
        room = _corrected(first)
    while True:
        budget = max(room, 0) if attempts.left > 1 else 0
        traced = TracedStep(step.within(budget, attempts.host))
        earlier = attempts.like(traced)
        if (attempt := earlier or attempts.compile(traced)).fits:
            return _with_less_work(step, attempts, attempt)
        if budget == 0 or not attempts.left or attempt.ceiling > budget:
            return None
        room = 0 if earlier else _corrected(attempt)


def _with_less_work(step: GradientStep, attempts: Attempts, best: Attempt) -> Attempt:
    spare = attempts.limit - best.total
    if not attempts.left or spare < _SPARE * best.peak or not any(_cost(best.traced)):
        return best
    missed = (_MARGIN * each.ceiling for each in attempts.made if each.ceiling > best.ceiling)
    traced = TracedStep(step.within(min([best.ceiling + _SPENT * spare, *missed]), attempts.host))
    if _cost(traced) >= _cost(best.traced) or attempts.like(traced):
        return best
    return faster if (faster := attempts.compile(traced)).fits else best


def _allowance(step: GradientStep, best: Attempt) -> float:
    """With a ``recompute`` alone the planner has fewer plans, and may need more than was spent."""
    plan = best.traced.plan
    if plan is None or not plan.work.repeats:
        return 0
    spent = plan.work.repeats.share_of(plan.region.plain)
    shares = [math.ceil(1000 * spent * factor) / 1000 for factor in _MORE_THAN_SPENT]
    for share in () if plan.work.host else shares:
        other = TracedStep(dataclasses.replace(step, fn=lean(step.fn, recompute=share))).plan
        if other is not None and other.expected <= plan.expected - _SPENT * best.excess:
            return share
    return shares[0]


def _cost(traced: TracedStep) -> tuple[float, int]:
    """The time of its extra work, and then by how much its tiles are too small."""
    plan = traced.plan
    return (plan.work.time, plan.region.target.finer_tiles - 1) if plan else (0, 0)


def _corrected(miss: Attempt) -> float:
    """The budget that should fit, whether the estimate's error is fixed or grows with the peak."""
    in_proportion = miss.ceiling * miss.excess / max(miss.peak, 1)
    return _MARGIN * (miss.ceiling - max(miss.excess, in_proportion))


def _besides_the_peak(traced: TracedStep) -> int:
    """The arguments, the gradients and the other results."""
    results = traced.program.out_info[-1 if traced.step.optimizer else 0]
    arrays = traced.trained, traced.state, traced.others, traced.trained, results
    return compiler.bytes_per_device(arrays)


def _limit(memory: Any, target: str | None) -> float:
    if memory is None:
        if (allowed := compiler.allocatable_bytes(target)) is None:
            reject("fit", "memory", "given, as this device does not tell how much it has", None)
        return allowed
    limit, available = as_bytes("fit", "memory", memory), compiler.memory_bytes(target)
    if available is None or limit <= available:
        return limit
    if target is None:
        source = "JAX may allocate on this device (see XLA_PYTHON_CLIENT_MEM_FRACTION)"
    else:
        source = f"target {target!r} has"
    accepted = f"at most the {available:,} bytes ({size_text(available)}) that {source}"
    reject("fit", "memory", accepted, repr(memory))
