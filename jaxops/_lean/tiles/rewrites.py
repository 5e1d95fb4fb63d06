"""Gives an area a form that computes the same, and tiles better."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxops._lean.graph import axes
from jaxops._lean.graph.derivative import traced_like
from jaxops._lean.graph.graph import (
    Graph,
    Step,
    Value,
    inlined,
    is_ascending,
    made_by,
    operands_from_outside,
    readers,
)
from jaxops._lean.graph.joint import substituted
from jaxops._lean.tiles.special import bind_with
from jaxops._lean.tiles.steps import run_step
from jaxops._lean.tiles.tile import Tile
from jaxops._lean.tiles.ways import Place, way_through


def without_transposes(graph: Graph, mesh: Any) -> Graph:
    """Its products read what its inputs were transposed from, as a head reads a tied embedding.

    XLA folds a transpose into the product beside it, but copies one that a loop reads.
    """
    inputs = set(graph.inputs)
    products = (step for step in graph.steps if step.name == "dot_general")
    if not (new := [each for step in products for each in _folded(step, inputs, mesh)]):
        return graph
    steps = substituted(graph, new).steps
    return Graph(operands_from_outside(steps), steps, graph.outputs)


def _folded(product: Step, inputs: set[Value], mesh: Any) -> list[Step]:
    operands = [*product.inputs]
    summed, shared = map(list, product.params["dimension_numbers"])
    for side, value in enumerate(product.inputs):
        if value not in inputs or not (transpose := made_by(value, "transpose")):
            continue
        order, paired = transpose.params["permutation"], (*summed[side], *shared[side])
        if is_ascending([old for new, old in enumerate(order) if new not in paired]):
            operands[side] = transpose.inputs[0]
            for pair in (summed, shared):
                pair[side] = tuple(order[axis] for axis in pair[side])
    if operands == [*product.inputs]:
        return []
    changes = {"dimension_numbers": (tuple(summed), tuple(shared))}
    return _making(product.outputs[0], lambda *a: bind_with(product, a, changes), operands, mesh)


def sliced_early(graph: Graph, least: int, mesh: Any) -> Graph:
    """No array of ``least`` elements is made only to be sliced, as logits are shifted by a token.

    An axis cannot be tiled through a slice of it, since the rows after it have other positions.
    """
    while any(step.name == "slice" for step in graph.steps):
        reads, makers = readers(graph.steps), {v: s for s in graph.steps for v in s.outputs}
        pairs = (
            (makers[value], users[0])
            for value, users in reads.items()
            if value in makers and value not in graph.outputs and value.size_per_device >= least
            if [user.name for user in users] == ["slice"]
        )
        if not (new := next(filter(None, (_swapped(*pair, mesh) for pair in pairs)), None)):
            break
        graph = substituted(graph, new)
    return graph


def _swapped(maker: Step, cut: Step, mesh: Any) -> list[Step] | None:
    """Steps that slice the operands of ``maker``, and then give the result of ``cut``."""
    (whole,), (part,), rule = cut.inputs, cut.outputs, maker.rule
    changed = [axis for axis, size in enumerate(whole.shape) if size != part.shape[axis]]
    # A slice of the last axis would copy a weight.
    if len(changed) != 1 or changed[0] == len(whole.shape) - 1 or not part.size:
        return None
    # A dropped row that has an infinite slope makes NaN of a gradient, and must go on doing so.
    is_tame = (
        (rule.linear and maker.name != "div") or maker.name == "tanh" or _divides_by_constant(maker)
    )
    is_indexed = rule.labels in (axes.reshape, axes.gather, axes.scatter, axes.ragged_product)
    if not is_tame or is_indexed or maker.name == "slice" or len(maker.outputs) > 1:
        return None
    (axis,), strides = changed, cut.params["strides"]
    start, size = cut.params["start_indices"][axis], part.shape[axis]
    way = way_through(maker, whole, Place(axis), whole.shape[axis])
    if way is None or (strides and strides[axis] > 1):
        return None

    def function(*arrays: Any) -> Any:
        operands = [
            lax.slice_in_dim(a, start, start + size, axis=p.axis) if isinstance(p, Place) else a
            for a, p in zip(arrays, way.inputs, strict=True)
        ]
        return run_step(maker, way, Tile(whole.shape[axis], jnp.int32(start), size), operands)

    return _making(part, function, maker.inputs, mesh)


def _making(
    result: Value, function: Callable[..., Any], operands: Sequence[Value], mesh: Any
) -> list[Step]:
    """The steps of ``function``, of which the last gives ``result``."""
    *steps, last = inlined(traced_like(function, operands, [result], mesh), operands)[0]
    return [*steps, Step(last.operation, last.inputs, [result])]


def _divides_by_constant(step: Step) -> bool:
    return step.name == "div" and step.inputs[1].constant is not None
