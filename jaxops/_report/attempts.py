"""The few compiles that one call of ``fit`` may make."""

from typing import NamedTuple

from jaxops._report import compiler
from jaxops._report.traced import TracedStep, announcing

_MOST_COMPILES = 3


class Attempt(NamedTuple):
    """A compiled step's bytes. ``excess`` is by how many its ``total`` is above the limit."""

    traced: TracedStep
    peak: int
    total: int
    host: int
    excess: float

    @property
    def fits(self) -> bool:
        return self.excess <= 0

    @property
    def ceiling(self) -> float:
        """The least budget for which the planner gives this plan."""
        return self.traced.plan.ceiling if self.traced.plan else 0


class Attempts:
    """``limit`` is on the total bytes, and ``host`` on those that are offloaded."""

    def __init__(self, limit: float, host: float) -> None:
        self.limit, self.host = limit, host
        self.made: list[Attempt] = []

    @property
    def left(self) -> int:
        return _MOST_COMPILES - len(self.made)

    def like(self, traced: TracedStep) -> Attempt | None:
        """An earlier one with the same plan."""
        return next((each for each in self.made if each.traced.plan_key == traced.plan_key), None)

    def compile(self, traced: TracedStep) -> Attempt:
        progress = f"{len(self.made) + 1} of at most {_MOST_COMPILES}"
        with announcing(f"Compiling {traced.step.name} under jaxops.lean, {progress}"):
            compiled = traced.compile()
        peak, total = compiler.peak_bytes(compiled), compiler.total_bytes(compiled)
        self.made.append(
            Attempt(traced, peak, total, compiler.host_bytes(compiled), total - self.limit)
        )
        return self.made[-1]
