"""Names the op of ours that would free a saved array, where one would."""

from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._base import compat
from jaxops._base.shapes import Shape
from jaxops._lean.cost.target import Target
from jaxops._lean.graph.graph import Graph, Value
from jaxops._lean.graph.jaxprs import from_jaxpr
from jaxops._lean.graph.rules import Kind, iterations
from jaxops._lean.graph.sharding import mesh_in
from jaxops._lean.options.replacements import matches
from jaxops._lean.plan import Option
from jaxops._report.sites import KEEP_BITS, LEANER, Site

_ENCLOSING = ("linear_cross_entropy", "dot_product_attention")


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
    graph = from_jaxpr(program)
    for key, op in _shapes(graph, Target.current(mesh_in(graph)), ()):
        found.setdefault(key, set()).add(op)
    return {key: op for key, ops in found.items() if len(ops) == 1 and (op := ops.pop())}


def _shapes(
    graph: Graph, target: Target, stacked: Shape
) -> Iterator[tuple[tuple[Shape, bool], str | None]]:
    inner: dict[Value, str] = {}
    for option, avoided in matches(graph, target):
        size = max((value.size for value in avoided), default=0)
        if option.name in _ENCLOSING and not _saves_as_much(option, size):
            inner |= {value: option.name for value in avoided if value.size == size}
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
                yield from _shapes(body, target, stacked + length)


def _saves_as_much(option: Option, size: int) -> bool:
    """With few tokens, the head saves the logits' gradient or the kernel's in their place."""
    if option.name != "linear_cross_entropy":
        return False
    types = [value.aval for value in option.step.inputs]
    saved = jax.eval_shape(lambda *args: jax.vjp(option.function, *args)[1], *types)
    return any(leaf.size >= size for leaf in jax.tree.leaves(saved))
