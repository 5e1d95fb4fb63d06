"""Whether gradients for a cotangent of 1 can be scaled afterwards.

JAX's own are linear in the cotangent, but a custom rule need not be: one may clip it.
"""

import enum
import math
from collections.abc import Sequence

import jax.numpy as jnp

from jaxops._lean.graph.constants import number
from jaxops._lean.graph.graph import Graph, Step, Value
from jaxops._lean.graph.jaxprs import carries
from jaxops._lean.graph.rules import Linear


class _Form(enum.Enum):
    ZERO = enum.auto()  # NaN counts too, as no scale changes it.
    KNOWN = enum.auto()  # It does not depend on the cotangent.
    LINEAR = enum.auto()
    OTHER = enum.auto()


def scales_with(backward: Graph) -> bool:
    """Whether its outputs are linear in its inputs, and no step needs a loss scale on the way."""
    return {*_forms(backward, [_Form.LINEAR] * len(backward.inputs))} <= {_Form.ZERO, _Form.LINEAR}


def _forms(graph: Graph, given: Sequence[_Form]) -> list[_Form]:
    forms = dict(zip(graph.inputs, given, strict=True))

    def form_of(value: Value) -> _Form:
        form = forms.get(value, _Form.KNOWN)
        constant = number(value) if form is not _Form.LINEAR else None
        is_unscaled = constant is not None and (constant == 0 or math.isnan(constant))
        return _Form.ZERO if is_unscaled else form

    for step in graph.steps:
        if {_Form.KNOWN, None}.issuperset(map(forms.get, step.inputs)):
            continue
        operands = [*map(form_of, step.inputs)]
        found = _through_bodies(step, operands) if step.bodies else _through(step, operands)
        forms.update(zip(step.outputs, found, strict=True))
    return [*map(form_of, graph.outputs)]


def _through(step: Step, operands: Sequence[_Form]) -> list[_Form]:
    if _Form.OTHER in operands:
        form = _Form.OTHER
    elif _Form.LINEAR not in operands:
        form = _Form.KNOWN
    elif _is_linear(step, operands) and all(map(_has_a_wide_range, step.outputs)):
        form = _Form.LINEAR
    else:
        form = _Form.OTHER
    return [form] * len(step.outputs)


def _is_linear(step: Step, operands: Sequence[_Form]) -> bool:
    linear, count = step.rule.linear, operands.count(_Form.LINEAR)
    if linear is Linear.JOINTLY:
        floats = (f for v, f in zip(step.inputs, operands, strict=True) if v.has_dtype(jnp.inexact))
        return _Form.KNOWN not in floats
    return count == 1 and (
        linear is Linear.IN_EACH or (linear is Linear.IN_FIRST and operands[0] is _Form.LINEAR)
    )


def _has_a_wide_range(value: Value) -> bool:
    """In float16 a gradient is in range only with the user's loss scale, which comes later."""
    return value.has_dtype(jnp.inexact) and jnp.finfo(value.aval.dtype).nexp >= 8


def _through_bodies(step: Step, operands: Sequence[_Form]) -> list[_Form]:
    given = [*operands[len(operands) - len(step.bodies[0].inputs) :]]
    if step.name == "while" or _Form.OTHER in operands:
        return [_Form.OTHER] * len(step.outputs)
    while True:
        results = [*map(_either, *(_forms(body, given) for body in step.bodies))]
        before = given.copy()
        for index, form in zip(carries(step), results, strict=False):
            given[index] = _either(given[index], form)
        if given == before:
            return results


def _either(*forms: _Form) -> _Form:
    found = set(forms) - {_Form.ZERO}
    return _Form.OTHER if len(found) > 1 else next(iter(found), _Form.ZERO)
