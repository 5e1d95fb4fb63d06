"""Replaces parts of a graph with our ops. Each module here knows one structure."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxpr_as_fun

from jaxops._base import compat
from jaxops._base.options import Preferences, preferences, preferring
from jaxops._lean.graph import Graph, Step, Value, pruned, readers
from jaxops._lean.primitives import Kind
from jaxops._lean.rewrites import attention, conv, head, pool
from jaxops._lean.rewrites.patterns import Readers, Replacement

_RULES = {
    "reduce_window_max": ("max_pool", pool.match),
    "conv_general_dilated": ("conv", conv.match),
    "gather": ("linear_cross_entropy", head.match),
    "mul": ("linear_cross_entropy", head.match),
    "dot_general": ("dot_product_attention", attention.match),
}


class Match(NamedTuple):
    """``step`` runs ``op``, and may stand for the step with the same result.

    Attributes:
        step: its ``flops`` are those that it would spend again in the backward pass.
        inner: the values that it never makes.
    """

    step: Step
    op: str
    inner: set[Value]


def matches(graph: Graph) -> Iterator[Match]:
    # A result of the graph counts as read, by a step after all others.
    steps = [*graph.steps, Step("return", Kind.OPAQUE, list, graph.outputs, ())]
    reads, position = readers(steps), {step: index for index, step in enumerate(steps)}
    for step in graph.steps:
        if step.name in _RULES:
            op, match = _RULES[step.name]
            if (found := match(step, reads)) and (
                inner := _inner(found, reads, position)
            ) is not None:
                chosen = _preferences(found.result, inner)
                yield from (Match(each, op, inner) for each in _traced(found, chosen))


def replaced(graph: Graph, steps: Collection[Step]) -> Graph:
    new = {step.outputs[0].step: step for step in steps}
    return pruned(Graph(graph.inputs, [new.get(s, s) for s in graph.steps], graph.outputs))


def _inner(
    replacement: Replacement, reads: Readers, position: Mapping[Step, int]
) -> set[Value] | None:
    """The values that the replacement never makes, or None if more than its result needs one."""
    last = position[replacement.result.maker]
    pending, inner = [*replacement.avoids], set(replacement.avoids)
    while pending:
        for step in reads.get(pending.pop(), ()):
            if position[step] > last or step.has_effects:
                return None
            if position[step] < last:
                pending += [value for value in step.outputs if value not in inner]
                inner.update(step.outputs)
    return inner if inner.isdisjoint(_values(replacement)) else None


def _preferences(result: Value, inner: set[Value]) -> Preferences:
    """Those where the result was traced. Kernels are off if they were off for any part of it."""
    chosen = result.maker.preferences.within(preferences())
    is_off = any(value.maker.preferences.implementation == "xla" for value in inner)
    return chosen._replace(implementation="xla") if is_off else chosen


def _traced(replacement: Replacement, chosen: Preferences) -> Iterator[Step]:
    """The replacement as a step, if the op takes these operands and keeps the result's type."""
    inputs, result = _values(replacement), replacement.result

    def function(*arrays: Any) -> Any:
        given = dict(zip(inputs, arrays, strict=True))
        return replacement.function(given.__getitem__)

    try:
        with result.maker.equation.ctx.manager, preferring(chosen):
            program = jax.make_jaxpr(function)(*(value.aval for value in inputs))
    except (ValueError, TypeError, compat.ShardingTypeError):
        return
    if program.out_avals[0] == result.aval:
        run = jaxpr_as_fun(program)
        yield Step("replacement", Kind.OPAQUE, run, inputs, [result], None, replacement.extra_flops)


def _values(replacement: Replacement) -> Sequence[Value]:
    return [*dict.fromkeys(value for value in replacement.operands if value is not None)]
