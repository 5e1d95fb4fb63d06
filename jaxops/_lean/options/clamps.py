"""Takes the slope of a clamp, such as ReLU, from its output, which the next layer saves anyway.

Above ``low``, ``x > low`` holds exactly when ``clamp(x) > low`` does, so this needs no knowledge of
the derivative: it changes the comparison wherever JAX's differentiation has put one.
"""

import math
from collections.abc import Sequence

from jaxops._lean.graph.constants import number
from jaxops._lean.graph.graph import Graph, Step, Value, made_by
from jaxops._lean.graph.rules import Kind
from jaxops._lean.options.patterns import inside, is_real

_Test = tuple[Value, str, float | None]  # This is an array, "gt" or "lt", and a bound.


def comparing_outputs(forward: Graph) -> Graph:
    if not any(step.rule.is_ordering for step in forward.steps):
        return forward
    clamped: dict[_Test, Value] = {}
    values: dict[Value, Value] = {}
    steps = []
    for step in forward.steps:
        inputs = [values.get(value, value) for value in step.inputs]
        if step.rule.is_ordering:
            inputs[0] = clamped.get((inputs[0], step.name, number(inputs[1])), inputs[0])
        steps.append(new := Step.making(step.operation, inputs, step.outputs))
        values.update(zip(step.outputs, new.outputs, strict=True))
        clamped |= dict.fromkeys(_tests_kept(new), new.outputs[0])
    return Graph(forward.inputs, steps, [values.get(value, value) for value in forward.outputs])


def comparing_input(comparison: Step) -> Step:
    """The reverse, for one comparison. It is unchanged unless it tests a clamp's output."""
    out, bound = comparison.inputs
    for x, *test in _tests_kept(out.maker):
        if test == [comparison.name, number(bound)]:
            return Step(comparison.operation, [x, bound], comparison.outputs, comparison.origin)
    return comparison


def _tests_kept(step: Step) -> list[_Test]:
    """If ``step`` is a clamp, the tests of its operand that its result answers alike."""
    if step.kind is not Kind.POINTWISE or not (step.rule.is_custom or step.name in ("max", "min")):
        return []
    out = step.outputs[0]
    x, low, high = _unclamped(inside(out), step.inputs)
    is_clamp = low < high and len(step.outputs) == 1 and x in step.inputs and x.aval == out.aval
    return [(x, "gt", low), (x, "lt", high)] if is_clamp and is_real(x) else []


def _unclamped(value: Value, inputs: Sequence[Value]) -> tuple[Value, float, float]:
    """``x``, ``low`` and ``high``, where ``value`` is ``x`` kept between those constants."""
    bounds = {"max": -math.inf, "min": math.inf}
    for name in ("min", "max"):
        if value not in inputs and (step := made_by(value, name)):
            for operand, other in (step.inputs, step.inputs[::-1]):
                if (bound := number(other)) is not None:
                    value, bounds[name] = operand, bound
                    break
    return value, bounds["max"], bounds["min"]
