"""Times the gradient steps of one program's contenders, once they agree."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.speed.timing import Run, in_turns, quartiles
from benchmarks.tables import markdown
from jaxops._report.compiler import peak_bytes


def random_arguments(types: Any) -> Any:
    random = np.random.default_rng(0)

    def filled(like: Any) -> jax.Array:
        if like.dtype == np.int32:
            return jnp.asarray(random.integers(4096, size=like.shape), like.dtype)
        return jnp.asarray(random.normal(size=like.shape) / 8, like.dtype)

    return jax.tree.map(filled, types)


def compiled_step(loss: Callable[..., Any], arguments: Any, has_aux: bool = False) -> Any:
    return jax.jit(jax.value_and_grad(loss, has_aux=has_aux)).lower(*arguments).compile()


def runs_of(steps: Mapping[str, Any], arguments: Any) -> tuple[dict[str, Run], dict[str, int]]:
    """For each compiled step, a call that gives the loss and the gradients, and its peak."""

    def run(step: Any) -> Any:
        value, gradients = jax.block_until_ready(step(*arguments))
        return jax.tree.leaves(value)[0], gradients

    runs: dict[str, Run] = {label: functools.partial(run, step) for label, step in steps.items()}
    return runs, {label: peak_bytes(step) for label, step in steps.items()}


def timed_row(
    name: str, runs: Mapping[str, Run], peaks: Mapping[str, int], seconds: float
) -> dict[str, str]:
    """Each contender's peak in MiB, and its speed beside the one named "Stock"."""
    _check_agreement(runs)
    times, row = in_turns(runs, seconds), {"Program": name}
    for label, peak in peaks.items():
        speed = f" ({quartiles(times['Stock'], times[label])[1]:.2f}×)" * (label != "Stock")
        row[label] = f"{peak / 2**20:,.0f}{speed}"
    return row


def _check_agreement(runs: Mapping[str, Any]) -> None:
    expected = jax.tree.leaves(runs["Stock"]())
    for label, run in runs.items():
        for got, wanted in zip(map(np.asarray, jax.tree.leaves(run())), expected, strict=True):
            if not np.linalg.norm(got - wanted) <= 2e-3 * np.linalg.norm(wanted):
                raise AssertionError(f"{label} differs from stock")


def table_of(rows: list[dict[str, str]]) -> str:
    return markdown([*rows[0]], ([row.get(label, "") for label in rows[0]] for row in rows))
