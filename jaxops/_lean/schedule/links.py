"""Holds XLA to the links of a chain, which have no product to keep them apart."""

from collections.abc import Collection, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._lean.graph import pinned
from jaxops._lean.graph.graph import Step, Value, unbroadcast
from jaxops._lean.graph.joint import Joint
from jaxops._lean.graph.rules import Kind
from jaxops._lean.schedule.steps import ADD_ZERO, barrier


def kept_apart(
    steps: Sequence[Step], handed_on: Collection[Value], joint: Joint, small: int
) -> Iterator[Step]:
    """Has each link store what it hands on, unless it is elementwise and so fuses well.

    XLA would fuse a stencil with its neighbours, and then store many shifted copies.
    """
    mixing = {step for link in joint.links if not all(map(_is_elementwise, link)) for step in link}
    for step in steps:
        if step.origin not in mixing:
            yield step
            continue
        if step.kind is Kind.ROUTINE:
            yield from _blanks_made_late(step, small)
        yield step
        if stored := [
            value for value in step.outputs if value in handed_on and value.size >= small
        ]:
            yield barrier(stored)


def _is_elementwise(step: Step) -> bool:
    if step.bodies and step.rule.is_call:
        return all(map(_is_elementwise, step.bodies[0].steps))
    return step.is_fusible and step.rule.pinned is pinned.none


def _blanks_made_late(step: Step, small: int) -> Iterator[Step]:
    """A sort overwrites an iota, and a scatter zeros. XLA would make those of all links at once."""
    blanks = [value for value in step.inputs if value.size >= small and _is_blank(value)]
    others = [value for value in step.inputs if value.step and value not in blanks]
    for blank in blanks if others else ():
        dtype = blank.aval.dtype
        zero = Value.of(jax.core.ShapedArray((), dtype), constant=np.zeros((), dtype))
        yield barrier([zero, others[-1]])
        yield Step(ADD_ZERO, [blank, zero, others[-1]], [blank], step.origin)


def _is_blank(value: Value) -> bool:
    source = unbroadcast(value)[0]
    is_made_from_nothing = source.constant is not None or (source.step and not source.step.inputs)
    return bool(value.step and is_made_from_nothing and value.has_dtype(jnp.number))
