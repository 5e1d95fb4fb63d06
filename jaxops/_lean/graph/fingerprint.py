"""A key that is equal for two lists of steps only if they compute the same."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr

from jaxops._base import compat
from jaxops._lean.graph.graph import Graph, Step, Value
from jaxops._lean.graph.jaxprs import from_jaxpr


def fingerprint(
    steps: Sequence[Step], outputs: Sequence[Value], inputs: Sequence[Value]
) -> Hashable:
    """The rules of a custom derivative are left out, as nothing can compare them."""
    numbers = {value: number for number, value in enumerate(inputs)}

    def named(value: Value) -> Hashable:
        if value not in numbers and value.constant is not None:
            return value.aval, _contents(value.constant)
        return numbers.setdefault(value, len(numbers)), value.aval, value.layout

    described = [(_action(s), *map(named, s.inputs), *map(named, s.outputs)) for s in steps]
    return *map(named, inputs), *described, *map(named, outputs)


def _of_graph(graph: Graph) -> Hashable:
    return fingerprint(graph.steps, graph.outputs, graph.inputs)


def _action(step: Step) -> Hashable:
    if step.rule.is_custom:
        settings = tuple(map(_of_graph, step.bodies))
    else:
        settings = tuple((name, _setting(value)) for name, value in step.params.items())
    return step.equation.primitive, step.equation.ctx, step.operation.preferences, settings


def _setting(value: Any) -> Hashable:
    if isinstance(value, (Jaxpr, compat.ClosedJaxpr)):
        return _of_graph(from_jaxpr(value))
    if type(value) is tuple:
        return tuple(map(_setting, value))
    # As text, NaN is equal to itself and 0.0 differs from -0.0.
    return repr(value) if isinstance(value, float) else value


def _contents(constant: Any) -> Hashable:
    """JAX's arrays cannot change, so each is known by itself. NumPy's can."""
    return (
        _Identity(constant) if isinstance(constant, jax.Array) else np.asarray(constant).tobytes()
    )


class _Identity:
    def __init__(self, thing: Any) -> None:
        self._thing = thing

    def __hash__(self) -> int:
        return id(self._thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other._thing is self._thing
