"""Turns the samples in the op records into subjects for the checks."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.testing._subject import Subject
from jaxops.vjp.core.record import OPS, Draw, Op

SMALL = {"batch": 4, "features": 32}
# Enough for several blocks of every kernel, with rows and columns left over.
RAGGED = {"batch": 36, "features": 136}


def variants() -> Iterator[tuple[Op, int, str]]:
    """Every op with each of its samples, by number, and each of its residuals."""
    for op in OPS.values():
        for sample in range(len(op.samples)):
            for residual in op.residuals:
                yield op, sample, residual


def subject_for(
    op: Op,
    sample: int = 0,
    residual: str | None = None,
    implementation: str | None = None,
    sizes: Mapping[str, int] = SMALL,
) -> Subject:
    arguments = op.samples[sample]
    draws = {name: value for name, value in arguments.items() if isinstance(value, Draw)}
    random = np.random.default_rng(0)

    def positional(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: function(**{**arguments, **dict(zip(draws, args, strict=True))})

    ours = functools.partial(op.function, residual=residual, implementation=implementation)
    return Subject(
        positional(ours),
        positional(op.stock),
        [draw_array(draw, sizes, random) for draw in draws.values()],
        {n: [d.shape.index(n) if n in d.shape else None for d in draws.values()] for n in sizes},
        straight_through=op.straight_through,
        error_bounds={n: r.error_bounds for n, r in op.residuals.items()}.get(residual or ""),
    )


def draw_array(draw: Draw, sizes: Mapping[str, int], random: np.random.Generator) -> Any:
    shape = tuple(sizes[size] if isinstance(size, str) else size for size in draw.shape)
    if draw.kind == "key":
        return jax.random.key(0)
    if draw.kind == "bool":
        return jnp.asarray(random.random(shape) < 0.7)
    values = np.asarray(random.uniform(draw.low, draw.high, shape))
    if draw.nans:
        values[random.random(shape) < draw.nans] = np.nan
    return jnp.asarray(values.astype(np.float32 if draw.kind == "float" else np.int32))
