"""From a jaxpr to a graph, and from a graph's steps back to JAX's primitives."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from jaxops._base import compat
from jaxops._base.options import Preferences, preferences, preferring, recorded_preferences
from jaxops._lean.graph.graph import Graph, Operation, Step, Value, pruned
from jaxops._lean.graph.rules import RULES, Kind, bodies_of, equation_flops, iterations, rule_of

Run = Callable[..., Sequence[Any]]  # It takes a step, and then the arrays of its operands.
_NO_PREFERENCES = Preferences()
_literals: weakref.WeakValueDictionary[Hashable, Value] = weakref.WeakValueDictionary()


def traced(function: Callable[..., Any], like: Sequence[Value]) -> Graph:
    """The graph of a function whose arguments are like these values."""
    return from_jaxpr(jax.make_jaxpr(function)(*(value.aval for value in like)))


def from_jaxpr(program: Any) -> Graph:
    """The graph of a jaxpr, with its plain ``jit`` calls inlined."""
    inputs = [Value.of(variable.aval) for variable in compat.opened(program)[0].invars]
    steps: list[Step] = []
    outputs = _append(steps, program, inputs, None)
    return pruned(Graph(inputs, steps, outputs))


def _append(steps: list[Step], program: Any, inputs: Sequence[Value], caller: Any) -> list[Value]:
    jaxpr, constants = compat.opened(program)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, constant in zip(jaxpr.constvars, constants, strict=True):
        values[variable] = Value.of(variable.aval, constant=constant)

    def read(atom: Any) -> Value:
        return _literal(atom) if isinstance(atom, Literal) else values[atom]

    # JAX's own jit is traced once, so the lines that it recalls may be those of another call.
    keeps_lines = caller is None or not compat.is_jax_s_own(jaxpr)
    for equation in jaxpr.eqns:
        operands: Sequence[Value] = [*map(read, equation.invars)]
        source = compat.source_within(equation.source_info, caller, keeps_lines)
        if compat.is_plain_jit(equation):
            results: Sequence[Value] = _append(steps, equation.params["jaxpr"], operands, source)
        else:
            like = (Value.of(variable.aval) for variable in equation.outvars)
            steps.append(Step.making(_operation(equation, source), operands, like))
            results = steps[-1].outputs
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _literal(atom: Any) -> Value:
    """Equal scalars are one value, so that steps on them are seen to be equal too."""
    key = atom.aval, np.asarray(atom.val).tobytes() if not atom.aval.shape else id(atom.val)
    if (value := _literals.get(key)) is None:
        value = _literals[key] = Value.of(atom.aval, constant=atom.val)
    return value


def _operation(equation: Any, source: Any) -> Operation:
    rule, bodies = rule_of(equation), tuple(map(from_jaxpr, bodies_of(equation)))
    kind = max([rule.kind, *(step.kind for body in bodies for step in body.steps)])
    # JAX's checker would take a repeated draw for a second use of its key.
    if equation.effects or (rule.is_draw and compat.checks_key_reuse()):
        kind = Kind.OPAQUE
    return Operation(
        equation.primitive.name,
        rule,
        kind,
        equation_flops(equation),
        _signature(equation),
        equation,
        bodies,
        source,
        recorded_preferences(compat.scopes(equation, source)),
        _traffic(equation, bodies),
    )


def _traffic(equation: Any, bodies: Sequence[Graph]) -> int:
    rule = rule_of(equation)
    if bodies:
        each = (sum(step.operation.traffic for step in body.steps) for body in bodies)
        return max(each) * iterations(equation)
    if rule.kind in (Kind.VIEW, Kind.PRODUCT):
        return 0
    arrays = (Value.of(each.aval).bytes for each in (*equation.invars, *equation.outvars))
    return int(max(arrays, default=0) * (rule.passes(equation) if rule.passes else 1))


def _signature(equation: Any) -> Hashable:
    """A primitive that is unknown or holds a function is equal only to the same equation."""
    rule = RULES.get(equation.primitive.name)
    if rule is None or rule.bodies or rule.definition or equation.effects:
        return id(equation)
    # As text, NaN is equal to itself and 0.0 differs from -0.0.
    params = ((n, repr(p) if isinstance(p, float) else p) for n, p in equation.params.items())
    return _token(equation.primitive, equation.ctx, *params)


@functools.lru_cache(maxsize=8192)
def _token(*_: Hashable) -> object:
    """An object that stands for its arguments, and is faster to compare."""
    return object()


def carries(step: Step) -> range:
    """The positions of a scan's carries among its operands. Among the results they come first."""
    constants, carried = compat.scan_counts(step.equation) if step.name == "scan" else (0, 0)
    return range(constants, constants + carried)


def bind(step: Step, *operands: Any) -> Sequence[Any]:
    """Apply a step's primitive, under the user's lines, scopes and ``options``."""
    chosen = step.operation.preferences
    if step.origin is not None:
        chosen = chosen.within(step.origin.operation.preferences)
    if chosen == _NO_PREFERENCES:
        return compat.bind(step.equation, step.source, *operands)
    # A custom derivative is traced only now, and may call our ops.
    with preferring(chosen.within(preferences())):
        return compat.bind(step.equation, step.source, *operands)


def evaluate(graph: Graph, *arguments: Any, run: Run = bind) -> list[Any]:
    known = dict(zip(graph.inputs, arguments, strict=True))
    for step in graph.steps:
        results = run(step, *[known.get(value, value.constant) for value in step.inputs])
        known.update(zip(step.outputs, results, strict=True))
    return [known.get(value, value.constant) for value in graph.outputs]
