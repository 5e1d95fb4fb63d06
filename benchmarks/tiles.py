"""Tiles beside stock JAX, chunks by hand and ``torch.compile``: ``python -m benchmarks.tiles``.

Each program is compiled at full size for an H100, and timed at a smaller size on the CPU. PyTorch
is timed if it is installed.
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import tiled_torch
from benchmarks.speed import pytorch
from benchmarks.speed.timing import Run, in_turns, keep_memory, quartiles
from benchmarks.tables import markdown, publish
from jaxops._report.compiler import peak_bytes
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


def _arguments(types: Any) -> Any:
    random = np.random.default_rng(0)

    def filled(like: Any) -> jax.Array:
        if like.dtype == np.int32:
            return jnp.asarray(random.integers(4096, size=like.shape), like.dtype)
        return jnp.asarray(random.normal(size=like.shape) / 8, like.dtype)

    return jax.tree.map(filled, types)


def _runs(name: str) -> tuple[dict[str, Run], dict[str, int]]:
    """Each contender's step, and its peak."""
    loss, types = PROGRAMS[name](_SHRINK, jnp.float32)
    arguments, peaks = _arguments(types), {}
    runs: dict[str, Run] = {}
    for label, each in _contenders(loss).items():
        if label != "`lean`":
            step = jax.jit(jax.value_and_grad(each, has_aux=True)).lower(*arguments).compile()
            runs[label], peaks[label] = functools.partial(_run, step, arguments), peak_bytes(step)
    for label, budget in _BUDGETS.items() if pytorch.installed() else ():
        if run := tiled_torch.step(name, arguments, budget):
            runs[label], peaks[label] = run, tiled_torch.peak_bytes(run)
    _check_agreement(runs)
    return runs, peaks


def _time_row(name: str, seconds: float) -> dict[str, str]:
    runs, peaks = _runs(name)
    times, row = in_turns(runs, seconds), {"Program": name}
    for label, peak in peaks.items():
        speed = f" ({quartiles(times['Stock'], times[label])[1]:.2f}×)" * (label != "Stock")
        row[label] = f"{peak / 2**20:,.0f}{speed}"
    return row


def _run(step: Any, arguments: Any) -> Any:
    (value, _), gradients = jax.block_until_ready(step(*arguments))
    return value, gradients


def _check_agreement(runs: dict[str, Any]) -> None:
    expected = jax.tree.leaves(runs["Stock"]())
    for label, run in runs.items():
        for got, wanted in zip(map(np.asarray, jax.tree.leaves(run())), expected, strict=True):
            if not np.linalg.norm(got - wanted) <= 2e-3 * np.linalg.norm(wanted):
                raise AssertionError(f"{label} differs from stock")


def _table(rows: list[dict[str, str]]) -> str:
    return markdown([*rows[0]], ([row.get(label, "") for label in rows[0]] for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*PROGRAMS], default=[*PROGRAMS])
    parser.add_argument("--seconds", type=float, default=4, help="of timing for each program")
    parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md")
    parser.add_argument("--keep-memory", action="store_true", help="time with no page faults")
    options = parser.parse_args()
    if options.keep_memory:
        keep_memory()
    page = "docs/benchmarks.md"
    publish(page, "tiles h100", _table([*map(_memory_row, options.only)]), options.write)
    rows = [_time_row(name, options.seconds) for name in options.only]
    publish(page, "tiles cpu", _table(rows), options.write)


if __name__ == "__main__":
    main()
