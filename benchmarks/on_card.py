"""Times tiles and offload on the present GPU: ``python -m benchmarks.on_card``.

The gradients must first agree with stock's. The plan's estimate of the wait for copies stands
beside the speed, so that the rates in ``cost/link.py`` can be corrected.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxops
from benchmarks.steps import compiled_step, random_arguments, runs_of, table_of, timed_row
from jaxops._lean.plans import listening
from jaxops._report.plan import summarise
from tests.support.large_arrays import PROGRAMS, at_once

_TILED = "smoothed", "contrastive", "alibi"


def _layer(x: Array, kernel: Array) -> Array:
    mixed = jnp.tanh(x @ kernel * 8 / len(kernel) ** 0.5)
    return x + mixed - mixed.mean(0)


def _unrolled(kernels: Array, x: Array) -> tuple[Array, tuple[()]]:
    return jnp.mean(functools.reduce(_layer, kernels, x) ** 2), ()


def _scanned(kernels: Array, x: Array) -> tuple[Array, tuple[()]]:
    return jnp.mean(lax.scan(lambda x, kernel: (_layer(x, kernel), None), x, kernels)[0] ** 2), ()


def _row(name: str, loss: Callable[..., Any], types: Any, seconds: float, **options: Any) -> Any:
    arguments = random_arguments(types)
    with listening() as plans:
        ours = compiled_step(jaxops.lean(loss, **options), arguments, has_aux=True)
    steps = {"Stock": compiled_step(loss, arguments, has_aux=True), "`lean`": ours}
    plan = summarise(plans.values())
    assert plan is not None
    row = timed_row(name, *runs_of(steps, arguments), seconds)
    return row | {
        "Host": f"{plan.offloaded / 2**20:,.0f}",
        "Estimated wait": f"{plan.waiting:+.0%}",
    }


def rows(shrink: int = 1, seconds: float = 1.5, quick: bool = False) -> Iterator[dict[str, str]]:
    """They are in float32, in which gradients agree closely enough to show a fault."""
    for name in _TILED[:1] if quick else _TILED:
        loss, types = PROGRAMS[name](shrink, jnp.float32)
        yield _row(name, functools.partial(loss, at_once), types, seconds, recompute=2 / 3)
    width = 4096 // shrink
    shapes = (8, width, width), (16384 // shrink, width)
    types = tuple(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    for layers in (_scanned,) if quick else (_scanned, _unrolled):
        yield _row(
            f"offload, {layers.__name__.lstrip('_')}", layers, types, seconds, offload="8GiB"
        )


if __name__ == "__main__":
    if jax.default_backend() != "gpu":
        raise SystemExit("benchmarks.on_card needs a GPU.")
    print(f"Peak in MiB, and speed, on {jax.devices()[0].device_kind}")
    print(table_of([*rows()]))
