"""Names the op of ours that would free a saved array, where one would."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax.numpy as jnp

from jaxops._base import compat
from jaxops._base.shapes import Shape
from jaxops._base.sites import KEEP_BITS, LEANER, Site
from jaxops._lean.graph.graph import Graph, Step, Value, readers
from jaxops._lean.graph.jaxprs import from_jaxpr
from jaxops._lean.graph.rules import Kind, iterations

_IN_A_SOFTMAX = {
    *("add", "sub", "mul", "div", "neg", "max", "exp", "log", "tanh", "select_n"),
    *("reduce_max", "reduce_sum", "gather", "dot_general"),
}


def op_hint(array: Any, maker: Site | None, readers: Collection[Site]) -> str | None:
    """The namesake of the one op that reads ``array``, unless that would save it too."""
    names = {LEANER.get(site.op) for site in readers}
    if len(names) > 1 or array.dtype == jnp.uint8:  # The latter is packed already.
        return None
    (name,) = names
    # The other ops keep their input or their output, and drop what they make on the way.
    return name if name in KEEP_BITS or maker in readers else None


def shape_hints(program: Any) -> dict[tuple[Shape, bool], str]:
    """The op that would not make the arrays of a shape, by that and by whether they are floating.

    These are attention's scores and a head's logits. A shape that any other array has is left out.
    """
    found: dict[tuple[Shape, bool], set[str | None]] = {}
    for key, op in _shapes(from_jaxpr(program), ()):
        found.setdefault(key, set()).add(op)
    return {key: op for key, ops in found.items() if len(ops) == 1 and (op := ops.pop())}


def _shapes(graph: Graph, stacked: Shape) -> Iterator[tuple[tuple[Shape, bool], str | None]]:
    inner: dict[Value, str] = {}
    reads, returned = readers(graph.steps), set(graph.outputs)
    for step in graph.steps:
        if step.name == "dot_general":
            values, steps = _at_full_size(step.outputs[0], reads)
            if returned.isdisjoint(values) and (op := _enclosing_op(step, steps)):
                inner |= dict.fromkeys(values, op)
    for step in graph.steps:
        for value in step.outputs:
            shape = *stacked, *value.shape
            if value in inner:
                yield from (((shape, is_float), inner[value]) for is_float in (False, True))
            elif step.kind is not Kind.VIEW:
                yield (shape, value.has_dtype(jnp.inexact)), None
        if step.name in ("scan", "cond", "jit") or compat.is_checkpoint(step.equation):
            length = (iterations(step.equation),) if step.rule.is_loop else ()
            for body in step.bodies:
                yield from _shapes(body, stacked + length)


def _at_full_size(first: Value, reads: Mapping[Value, list[Step]]) -> tuple[list[Value], set[Step]]:
    """``first`` and what is made from it with about its size, and the steps that read those."""
    values = [first]
    steps: set[Step] = set()
    for value in values:
        for step in set(reads.get(value, ())) - steps:
            steps.add(step)
            values += (v for v in step.outputs if 2 * v.size > first.size and not step.flops)
    return values, steps


def _enclosing_op(product: Step, steps: Collection[Step]) -> str | None:
    """By the steps on its result. A hint need not be as sure as a rewrite."""
    names = {name for step in steps for name in _names(step)}
    if "exp" not in names or not names <= _IN_A_SOFTMAX:
        return None
    size, operands = product.outputs[0].size, [value.size for value in product.inputs]
    if "dot_general" in names:
        return "dot_product_attention" if "div" in names and size > sum(operands) else None
    # With few tokens, the head saves the logits' gradient or the kernel's in their place.
    is_loss = "gather" in names or ("mul" in names and "div" not in names)
    return "linear_cross_entropy" if is_loss and size > max(operands) else None


def _names(step: Step) -> Iterator[str]:
    """Of the primitives in it that do more than move an array."""
    if step.bodies:
        size = max((value.size for value in step.inputs), default=0)
        large = (s for s in step.bodies[0].steps if any(value.size == size for value in s.inputs))
        yield from (name for inner in large for name in _names(inner))
    elif step.kind is not Kind.VIEW:
        yield step.name
