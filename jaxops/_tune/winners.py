"""Turns the times into a table for dispatch, and into one to read."""

from collections.abc import Iterable, Iterator, Sequence

import jax
from tabulate import tabulate

from jaxops._dispatch.backends import BACKENDS, XLA, Choice
from jaxops._dispatch.tuning import Table
from jaxops._tune.measure import Result, Timing

# In a model XLA also fuses with its neighbours, which a time of the op alone does not show.
_MARGIN = 1.05


def _failed(results: Iterable[Result]) -> dict[str, set[str]]:
    failed: dict[str, set[str]] = {}
    for result in results:
        for choice in result.failures:
            failed.setdefault(result.case.op, set()).add(choice.backend)
    return failed


def _winner(timing: Timing, failed: dict[str, set[str]]) -> Choice | None:
    passed = [c for c in timing.seconds if c.backend not in failed.get(timing.point.op, ())]
    return min(passed, key=lambda c: timing.seconds[c] * (1 if c == XLA else _MARGIN), default=None)


def table_of(results: Sequence[Result], earlier: Table) -> Table:
    """``earlier``, with all that it says of these results' ops replaced."""
    ops, failed = {result.case.op for result in results}, _failed(results)
    winners = {point: choice for point, choice in earlier.winners.items() if point.op not in ops}
    for timing in (timing for result in results for timing in result.timings):
        if winner := _winner(timing, failed):
            winners[timing.point] = winner._replace(interpret=False)
    kept = {op: backends for op, backends in earlier.failed.items() if op not in ops}
    return Table(earlier.card, jax.__version__, winners, {**kept, **failed})


def summary(results: Sequence[Result]) -> str:
    failed = _failed(results)
    tried = {c.backend for r in results for t in r.timings for c in (*t.seconds, *r.failures)}
    backends = [backend for backend in BACKENDS if backend in tried]

    def cell(timing: Timing, seconds: float | None) -> str:
        return f"{seconds * 1e6:.0f} ({timing.copy_seconds / seconds:.0%})" if seconds else "-"

    def of_backend(result: Result, timing: Timing, backend: str) -> str:
        if any(choice.backend == backend for choice in result.failures):
            return "FAILED"
        times = (seconds for c, seconds in timing.seconds.items() if c.backend == backend)
        return cell(timing, min(times, default=None))

    def rows() -> Iterator[list[str]]:
        for result in sorted(results, key=lambda result: result.case):
            for timing in result.timings:
                winner = _winner(timing, failed)
                times = (of_backend(result, timing, backend) for backend in backends)
                stage = [str(result.case), timing.point.stage, cell(timing, timing.stock_seconds)]
                yield [*stage, *times, winner.backend if winner else "none"]

    failures = [
        f"{result.case}, {choice.backend} failed: {reason}"
        for result in results
        for choice, reason in result.failures.items()
    ]
    caption = "Microseconds at each backend's best settings, and the share of a copy's bandwidth"
    table = tabulate(rows(), ["case", "pass", "stock", *backends, "chosen"], disable_numparse=True)
    return "\n".join([caption, table, *failures])
