"""Runs steps on one tile. Most are the user's own primitive, on smaller operands."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._base import compat
from jaxops._base.dtypes import compute_dtype
from jaxops._lean.graph.constants import number
from jaxops._lean.graph.graph import Graph, Step, Value
from jaxops._lean.graph.rules import Total
from jaxops._lean.tiles.special import BY_NAME, bind_with
from jaxops._lean.tiles.tile import Tile, replaced
from jaxops._lean.tiles.ways import Part, Place, Way, Ways, moved

Held = dict[tuple[Value, Part], Any]  # These are the parts of values that a tile has so far.
RunStep = Callable[[Step, Way, Tile, Sequence[Any]], Sequence[Any]]


def run_steps(steps: Sequence[Step], ways: Ways, tile: Tile, held: Held, run: RunStep) -> None:
    """Adds the steps' results to ``held``."""
    for step in steps:
        way = ways.get(step) or Way((None,) * len(step.inputs), (None,) * len(step.outputs))
        operands = [read(held, *pair, tile) for pair in zip(step.inputs, way.inputs, strict=True)]
        results = run(step, way, tile, operands)
        held.update(zip(zip(step.outputs, way.outputs, strict=True), results, strict=True))


def read(held: Held, value: Value, part: Part, tile: Tile) -> Any:
    """A part that no step has made is taken from the whole."""
    if (value, part) not in held:
        whole = held.get((value, None), value.constant)
        if isinstance(part, Place):
            whole = tile.of(jnp.asarray(whole), part)
        elif part is Total.SUM:  # It counts in the first tile, and XLA must see a zero as one.
            whole = _widened(whole)
            zeros = jnp.zeros_like(whole)
            whole = zeros if number(value) == 0 else lax.select(tile.start == 0, whole, zeros)
        held[value, part] = whole
    return held[value, part]


def run_step(
    step: Step, way: Way, tile: Tile, operands: Sequence[Any], **changes: Any
) -> Sequence[Any]:
    """``changes`` replace parameters of the step's primitive."""
    if way.bodies:
        return _with_bodies(step, way, tile, operands)
    part, whole = next(zip(way.outputs, step.outputs, strict=True), (None, None))
    if part is None or whole is None:
        return bind_with(step, operands, changes)
    if part is Total.SUM:
        if step.rule.is_cast and way.inputs[0] is Total.SUM:
            return [operands[0].astype(_sum_dtype(whole.aval.dtype))]
        if step.rule.flops:
            changes["preferred_element_type"] = _sum_dtype(whole.aval.dtype)
        else:
            operands = [*map(_widened, operands)]
    if special := BY_NAME.get(step.name):
        with compat.under_source(step.source), step.equation.ctx.manager:
            results = special(step, way, tile, operands, changes)
        if results is not None:
            return results
    if isinstance(part, Place):
        changes |= _resized(step, way, tile.shape(whole.shape, part))
    return bind_with(step, operands, changes)


def _sum_dtype(dtype: Any) -> Any:
    return compute_dtype(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype


def _widened(array: Any) -> Array:
    return jnp.asarray(array).astype(_sum_dtype(jnp.result_type(array)))


def _resized(step: Step, way: Way, shape: Sequence[int]) -> dict[str, Any]:
    """The parameters that spell out the size of the tiled axis."""
    params, (result, *_) = step.params, way.outputs
    assert isinstance(result, Place)
    found = {
        name: shape[len(shape) - len(params[name]) :]
        for name in ("shape", "new_sizes")
        if name in params
    }
    for name in ("limit_indices", "slice_sizes"):
        if name in params and isinstance(source := way.inputs[0], Place):
            is_window = params[name][source.axis] > 1
            size = shape[result.axis] if is_window else 1
            found[name] = replaced(params[name], source.axis, size)
    return found


def _with_bodies(step: Step, way: Way, tile: Tile, operands: Sequence[Any]) -> Sequence[Any]:
    def inner(values: Sequence[Value], outer: Sequence[Value], parts: Sequence[Part]) -> list[Any]:
        triples = zip(values, outer, parts, strict=True)
        return [(v, moved(p, len(v.shape) - len(o.shape))) for v, o, p in triples]

    def run(body: Graph, ways: Ways, *arrays: Any) -> list[Any]:
        skipped = len(step.inputs) - len(body.inputs)
        inputs = inner(body.inputs, step.inputs[skipped:], way.inputs[skipped:])
        held = dict(zip(inputs, arrays, strict=True))
        run_steps(body.steps, ways, tile, held, run_step)
        outputs = inner(body.outputs, step.outputs, way.outputs)
        return [read(held, value, part, tile) for value, part in outputs]

    bodies = [functools.partial(run, *pair) for pair in zip(step.bodies, way.bodies, strict=True)]
    params = step.params
    if step.rule.is_checkpoint:  # In the backward pass it starts with a barrier.
        is_held = params["differentiated"] and params["prevent_cse"]
        return bodies[0](*(lax.optimization_barrier(operands) if is_held else operands))
    if not step.rule.is_loop:
        return lax.switch(operands[0], bodies, *operands[1:])
    constants, carried = compat.scan_counts(step.equation)

    def iterate(carry: Any, slices: Any) -> Any:
        results = bodies[0](*operands[:constants], *carry, *slices)
        return results[:carried], results[carried:]

    start, stacked = [*operands[constants : constants + carried]], operands[constants + carried :]
    settings = {name: params[name] for name in ("length", "reverse", "unroll")}
    with compat.without_scan3():
        last, stacks = lax.scan(iterate, start, stacked, **settings)
    return [*last, *stacks]
