"""Tiles beside stock JAX, chunks by hand and ``torch.compile``: ``python -m benchmarks.tiles``.

Each program is compiled at full size for an H100, and timed at a smaller size on the CPU. PyTorch
is timed if it is installed.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

import jaxops
from benchmarks import tiled_torch
from benchmarks.speed import pytorch
from benchmarks.speed.timing import keep_memory
from benchmarks.steps import compiled_step, random_arguments, runs_of, table_of, timed_row
from benchmarks.tables import PLANNER, publish
from tests.support.large_arrays import PROGRAMS, at_once, in_chunks

_SHRINK, _RECOMPUTE = 8, 2 / 3
_BUDGETS = {"torch.compile": 1.0, "The same, budget 0": 0.0}


def _contenders(loss: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    plain = functools.partial(loss, at_once)
    return {
        "Stock": plain,
        "`lean`": jaxops.lean(plain),
        "`lean`, `recompute=2/3`": jaxops.lean(plain, recompute=_RECOMPUTE),
        "16 chunks by hand": functools.partial(loss, in_chunks),
    }


def _memory_row(name: str) -> dict[str, str]:
    loss, types = PROGRAMS[name](1, jnp.bfloat16)
    reports = {
        label: jaxops.report(each, *types, has_aux=True, target="h100")
        for label, each in _contenders(loss).items()
    }
    row = {"Program": name}
    for label, report in reports.items():
        extra = report.product_flops / reports["Stock"].product_flops - 1
        row[label] = f"{report.temp_bytes / 2**20:,.0f}" + f" ({extra:+.0%})" * (extra > 0.005)
    return row


def _time_row(name: str, seconds: float) -> dict[str, str]:
    loss, types = PROGRAMS[name](_SHRINK, jnp.float32)
    arguments, contenders = random_arguments(types), _contenders(loss)
    del contenders["`lean`"]
    steps = {n: compiled_step(each, arguments, has_aux=True) for n, each in contenders.items()}
    runs, peaks = runs_of(steps, arguments)
    if pytorch.installed() and (twin := tiled_torch.twin(name, arguments)):
        for label, budget in _BUDGETS.items():
            run = tiled_torch.compiled_step(*twin, budget)
            runs[label], peaks[label] = run, tiled_torch.peak_bytes(run)
    return timed_row(name, runs, peaks, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*PROGRAMS], default=[*PROGRAMS])
    parser.add_argument("--seconds", type=float, default=4, help="of timing for each program")
    parser.add_argument("--write", action="store_true", help="update results/planner.md")
    parser.add_argument("--keep-memory", action="store_true", help="time with no page faults")
    options = parser.parse_args()
    if options.keep_memory:
        keep_memory()
    page = PLANNER
    publish(page, "tiles h100", table_of([*map(_memory_row, options.only)]), options.write)
    rows = [_time_row(name, options.seconds) for name in options.only]
    publish(page, "tiles cpu", table_of(rows), options.write)


if __name__ == "__main__":
    main()
