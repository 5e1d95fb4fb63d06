"""The derivative of one step, as JAX gives it: a forward graph, and one for each backward pass."""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from jax.interpreters import ad
from jax.interpreters.partial_eval import dce_jaxpr

from jaxops._base import compat
from jaxops._base.options import preferences
from jaxops._lean.graph.graph import Graph, Step, Value
from jaxops._lean.graph.jaxprs import bind, traced
from jaxops._lean.graph.sharding import laid_out

Function = Callable[..., Sequence[Any]]


class Backward(NamedTuple):
    """The backward pass for the cotangents of some outputs.

    Attributes:
        graph: to the gradients.
        argnums: the argument of each gradient. Any other's is a symbolic zero, since a real one
            would make NaN of an infinite slope further back.
    """

    graph: Graph
    argnums: tuple[int, ...]


class Derivative:
    """``function``, differentiated as by ``jax.vjp``. It takes and gives values like ``step``'s.

    Attributes:
        forward: computes the outputs, then the residuals that JAX would save.
        differentiable_outputs: the positions of the outputs that have a derivative.
        backward: gives the ``Backward`` for some of those. It takes the residuals, then their
            cotangents.
        reached: gives the arguments on whose tangents some of those depend.
    """

    def __init__(self, function: Function, step: Step, argnums: Sequence[int], mesh: Any) -> None:
        def linearized(*arguments: Any) -> list[Any]:
            def of_differentiated(*differentiated: Any) -> list[Any]:
                given = dict(zip(argnums, differentiated, strict=True))
                return [*function(*(given.get(*pair) for pair in enumerate(arguments)))]

            outputs, is_zero, self._linear, residuals = compat.linearize_for_vjp(
                of_differentiated, tuple(arguments[index] for index in argnums)
            )
            self.differentiable_outputs = tuple(i for i, zero in enumerate(is_zero) if not zero)
            return [*outputs, *residuals]

        self._step, self._argnums, self._mesh = step, argnums, mesh
        self.forward = traced_like(linearized, step.inputs, step.outputs, mesh)
        self._residuals = self.forward.outputs[len(step.outputs) :]
        self._live = functools.cache(self._without_dead_code)
        self.backward = functools.cache(self._backward)

    @property
    def has_backward_effects(self) -> bool:
        return bool(self._linear.effects)

    def reached(self, given: tuple[int, ...]) -> list[int]:
        return [*itertools.compress(self._argnums, self._live(given)[1][len(self._residuals) :])]

    def _without_dead_code(self, given: tuple[int, ...]) -> tuple[Any, list[bool]]:
        # A scan makes up a cotangent of 0 for each carry, unless the carry is removed as dead code.
        return dce_jaxpr(self._linear, [index in given for index in self.differentiable_outputs])

    def _backward(self, given: tuple[int, ...]) -> Backward:
        (linear, used), count = self._live(given), len(self._residuals)
        argnums: list[int] = []

        def transposed(*arrays: Any) -> list[Any]:
            residuals = [*itertools.compress(arrays[:count], used)]
            unknowns = [ad.UndefinedPrimal(v.aval) for v in linear.invars[len(residuals) :]]
            found = compat.backward_pass(linear, True, (), residuals + unknowns, [*arrays[count:]])
            pairs = zip(self.reached(given), found[len(residuals) :], strict=True)
            gradients = {index: g for index, g in pairs if not isinstance(g, ad.Zero | None)}
            argnums.extend(gradients)
            return [*gradients.values()]

        inputs = [*self._residuals, *(cotangent_of(self.forward.outputs[i]) for i in given)]
        graph = traced_like(transposed, inputs, (self._step.inputs[i] for i in argnums), self._mesh)
        return Backward(graph, tuple(argnums))


def traced_like(
    function: Function, inputs: Sequence[Value], outputs: Iterable[Value], mesh: Any
) -> Graph:
    """Its graph, laid out like these values. The ``outputs`` are read only after the trace."""
    graph = traced(function, inputs)
    pairs = zip((*graph.inputs, *graph.outputs), (*inputs, *outputs), strict=False)
    return laid_out(graph, mesh, {value: like.layout for value, like in pairs})


def cotangent_of(value: Value) -> Value:
    return Value.of(value.aval.to_ct_aval(), value.layout)


class Derivatives:
    """Differentiates each distinct step once, so that a model's layers share the work."""

    def __init__(self, mesh: Any) -> None:
        self.mesh = mesh
        self._known: dict[Hashable, Any] = {}

    def of(self, step: Step, argnums: tuple[int, ...], function: Function | None) -> Derivative:
        """With a ``function``, it runs in the place of the step's primitive."""
        operation = step.operation
        types = tuple([(value.aval, value.layout) for value in (*step.inputs, *step.outputs)])
        key = operation.signature, operation.preferences.within(preferences()), types, argnums
        if key not in self._known:
            # Each step that shares the result puts its own lines and scopes around it.
            unplaced = Step(operation._replace(source=None), step.inputs, ())
            function = function or functools.partial(bind, unplaced)
            self._known[key] = Derivative(function, step, argnums, self.mesh)
        return self._known[key]

    def addition(self, first: Value, second: Value) -> Graph:
        """The sum of two cotangents of one value."""
        key = first.aval, second.aval, first.layout
        if key not in self._known:
            graph = traced(ad.add_tangents, [first, second])
            self._known[key] = laid_out(graph, self.mesh, {graph.inputs[0]: first.layout})
        return self._known[key]
