"""Finds the parts of a graph that one of our ops could make."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jaxops._base import compat
from jaxops._base.options import Preferences, preferences, preferring
from jaxops._base.sharding import explicit_spec
from jaxops._lean.graph.fingerprint import fingerprint
from jaxops._lean.graph.graph import Graph, Operation, Step, Value, readers
from jaxops._lean.graph.rules import Kind, Rule
from jaxops._lean.graph.work import Work
from jaxops._lean.options import attention, spatial
from jaxops._lean.options.patterns import Readers, Replacement
from jaxops._lean.plan import Option, Region

# By the primitive at which the search starts.
_MATCHERS = {
    "reduce_window_max": ("max_pool", spatial.match_pool),
    "conv_general_dilated": ("conv", spatial.match_convolution),
    "dot_general": ("dot_product_attention", attention.match),
}
_RETURN = Operation("return", Rule(), Kind.OPAQUE)


def matches(graph: Graph, region: Region) -> Iterator[Option]:
    # A result of the graph counts as read, by a step after all others.
    steps = [*graph.steps, Step(_RETURN, graph.outputs, ())]
    reads, position = readers(steps), {step: index for index, step in enumerate(steps)}
    programs: dict[Hashable, Any] = {}  # A model's layers share one trace.
    for step in graph.steps:
        name, match = _MATCHERS.get(step.name, ("", None))
        found = match and match(step, region.target)
        if not found or (inner := _inner(found, reads, position)) is None:
            continue
        inputs, chosen = _operands(found), _preferences(found.result, inner)
        covered = sorted(_covered(found, position), key=position.__getitem__)
        if any(map(region.is_saved_by_policy, covered)):
            continue
        key = name, chosen, fingerprint(covered, [found.result], inputs)
        if key not in programs:
            programs[key] = _traced(found, chosen)
        if (program := programs[key]) is not None:
            source = found.result.maker.operation.source
            operation = Operation(name, Rule(), Kind.OPAQUE, signature=program, source=source)
            gain = max(value.bytes for value in inner or inputs)
            substitute = Step(operation, inputs, [found.result]), jaxpr_as_fun(program)
            work = Work(found.extra_flops)
            yield Option(*substitute, name, work, gain, program, frozenset(covered))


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
    return inner if inner.isdisjoint(_operands(replacement)) else None


def _covered(replacement: Replacement, position: Mapping[Step, int]) -> set[Step]:
    """The steps between the operands and the result."""
    operands, pending, found = set(_operands(replacement)), [replacement.result], set()
    while pending:
        value = pending.pop()
        if value not in operands and value.step in position and value.step not in found:
            found.add(value.maker)
            pending += value.maker.inputs
    return found


def _preferences(result: Value, inner: set[Value]) -> Preferences:
    """Those where the result was traced. Kernels are off if they were off for any part of it."""
    chosen = result.maker.operation.preferences.within(preferences())
    is_off = any(v.maker.operation.preferences.implementation == "xla" for v in inner)
    return chosen._replace(implementation="xla") if is_off else chosen


def _traced(replacement: Replacement, chosen: Preferences) -> Any:
    """The replacement's jaxpr, if the op takes these operands and keeps the result's type."""
    inputs, result = _operands(replacement), replacement.result

    def function(*arrays: Any) -> Any:
        given = dict(zip(inputs, arrays, strict=True))
        return replacement.function(given.__getitem__)

    try:
        with result.maker.equation.ctx.manager, preferring(chosen):
            program = jax.make_jaxpr(function)(*(value.aval for value in inputs))
    except (ValueError, TypeError, compat.ShardingTypeError):
        return None
    # On one device, only one of the two types may name a mesh.
    (found,), wanted = program.out_avals, result.aval
    is_placed = explicit_spec(found) == explicit_spec(wanted)
    return program if is_placed and found.update(sharding=wanted.sharding) == wanted else None


def _operands(replacement: Replacement) -> Sequence[Value]:
    return [*dict.fromkeys(replacement.operands)]
