"""Long loops beside stock JAX, nesting by hand and Equinox: ``python -m benchmarks.loops``.

Each program is compiled at full size for an H100, and timed at a smaller size on the CPU.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import equinox.internal
import jax
from jax import lax

import jaxops
from benchmarks.speed.timing import keep_memory
from benchmarks.steps import compiled_step, random_arguments, runs_of, table_of, timed_row
from benchmarks.tables import PLANNER, publish
from jaxops._report.compiler import peak_bytes
from tests.support.long_loops import PROGRAMS, nested_by_hand

Loss = Callable[..., Any]

_STEPS = {"recurrent": 8191, "wave": 5000, "ode": 2000}
_SHRINK, _FEWER_STEPS = 2, 4
_LEAN = "`lean`, `recompute=1/3`"


def _contenders(loss: Loss) -> dict[str, Loss]:
    plain = functools.partial(loss, lax.scan)
    return {
        "Stock": plain,
        "Nested by hand": functools.partial(loss, nested_by_hand),
        _LEAN: jaxops.lean(plain, recompute=1 / 3),
        "`lean`, 2/3": jaxops.lean(plain, recompute=2 / 3),
    }


def _memory_row(name: str, steps: int) -> dict[str, str]:
    loss, types = PROGRAMS[name](steps)
    row = {"Program": name, "Steps": f"{steps:,}"}
    for label, each in _contenders(loss).items():
        row[label] = f"{jaxops.report(each, *types, target='h100').temp_bytes / 2**20:,.0f}"
    return row


def _compile_ratio(name: str) -> float:
    """The time to trace and compile ten times the steps, as a ratio. Each is the best of three."""
    seconds: dict[int, list[float]] = {1: [], 10: []}
    for factor in [*seconds] * 3:
        loss, types = PROGRAMS[name](factor * _STEPS[name])
        jax.clear_caches()
        start = time.perf_counter()
        compiled_step(_contenders(loss)[_LEAN], types)
        seconds[factor].append(time.perf_counter() - start)
    return min(seconds[10]) / min(seconds[1])


def _equinox_within(limit: int, loss: Loss, arguments: Any) -> Any:
    """Its step with the fewest checkpoints that take ``limit`` bytes or more."""

    def step(count: int) -> Any:
        scan = functools.partial(equinox.internal.scan, kind="checkpointed", checkpoints=count)
        return compiled_step(functools.partial(loss, scan), arguments)

    few, more = (peak_bytes(step(count)) for count in (16, 32))
    return step(16 + -(-16 * (limit - few) // (more - few)))


def _time_row(name: str, seconds: float) -> dict[str, str]:
    loss, types = PROGRAMS[name](_STEPS[name] // _FEWER_STEPS, _SHRINK)
    arguments = random_arguments(types)
    steps = {label: compiled_step(each, arguments) for label, each in _contenders(loss).items()}
    steps["Equinox"] = _equinox_within(peak_bytes(steps[_LEAN]), loss, arguments)
    row = timed_row(name, *runs_of(steps, arguments), seconds)
    return row | {"Compile time, 10× steps": f"{_compile_ratio(name):.2f}×"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*PROGRAMS], default=[*PROGRAMS])
    parser.add_argument("--seconds", type=float, default=40, help="of timing for each program")
    parser.add_argument("--write", action="store_true", help="update results/planner.md")
    options, page = parser.parse_args(), PLANNER
    keep_memory()
    rows = [_time_row(name, options.seconds) for name in options.only]
    publish(page, "loops cpu", table_of(rows), options.write)
    rows = [_memory_row(name, n * _STEPS[name]) for name in options.only for n in (1, 10)]
    publish(page, "loops h100", table_of(rows), options.write)


if __name__ == "__main__":
    main()
