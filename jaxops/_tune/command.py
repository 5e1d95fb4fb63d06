"""Shares the cases out among processes, and saves each result as it arrives."""

import functools
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxops._dispatch import tuning
from jaxops._dispatch.devices import describe
from jaxops._tune import grid, winners
from jaxops._tune.measure import Result, measure

_MOST_PROCESSES = 16  # Each keeps about half a GiB of the GPU's memory.
_device_lock: Any = None


def tune(ops: Sequence[str], output: Path, seconds: float, interpret: bool) -> int:
    """Returns the exit status, which is 0 only if everything that was tried passed."""
    deadline = time.monotonic() + seconds
    # The processes share the GPU, so each must give back its memory after its turn.
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"
    device = describe(jax.devices()[0])
    if not device.is_gpu and not interpret:
        return _refuse(f"There is no GPU to tune: JAX's device is {device.kind}.")
    if not grid.kernel_backends(device, interpret):
        return _refuse(f"{device.kind} runs no Pallas kernel. Install jaxops[triton] to tune it.")
    try:
        earlier = _earlier_table(output, device.kind)
        _save(earlier, output)
    except (OSError, ValueError) as error:
        return _refuse(f"Will not write {output}; move it, or give another --output. {error}")

    cases, results = grid.cases(ops, grid.TINY if interpret else grid.FULL), []
    print(f"Tuning {len(cases)} cases on {device.kind}, with JAX {jax.__version__}", flush=True)
    status = 0
    try:
        for result in _measured(cases, interpret, deadline):
            results.append(result)
            _save(winners.table_of(results, earlier), output)
            print(f"{len(results)} of {len(cases)}: {result.case}", file=sys.stderr, flush=True)
    except multiprocessing.TimeoutError:
        print(f"Time ran out after {len(results)} of {len(cases)} cases; see --seconds.")
    except KeyboardInterrupt:
        print(f"Interrupted after {len(results)} of {len(cases)} cases.")
        status = 128 + signal.SIGINT
    print(winners.summary(results))
    print(f"To use these choices, set {tuning.VARIABLE}={output.resolve()}")
    return status or int(any(result.failures for result in results))


def _refuse(message: str) -> int:
    print(message, file=sys.stderr)
    return 1


def _earlier_table(output: Path, card: str) -> tuning.Table:
    """A run for some ops keeps what the file has for the others."""
    if not output.exists():
        return tuning.Table(card, jax.__version__)
    if (table := tuning.read(output)).card != card:
        raise ValueError(f"It is for {table.card}.")
    return table


def _save(table: tuning.Table, output: Path) -> None:
    """The file is replaced in one step, so that an interruption never leaves half of it."""
    partial = output.with_name(output.name + ".partial")
    partial.write_text(table.to_json(), "utf-8")
    partial.replace(output)


def _measured(cases: Sequence[grid.Case], interpret: bool, deadline: float) -> Iterator[Result]:
    # Tracing a kernel holds Python's lock, so threads would not compile in parallel.
    context = multiprocessing.get_context("spawn")
    processes = min(os.cpu_count() or 1, _MOST_PROCESSES, len(cases))
    with context.Pool(processes, _start_worker, [context.Lock()]) as pool:
        pending = pool.imap_unordered(functools.partial(_work, interpret), cases)
        for _ in cases:
            yield pending.next(max(deadline - time.monotonic(), 0))


def _start_worker(lock: Any) -> None:
    global _device_lock
    _device_lock = lock
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its workers.


def _work(interpret: bool, case: grid.Case) -> Result:
    result = measure(case, interpret, _device_lock)
    jax.clear_caches()
    return result
