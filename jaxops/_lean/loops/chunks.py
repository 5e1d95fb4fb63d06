"""Rewrites a stream as one scan over chunks of time, which is then planned like any other."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._base import compat
from jaxops._base.dtypes import widen
from jaxops._lean.graph.derivative import traced_like
from jaxops._lean.graph.graph import Graph, Step, Value, inlined
from jaxops._lean.graph.jaxprs import carries
from jaxops._lean.graph.joint import Joint, substituted
from jaxops._lean.graph.rules import Total, iterations
from jaxops._lean.loops.custom_rules import run_with_rules
from jaxops._lean.loops.prices import LONG
from jaxops._lean.loops.stream import Stream, stacks_of, stream_around
from jaxops._lean.tiles import options
from jaxops._lean.tiles.size import tile_size
from jaxops._lean.tiles.special import bind_with
from jaxops._lean.tiles.spread import made_parts
from jaxops._lean.tiles.steps import Held, run_steps
from jaxops._lean.tiles.tile import Tile, as_runs, replaced
from jaxops._lean.tiles.ways import Part, Place, Way

# Chunks are shorter than the best segment of √n steps, so that the planner can group them.
_CHUNKS_IN_A_SEGMENT = 4


def in_chunks(plain: Joint, least_bytes: float) -> Joint | None:
    """With each stream in chunks whose stacks are that large. It is None if there are none."""
    graph, trained = plain.graph, plain.with_tangents
    seeds = [step for step in graph.steps if _is_worth_a_stream(step, trained, least_bytes)]
    joint = plain
    for seed in seeds:
        # A rewrite copies every step, and takes in the scans that follow its own.
        step = next((s for s in joint.graph.steps if s.equation is seed.equation), None)
        stream = step and stream_around(step, joint.graph)
        if stream and stream.hidden >= least_bytes:
            with contextlib.suppress(*options.refusals()):
                joint = _rewritten(joint, stream)
    return None if joint is plain else joint


def _is_worth_a_stream(step: Step, trained: set[Value], least_bytes: float) -> bool:
    if step.name != "scan" or iterations(step.equation) < LONG or step.is_in_our_op:
        return False
    stacked = sum(value.bytes for value in stacks_of(step) if value.step)
    return stacked > 0 and stacked >= least_bytes / 4 and not trained.isdisjoint(step.outputs)


def _rewritten(plain: Joint, stream: Stream) -> Joint:
    area, mesh = stream.graph, plain.derivatives.mesh
    with compat.without_scan3():
        chunks = _Chunks(stream, plain.with_tangents)
        chunked = traced_like(chunks.run, area.inputs, area.outputs, mesh)
    stand_in = Step(stream.seed.operation, area.inputs, area.outputs)
    graph = substituted(plain.graph, [stand_in])
    values: dict[Value, Value] = {}
    steps: list[Step] = []
    for step in graph.steps:
        part = chunked if step is stand_in else Graph(step.inputs, [step], step.outputs)
        added, results = inlined(part, [values.get(value, value) for value in step.inputs])
        steps += added
        values.update(zip(step.outputs, results, strict=True))
    graph = Graph(graph.inputs, steps, [values.get(value, value) for value in graph.outputs])
    return Joint(graph, plain.argnums, plain.derivatives)


class _Chunks:
    def __init__(self, stream: Stream, with_tangents: set[Value]) -> None:
        self._seed, self._area, self._ways = stream.seed, stream.graph, stream.ways
        self._length = iterations(stream.seed.equation)
        self._scans = [step for step in self._area.steps if step.name == "scan"]
        self._made = made_parts(stream.ways)
        self._stacked = [value for value in self._area.outputs if self._made[value]]
        reads = [
            pair
            for step, way in stream.ways.items()
            for pair in zip(step.inputs, way.inputs, strict=True)
            if pair[0] in self._area.inputs
        ]
        self._sliced = [*dict.fromkeys((v, part) for v, part in reads if isinstance(part, Place))]
        self._weights = {v for v, part in reads if part is None and v in with_tangents}

    def run(self, *operands: Any) -> list[Any]:
        whole = dict(zip(self._area.inputs, operands, strict=True))
        states = [
            [whole.get(s.inputs[i], s.inputs[i].constant) for i in carries(s)] for s in self._scans
        ]
        size = tile_size(self._length, _CHUNKS_IN_A_SEGMENT * math.sqrt(self._length))
        count, rest = divmod(self._length, size)
        pieces = [(0, count, size), (count * size, 1, rest)][: 1 + bool(rest)]
        stacks = {}
        with compat.under_source(self._seed.source):
            for piece in sorted(pieces, reverse=self._seed.params["reverse"]):
                states, stacks[piece] = self._scan(whole, states, *piece)
            results = {
                value: _joined(value, self._made[value], [stacks[piece][index] for piece in pieces])
                for index, value in enumerate(self._stacked)
            }
        for scan, state in zip(self._scans, states, strict=True):
            results.update(zip(scan.outputs, state, strict=False))
        return [results[value] for value in self._area.outputs]

    def _scan(self, whole: Any, states: Any, start: int, count: int, size: int) -> Any:
        """Over ``count`` chunks of ``size`` iterations, from the one at ``start``."""
        # The gradient of a 16-bit weight is then summed over the chunks in float32.
        shared = {
            v: widen(a) if _is_narrow(v) and v in self._weights else a for v, a in whole.items()
        }

        def iterate(states: Any, slices: Any) -> Any:
            tile = Tile(self._length, slices[0], size)
            held: Held = {
                (v, None): a.astype(v.aval.dtype) if a is not whole[v] else a
                for v, a in shared.items()
            }
            for (value, place), rows in zip(self._sliced, slices[1:], strict=True):
                held[value, place] = rows.reshape(tile.shape(value.shape, place))
            state_of = dict(zip(self._scans, states, strict=True))
            run = functools.partial(_run_step, state_of)
            run_steps(self._area.steps, self._ways, tile, held, run)
            results = [held[value, self._made[value]] for value in self._stacked]
            return [*state_of.values()], results

        starts = start + size * jnp.arange(count, dtype=jnp.int32)
        slices = [self._split(whole[v], place, start, count, size) for v, place in self._sliced]
        return lax.scan(iterate, states, [starts, *slices], reverse=self._seed.params["reverse"])

    def _split(self, array: Array, place: Place, start: int, count: int, size: int) -> Array:
        """The chunks lie along a new first axis."""
        runs, axis = as_runs(array, place), place.axis + (place.outer > 1)
        inner = runs.shape[axis] // self._length
        rows = lax.slice_in_dim(runs, start * inner, (start + count * size) * inner, axis=axis)
        return jnp.moveaxis(rows.reshape(replaced(rows.shape, axis, count, size * inner)), axis, 0)


def _is_narrow(value: Value) -> bool:
    return value.has_dtype(jnp.floating) and value.aval.dtype.itemsize < 4


def _run_step(
    state_of: dict[Step, Any], step: Step, way: Way, tile: Tile, operands: Sequence[Any]
) -> Sequence[Any]:
    """A scan goes on from its state in ``state_of``, and leaves the next one there."""
    if step.name == "scan":
        carried = carries(step)
        operands = [*operands[: carried.start], *state_of[step], *operands[carried.stop :]]
        results = bind_with(step, operands, {"length": tile.size})
        state_of[step] = [*results[: len(carried)]]
        return results
    if step.name == "slice" and way.outputs == (Total.SUM,):
        return [_picked(step, way, tile, operands[0])]
    return run_with_rules(step, way, tile, operands)


def _picked(step: Step, way: Way, tile: Tile, rows: Array) -> Array:
    """A slice of one time, or zeros if that is in another chunk."""
    (place,), params = way.inputs, step.params
    assert isinstance(place, Place)
    position = params["start_indices"][place.axis] - tile.start
    row = lax.dynamic_slice_in_dim(rows, position, 1, place.axis, allow_negative_indices=False)
    row = jnp.where((position >= 0) & (position < tile.size), row, jnp.zeros_like(row))
    first, last = params["start_indices"], params["limit_indices"]
    bounds = replaced(first, place.axis, 0), replaced(last, place.axis, 1)
    return lax.slice(row, *bounds, params["strides"])


def _joined(value: Value, part: Part, stacks: Sequence[Array]) -> Array:
    """The whole of a result, from each piece's stack of chunks."""
    if not isinstance(part, Place):
        return jnp.concatenate(stacks).sum(0, dtype=stacks[0].dtype).astype(value.aval.dtype)
    before, after = value.shape[: part.axis], value.shape[part.axis + 1 :]

    def in_order(stack: Array) -> Array:
        run = stack.shape[part.axis + 1] // part.outer
        runs = stack.reshape(len(stack), *before, part.outer, run, *after)
        runs = jnp.moveaxis(runs, 0, part.axis + 1)
        return runs.reshape(*before, part.outer, len(stack) * run, *after)

    return jnp.concatenate([*map(in_order, stacks)], part.axis + 1).reshape(value.shape)
