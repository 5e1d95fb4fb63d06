"""Timing contenders in turns, so that a busy machine slows them alike."""

import contextlib
import ctypes
import math
import random
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

Run = Callable[[], Any]  # returns once its work is done
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # These are malloc.h's.


def _set_allocator(options: Mapping[int, int]) -> None:
    with contextlib.suppress(OSError, AttributeError):
        for option, value in options.items():
            ctypes.CDLL("libc.so.6").mallopt(option, value)


def keep_memory() -> None:
    """Stop glibc from returning memory, as page faults would swamp the timings."""
    _set_allocator({_TRIM_THRESHOLD: -1, _MMAP_MAX: 0, _ARENA_MAX: 1})


def return_memory() -> None:
    """Have glibc return each array as it is freed, so that only what is in use is resident."""
    _set_allocator({_MMAP_THRESHOLD: 2**16, _ARENA_MAX: 1})


def seconds(run: Run, calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def _wait_for_quiet() -> None:
    """PyTorch's threads spin after their work, and would slow whoever is timed next."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(0.005)  # longer than a scheduler tick, or another thread's time may not show
        if time.process_time() - before < 0.001:
            return


def in_turns(runs: Mapping[str, Run], budget: float) -> dict[str, list[float]]:
    """Seconds per call in each of 3 to 15 rounds, which together take about ``budget``."""
    once = {name: seconds(run) for name, run in runs.items()}
    calls = {name: math.ceil(budget / 15 / len(runs) / time) for name, time in once.items()}
    rounds = round(budget / sum(calls[name] * once[name] for name in runs))
    samples: dict[str, list[float]] = {name: [] for name in runs}
    order = random.Random(0)  # so that no contender always follows the same other
    for _ in range(min(max(rounds, 3), 15)):
        for name in order.sample(list(runs), len(runs)):
            _wait_for_quiet()
            if once[name] < 0.05:  # takes over the caches
                runs[name]()
            samples[name].append(seconds(runs[name], calls[name]))
    return samples


def quartiles(numerators: list[float], denominators: list[float]) -> list[float]:
    """Of the ratios within each round."""
    return np.quantile(np.divide(numerators, denominators), [0.25, 0.5, 0.75]).tolist()
