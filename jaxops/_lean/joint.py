"""The forward and the backward pass of a function, as two graphs that share their values."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.interpreters import ad
from jax.interpreters.partial_eval import dce_jaxpr

from jaxops._base import compat
from jaxops._lean.graph import Graph, Value, from_jaxpr, pruned


class Backward(NamedTuple):
    """The backward pass for the cotangents of some outputs.

    Attributes:
        graph: from those cotangents to the gradients.
        argnums: the argument of each gradient. Any other's is a symbolic zero, since a real one
            would make NaN of an infinite slope further back.
        reached: the arguments on whose tangents those outputs depend.
    """

    graph: Graph
    argnums: tuple[int, ...]
    reached: frozenset[int]


class Joint:
    """``function``, differentiated as by ``jax.vjp`` with respect to the arguments at ``moving``.

    Attributes:
        forward: computes ``outputs``, then the ``residuals`` that JAX would save.
        floats: the positions of the outputs that have a derivative.
        backward: gives the ``Backward`` for a tuple of positions among ``floats``.
        whole_backward: its graph for all of them.
    """

    def __init__(
        self, function: Callable[..., list[Any]], types: Sequence[Any], moving: Sequence[int]
    ) -> None:
        def linearized(*arguments: Any) -> list[Any]:
            def of_moving(*moved: Any) -> list[Any]:
                given = dict(zip(moving, moved, strict=True))
                return function(*(given.get(*pair) for pair in enumerate(arguments)))

            outputs, is_zero, self._linear, residuals = compat.linearize_for_vjp(
                of_moving, tuple(arguments[index] for index in moving)
            )
            self.floats = tuple(index for index, zero in enumerate(is_zero) if not zero)
            self._output_count = len(outputs)
            return [*outputs, *residuals]

        self.forward = from_jaxpr(jax.make_jaxpr(linearized)(*types))
        self.outputs = self.forward.outputs[: self._output_count]
        self.residuals = self.forward.outputs[self._output_count :]
        self._moving = moving
        self.backward = functools.cache(self._backward)
        self.whole_backward = self.backward(self.floats).graph

    def _backward(self, given: tuple[int, ...]) -> Backward:
        # A scan makes up a cotangent of 0 for each carry, unless the carry is removed as dead code.
        linear, used = dce_jaxpr(self._linear, [index in given for index in self.floats])
        residuals = [*itertools.compress(self.residuals, used)]
        reached = [*itertools.compress(self._moving, used[len(self.residuals) :])]
        unknowns = [ad.UndefinedPrimal(tangent.aval) for tangent in linear.invars[len(residuals) :]]
        argnums: list[int] = []

        def transposed(residuals: list[Any], cotangents: list[Any]) -> list[Any]:
            found = compat.backward_pass(linear, True, (), [*residuals, *unknowns], cotangents)
            pairs = zip(reached, found[len(residuals) :], strict=True)
            gradients = {index: g for index, g in pairs if not isinstance(g, ad.Zero | None)}
            argnums.extend(gradients)
            return [*gradients.values()]

        cotangents = [Value(self.outputs[index].aval.to_ct_aval()) for index in given]
        types = [[value.aval for value in values] for values in (residuals, cotangents)]
        graph = from_jaxpr(jax.make_jaxpr(transposed)(*types), [*residuals, *cotangents])
        graph = pruned(Graph(cotangents, graph.steps, graph.outputs))
        return Backward(graph, tuple(argnums), frozenset(reached))
