"""``lean`` beside ``torch.compile`` with a memory budget, on a CPU: ``python -m benchmarks.peer``.

It needs PyTorch and a C++ compiler, and Linux, whose count of a process's memory it reads.
"""

import argparse
import ctypes
import functools
import gc
import importlib.metadata
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import peer_tables, tiled_torch
from benchmarks.speed.timing import Run, in_turns, keep_memory, return_memory
from benchmarks.steps import compiled_step, random_arguments, runs_of
from benchmarks.twins import LanguageTwin, ResNetTwin
from tests.support import large_arrays
from tests.support.models import convnets, transformers
from tests.support.models.style import Model, Style

_BUDGETS = 1, 0.5, 0.25, 0
_ALLOWANCES = {"0": 0, "0.1": 0.1, "1/3": 1 / 3}


class Pair(NamedTuple):
    """One loss in JAX, with an auxiliary result, and in PyTorch, with what it trains."""

    loss: Callable[..., Any]
    arguments: Any
    twin: Callable[[], Any]
    leaves: list[Any]


def _pair_of(model: Model, make_twin: Callable[..., Any]) -> Pair:
    style, key = Style(dtype=jnp.float32), jax.random.PRNGKey(0)
    batch = [
        jax.random.normal(key, like.shape)
        if like.dtype != jnp.int32
        else jax.random.randint(key, like.shape, 0, 1000)
        for like in model.batch()
    ]
    parameters, state = jax.jit(model.init, static_argnums=0)(style, key, *batch)
    twin = make_twin(parameters, *batch)
    arguments = parameters, state, key, *batch
    return Pair(model.loss(style), arguments, twin.loss, jax.tree.leaves(twin.parameters))


def transformer() -> Pair:
    model = transformers.gpt2(batch=4, length=512, depth=4, classes=8192, width=256)

    def make_twin(*arguments: Any) -> LanguageTwin:
        module: Any = model.module(Style())
        twin = LanguageTwin(module, model.inputs[0], "cpu")
        twin.adopt(*arguments)
        return twin

    return _pair_of(model, make_twin)


def resnet() -> Pair:
    stages = (64, 2, 1), (128, 2, 2), (256, 2, 2)
    return _pair_of(convnets.resnet50(batch=16, size=128, stages=stages), ResNetTwin)


def distillation() -> Pair:
    loss, types = large_arrays.distillation(4, jnp.float32)
    arguments = random_arguments(types)
    twin = tiled_torch.twin("distillation", arguments)
    assert twin is not None
    return Pair(functools.partial(loss, large_arrays.at_once), arguments, *twin)


PAIRS = {"Transformer": transformer, "ResNet": resnet, "Distillation": distillation}


def _runs(pair: Pair) -> dict[str, Run]:
    losses = {f"lean {n}": jaxops.lean(pair.loss, recompute=r) for n, r in _ALLOWANCES.items()}
    steps = {
        name: compiled_step(loss, pair.arguments, has_aux=True)
        for name, loss in {"stock": pair.loss, **losses}.items()
    }
    runs, _ = runs_of(steps, pair.arguments)
    for budget in _BUDGETS:
        runs[f"torch {budget}"] = tiled_torch.compiled_step(pair.twin, pair.leaves, budget)
    return runs


def _check_agreement(runs: dict[str, Run]) -> None:
    """The frameworks lay their weights out differently, so the gradients' norm stands for them."""

    def summary(run: Run) -> list[float]:
        value, gradients = run()
        norms = [np.linalg.norm(np.asarray(each)) for each in jax.tree.leaves(gradients)]
        return [float(value), float(np.linalg.norm(norms))]

    expected = summary(runs["stock"])
    for name, run in runs.items():
        np.testing.assert_allclose(summary(run), expected, rtol=2e-3, err_msg=name)


def _resident_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text("utf-8")
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])


def _measured_peak(run: Run) -> int:
    """How far the process's resident memory rises during a step, with the gradients."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5", "utf-8")  # This resets the high-water mark.
    before = _resident_bytes("VmRSS")
    run()
    return _resident_bytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*PAIRS], default=[*PAIRS])
    parser.add_argument("--seconds", type=float, default=60, help="of timing for each program")
    parser.add_argument("--write", action="store_true", help="update the table and the plot")
    options = parser.parse_args()
    # Memory is measured first, as what glibc keeps for the timings would hide the peaks.
    return_memory()
    runs: dict[str, dict[str, Run]] = {}
    results: peer_tables.Results = {}
    for name in options.only:
        print(f"Compiling {name}", file=sys.stderr)
        runs[name] = _runs(PAIRS[name]())
        _check_agreement(runs[name])
        results[name] = {
            label: {"peak": median(_measured_peak(run) for _ in range(3))}
            for label, run in runs[name].items()
        }
    keep_memory()
    for name, found in results.items():
        for label, seconds in in_turns(runs[name], options.seconds).items():
            found[label]["seconds"] = [round(each, 4) for each in seconds]
    versions = {name: importlib.metadata.version(name) for name in ("jax", "torch")}
    print(peer_tables.table(results))
    if options.write:
        peer_tables.JSON.write_text(json.dumps({"versions": versions} | results) + "\n", "utf-8")
        peer_tables.write()


if __name__ == "__main__":
    main()
