"""Turns stages into JAX calls. A loop is a scan over the tiles, after a shorter one if need be."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import jaxpr_as_fun

from jaxops._base import compat
from jaxops._base.dtypes import standard_promotion
from jaxops._base.sharding import is_partitioned, varying_axes
from jaxops._lean.graph.graph import Value
from jaxops._lean.graph.jaxprs import bind
from jaxops._lean.graph.rules import Total
from jaxops._lean.tiles import mesh
from jaxops._lean.tiles.spread import made_parts
from jaxops._lean.tiles.stages import Loop, Stages
from jaxops._lean.tiles.steps import Held, RunStep, run_step, run_steps
from jaxops._lean.tiles.tile import Tile, as_runs
from jaxops._lean.tiles.ways import Part, Place, Ways
from jaxops.vjp.core.forward_mode import zeros_of

_COMBINE: dict[Total, Callable[..., Array]] = {
    Total.SUM: lax.add,
    Total.MAX: jnp.maximum,
    Total.MIN: jnp.minimum,
}


class Tiles(NamedTuple):
    """An axis of ``length`` entries, in tiles of ``size``."""

    length: int
    size: int
    mesh: Any


def run(stages: Stages, tiles: Tiles, *arguments: Any) -> list[Any]:
    """A result that is a sum over tiles is still in float32, if it was only rearranged since."""
    known = dict(zip(stages.graph.inputs, arguments, strict=True))
    for stage in stages.in_order:
        operands = [known.get(value, value.constant) for value in stage.inputs]
        if isinstance(stage, Loop) or not stage.rule.is_transpose:
            operands = rounded(operands, stage.inputs)
        if isinstance(stage, Loop):
            with standard_promotion(), compat.without_scan3(), jax.named_scope("tiles"):
                results: Sequence[Any] = _loop(stage, stages.ways, tiles, operands)
        else:
            results = bind(stage, *operands)
        known.update(zip(stage.outputs, results, strict=True))
    return [known.get(value, value.constant) for value in stages.graph.outputs]


def rounded(arrays: Sequence[Any], like: Sequence[Value]) -> list[Any]:
    pairs = zip(arrays, (value.aval.dtype for value in like), strict=True)
    return [a if getattr(a, "dtype", dtype) == dtype else a.astype(dtype) for a, dtype in pairs]


def _loop(loop: Loop, ways: Ways, tiles: Tiles, operands: Sequence[Any]) -> list[Array]:
    zero, operands = _zero_after(operands)
    whole = dict(zip(loop.inputs, operands, strict=True))
    run_one: RunStep = run_step
    if is_partitioned(tiles.mesh):
        whole = mesh.gathered(loop, ways, tiles.mesh, whole)
        run_one = functools.partial(mesh.run_on_mesh, tiles.mesh)
    made = made_parts({step: ways[step] for step in loop.steps})
    parts = [made[value] for value in loop.outputs]

    def results(size: int, start: Array) -> list[Array]:
        held: Held = {(value, None): array for value, array in whole.items()}
        run_steps(loop.steps, ways, Tile(tiles.length, start, size), held, run_one)
        return [held[each] for each in zip(loop.outputs, parts, strict=True)]

    def iterate(carry: Any, _: None) -> Any:
        start, totals = carry
        tile, found = Tile(tiles.length, start, tiles.size), jaxpr_as_fun(body)(start)
        totals = [_with_tile(*each, tile) for each in zip(totals, found, parts, strict=True)]
        return (start + tiles.size, totals), None

    body = jax.make_jaxpr(functools.partial(results, tiles.size))(zero)
    totals = [_empty(*each, zero) for each in zip(loop.outputs, parts, body.out_avals, strict=True)]
    count, rest = divmod(tiles.length, tiles.size)
    if rest:  # The shorter tile comes first, so the loop waits for it and reuses its memory.
        totals = [
            _with_tile(empty, found, part, Tile(tiles.length, zero, rest))
            if isinstance(part, Place)
            else found.astype(empty.dtype)
            for empty, found, part in zip(totals, results(rest, zero), parts, strict=True)
        ]
    (_, totals), _ = lax.scan(iterate, (jnp.int32(rest), totals), length=count)
    return [_finished(*each) for each in zip(loop.outputs, parts, totals, strict=True)]


def _zero_after(arrays: Sequence[Any]) -> tuple[Array, list[Any]]:
    """A 0 that waits for the arrays. XLA would fill every loop's totals at the very start."""
    # Under shard_map a barrier would make them all vary alike.
    held = {i: a for i, a in enumerate(arrays) if jnp.ndim(a) and not varying_axes([a])}
    zero, held = lax.optimization_barrier((jnp.int32(0), held))
    return zero, [held.get(*pair) for pair in enumerate(arrays)]


def _empty(value: Value, part: Part, of_tile: Any, zero: Array) -> Array:
    """What the loop's result starts as."""
    aval = of_tile.update(shape=value.shape) if isinstance(part, Place) else of_tile
    empty = zeros_of(aval.update(weak_type=False))
    if not value.has_dtype(jax.dtypes.prng_key):
        empty += zero.astype(aval.dtype)
    if part in (Total.MAX, Total.MIN):
        # A reduction over nothing gives its identity.
        reduce = lax.reduce_max if part is Total.MAX else lax.reduce_min
        return reduce(empty[None][:0], [0])
    return as_runs(empty, part) if isinstance(part, Place) else empty


def _with_tile(total: Array, found: Array, part: Part, tile: Tile) -> Array:
    if isinstance(part, Place):
        return tile.written(total, found, part)
    return found if part is None else _COMBINE[part](total, found)


def _finished(value: Value, part: Part, total: Array) -> Array:
    """With the shape and the sharding that the whole step would give."""
    aval = value.aval
    if part is Total.SUM and total.ndim > aval.ndim:
        # The devices' terms are sent in the step's own type, as they are without tiles.
        total = lax.reduce_sum(total.astype(aval.dtype), range(total.ndim - aval.ndim))
    total = total.reshape(aval.shape)
    is_placed = jax.typeof(total).sharding.spec == aval.sharding.spec
    return total if is_placed else jax.reshard(total, aval.sharding)
