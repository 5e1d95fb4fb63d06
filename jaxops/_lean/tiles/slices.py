"""Moves a slice of a large array back to its operands, as where logits are shifted by one token.

An axis cannot be tiled through a slice of it, since the rows after it have other positions.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxops._lean.graph import axes
from jaxops._lean.graph.graph import Graph, Step, inlined, readers
from jaxops._lean.graph.jaxprs import traced
from jaxops._lean.graph.joint import substituted
from jaxops._lean.graph.sharding import laid_out
from jaxops._lean.tiles.steps import run_step
from jaxops._lean.tiles.tile import Tile
from jaxops._lean.tiles.ways import Place, way_through


def sliced_early(graph: Graph, least: int, mesh: Any) -> Graph:
    """No array of ``least`` elements is made only to be sliced, where that can be helped."""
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

    graph = traced(function, maker.inputs)
    pairs = zip((*graph.inputs, *graph.outputs), (*maker.inputs, part), strict=True)
    graph = laid_out(graph, mesh, {value: like.layout for value, like in pairs})
    *steps, last = inlined(graph, maker.inputs)[0]
    return [*steps, Step(last.operation, last.inputs, [part])]


def _divides_by_constant(step: Step) -> bool:
    return step.name == "div" and step.inputs[1].constant is not None
