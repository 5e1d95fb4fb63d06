"""Runs a scan as nested loops, in both passes.

No operand is split or reshaped, as that would copy a model's stacked weights. Each step reads its
own slice of the whole, and writes its results and gradients in place.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from jaxops._lean.emit import storage
from jaxops._lean.graph.graph import Graph, Value
from jaxops._lean.graph.jaxprs import evaluate
from jaxops._lean.loops import host
from jaxops._lean.loops.host import Arrays, Body, Loop, Offload
from jaxops._lean.loops.iteration import Iteration, Reversal
from jaxops._lean.loops.split import Split
from jaxops.vjp.core.forward_mode import zeros_of


class Results(NamedTuple):
    """What the forward pass carries. The stacks are by their position among the scan's results."""

    carries: Arrays
    stacks: dict[int, Any]


class Totals(NamedTuple):
    """What the backward pass carries, by the position of the body's output and of its input."""

    cotangents: dict[int, Any]
    gradients: dict[int, Any]


class Nest:
    """``operands`` are the scan's. One that no step will read may be None."""

    def __init__(self, iteration: Iteration, split: Split, operands: Sequence[Any]) -> None:
        self._iteration, self._split, self._loop = iteration, split, iteration.loop
        self._run = functools.partial(storage.run, iteration.plan.region.target)
        self._operands = dict(zip(iteration.joint.forward.inputs, operands, strict=True))
        hoisted = iteration.hoisted
        found = evaluate(hoisted, *map(self._operands.get, hoisted.inputs), run=self._run)
        self._fixed = {value: self._operands[value] for value in iteration.constants}
        self._fixed.update(zip(hoisted.outputs, found, strict=True))

    def forward(
        self, read: Collection[int], offload: Offload, rest: "Nest"
    ) -> tuple[Arrays, Arrays, Arrays]:
        """The scan's results, what the outermost loop keeps, and the tail's residuals.

        Of the stacked results, only those at the positions that are ``read`` are filled. The tail
        is run by ``rest``, which may have another plan for the body.
        """
        iteration, split, count = self._iteration, self._split, len(self._iteration.carries)
        empty = {i: _empty(v.aval) for i, v in enumerate(self._loop.outputs[count:], count)}

        def segment(time: Array, results: Results, _: None) -> tuple[Results, Arrays]:
            state = dict(zip(iteration.carries, results.carries, strict=True))
            plain = functools.partial(self._step, iteration.forward)
            results, _ = self._steps(plain, time, results, math.prod(split.lengths[1:]))
            return results, [state[value] for value in iteration.whole.state]

        start = [self._operands[value] for value in iteration.carries]
        results = Results(start, {index: empty[index] for index in empty if index in read})
        body, kept = segment if split.repeated else self._saving, kept_by(split, iteration.whole)
        results, states = offload.forward(_loop(jnp.int32(0), split.lengths), body, results, kept)
        tail: Arrays = []
        if split.tail:
            results, tail = _scan(rest._saving, jnp.int32(split.nested), results, split.tail)
        return [*results.carries, *(empty | results.stacks).values()], states, tail

    def _step(self, graph: Graph, time: Array, results: Results, _: None) -> tuple[Results, Arrays]:
        found = self._evaluate(graph, time, self._iteration.carries, results.carries)
        stacks = {i: self._written(old, found[i], time) for i, old in results.stacks.items()}
        return Results(found[: len(results.carries)], stacks), found[len(self._loop.outputs) :]

    def _saving(self, time: Array, results: Results, _: None) -> tuple[Results, Arrays]:
        return self._step(self._iteration.forward_and_saving, time, results, None)

    def backward(
        self,
        kept: Mapping[Value, Any],
        tail: Mapping[Value, Any],
        cotangents: Mapping[int, Any],
        rest: "Nest",
    ) -> dict[int, Any]:
        """The gradients by operand, from what ``forward`` kept."""
        loop, split, positions = self._loop, self._split, self._iteration.positions
        reversal, of_tail = (each._iteration.reversal(tuple(cotangents)) for each in (self, rest))
        assert reversal.is_like(of_tail)

        def start(index: int) -> Any:
            is_given = index in cotangents
            return (
                cotangents[index] if is_given else zeros_of(loop.outputs[index].aval.to_ct_aval())
            )

        others = (index for index in reversal.argnums if index not in positions)
        totals = Totals(
            {index: start(index) for index in reversal.carried},
            {index: zeros_of(loop.inputs[index].aval.to_ct_aval()) for index in others},
        )
        if split.tail:
            step = functools.partial(rest._step_back, of_tail, cotangents)
            stacks = [tail[value] for value in of_tail.stacked]
            totals, _ = _scan(step, jnp.int32(split.nested), totals, split.tail, back_over=stacks)
        step = functools.partial(self._step_back, reversal, cotangents)
        states = [kept[value] for value in kept_by(split, reversal)]
        totals = self._segments_back(reversal, step, split.lengths, jnp.int32(0), totals, states)
        return totals.gradients | {positions[i]: each for i, each in totals.cotangents.items()}

    def _segments_back(
        self,
        reversal: Reversal,
        step: Body,
        lengths: Sequence[int],
        start: Array,
        totals: Totals,
        states: Arrays,
    ) -> Totals:
        """Runs each segment again from its state, and goes back through it, from the last."""
        inner, count = lengths[1:], len(reversal.state)

        def again(graph: Graph, time: Array, state: Arrays, _: None) -> tuple[Arrays, Arrays]:
            found = self._evaluate(graph, time, reversal.state, state)
            return found[:count], found[count:]

        def skip(time: Array, state: Arrays, _: None) -> tuple[Arrays, Arrays]:
            advance = functools.partial(again, reversal.advance)
            return self._steps(advance, time, state, math.prod(inner[1:]))[0], state

        def segment(time: Array, totals: Totals, state: Arrays) -> tuple[Totals, None]:
            if len(inner) > 1:
                _, states = _loop(time, inner)(skip, state, None)
                return self._segments_back(reversal, step, inner, time, totals, states), None
            if inner[0] == 1:  # No step follows, so whatever only leads to the next state is dead.
                residuals = self._evaluate(reversal.only_saving, time, reversal.state, state)
                return step(time, totals, residuals)
            saving = functools.partial(again, reversal.saving)
            _, stacks = self._steps(saving, time, state, inner[0])
            return self._steps(step, time, totals, inner[0], stacks)

        return host.back_over(_loop(start, lengths), segment if inner else step, totals, states)

    def _step_back(
        self,
        reversal: Reversal,
        of_results: Mapping[int, Any],
        time: Array,
        totals: Totals,
        residuals: Arrays,
    ) -> tuple[Totals, None]:
        carried, positions = totals.cotangents, self._iteration.positions
        given = [
            carried[i] if i in carried else self._slice(of_results[i], time) for i in reversal.given
        ]
        values = [*reversal.stacked, *reversal.cotangents]
        results = self._evaluate(reversal.backward, time, values, [*residuals, *given])
        found = dict(zip(reversal.argnums, results, strict=True))
        cotangents = {
            index: found[positions[index]]
            if positions[index] in found
            else zeros_of(jax.typeof(old))
            for index, old in carried.items()
        }
        gradients = {
            index: ad.add_tangents(total, found[index])
            if index < positions.start
            else self._written(total, found[index], time)
            for index, total in totals.gradients.items()
        }
        return Totals(cotangents, gradients), None

    def _evaluate(
        self, graph: Graph, time: Array, values: Sequence[Value], arrays: Sequence[Any]
    ) -> Arrays:
        known = self._fixed | dict(zip(values, arrays, strict=True))
        operands = (
            known[value] if value in known else self._slice(self._operands[value], time)
            for value in graph.inputs
        )
        return evaluate(graph, *operands, run=self._run)

    def _steps(
        self, body: Body, start: Array, carry: Any, length: int, back_over: Arrays | None = None
    ) -> tuple[Any, Any]:
        """An innermost loop, which is unrolled as the user asked."""
        unroll = min(unrolling(self._loop.params), length)
        return _scan(body, start, carry, length, back_over=back_over, unroll=unroll)

    def _index(self, time: Array) -> Array:
        params = self._loop.params
        return params["length"] - 1 - time if params["reverse"] else time

    def _slice(self, stack: Any, time: Array) -> Any:
        index = self._index(time)
        return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)

    def _written(self, stack: Any, part: Any, time: Array) -> Any:
        index = self._index(time)
        stack, part = _on_one_mesh(stack, part)
        return lax.dynamic_update_index_in_dim(stack, part, index, 0, allow_negative_indices=False)


def unrolling(params: Mapping[str, Any]) -> int:
    """How many of a scan's steps make one turn of XLA's loop."""
    return params["unroll"] or params["length"]


def kept_by(split: Split, reversal: Reversal) -> list[Value]:
    """The values that each turn of the outermost loop keeps."""
    return reversal.state if split.repeated else reversal.stacked


def _loop(start: Array, lengths: Sequence[int]) -> Loop:
    """The outermost of some nested loops. A derivative of it keeps only its states too."""

    def run(body: Body, carry: Any, back_over: Arrays | None) -> tuple[Any, Any]:
        body = jax.checkpoint(body, prevent_cse=False)
        return _scan(body, start, carry, lengths[0], math.prod(lengths[1:]), back_over)

    return run


def _scan(
    body: Body,
    start: Array,
    carry: Any,
    length: int,
    stride: int = 1,
    back_over: Arrays | None = None,
    unroll: int = 1,
) -> tuple[Any, Any]:
    """Each turn covers ``stride`` steps. With stacks to go ``back_over``, the last comes first."""
    is_back = back_over is not None

    def turn(pair: tuple[Array, Any], slices: Any) -> tuple[Any, Any]:
        time, carry = pair
        carry, results = body(time, carry, slices)
        return (time - stride if is_back else time + stride, carry), results

    first = start + (length - 1) * stride if is_back else start
    (_, carry), stacks = lax.scan(turn, (first, carry), back_over, length, is_back, unroll)
    return carry, stacks


def _on_one_mesh(*arrays: Any) -> Sequence[Any]:
    """An argument that was never placed has no mesh in its type, though what it meets may have."""
    shardings = [jax.typeof(array).sharding for array in arrays]
    mesh = next((each.mesh for each in shardings if each.mesh.explicit_axes), None)
    if mesh is None or all(each.mesh == mesh for each in shardings):
        return arrays
    pairs = zip(arrays, shardings, strict=True)
    return [jax.reshard(array, jax.NamedSharding(mesh, own.spec)) for array, own in pairs]


def _empty(aval: Any) -> Any:
    """The zero of a key has another type, so a mask lends its sharding to some key instead."""
    if not jnp.issubdtype(aval.dtype, jax.dtypes.extended):
        return zeros_of(aval)
    blank = lax.full((), 0, aval.dtype)
    return jnp.where(zeros_of(aval.update(dtype=jnp.dtype(bool))), blank, blank)
