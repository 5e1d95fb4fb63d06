"""A scan in nested loops, as a function that JAX can differentiate."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxops._base import compat
from jaxops._base.dtypes import standard_promotion
from jaxops._lean.graph.derivative import Function
from jaxops._lean.loops.nest import Nest, kept_by
from jaxops._lean.loops.ways import Way
from jaxops.vjp.core.forward_mode import tangents_of


class NestedScan:
    """``function`` gives the scan's results. Only a ``Derivative`` may differentiate it.

    Args:
        differentiable: the positions of the results that have a derivative.
        read: those of the results that the program reads.
    """

    def __init__(self, way: Way, differentiable: Sequence[int], read: Sequence[int]) -> None:
        self._way, self._differentiable, self._read = way, differentiable, read
        self._iteration = iteration = way.iteration
        # The residuals stand for these values of the body: operands, states and the tail's stacks.
        self._kept = (
            [*iteration.constants, *iteration.slices],
            kept_by(way.split, iteration.whole),
            way.iterations[-1].whole.stacked if way.split.tail else [],
        )
        function = jax.custom_jvp(lambda *operands: self._forward(operands)[0])
        function.defjvp(self._jvp, symbolic_zeros=True)
        self.function: Function = function

    @contextlib.contextmanager
    def _nests(self, operands: Sequence[Any]) -> Iterator[tuple[Nest, Nest]]:
        """For the nested loops, and for the tail."""
        context = self._iteration.loop.equation.ctx.manager
        with context, standard_promotion(), compat.without_scan3():
            nests = [Nest(each, self._way.split, operands) for each in self._way.iterations]
            yield nests[0], nests[-1]

    def _forward(self, operands: Sequence[Any]) -> tuple[list[Any], list[list[Any]]]:
        with self._nests(operands) as (nest, rest):
            outputs, states, tail = nest.forward(self._read, self._way.offload, rest)
        carries = self._iteration.positions
        return outputs, [[*operands[: carries.start], *operands[carries.stop :]], states, tail]

    def _jvp(self, operands: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        outputs, kept = self._forward(operands)
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        positions = [*moving]  # JAX's leak checker objects if a rule holds the tracers.
        residuals, structure = jax.tree.flatten(kept)
        # A packed mask or a stack on the host is a pytree, so a value may be several residuals.
        pairs = (p for each in zip(self._kept, kept, strict=True) for p in zip(*each, strict=True))
        owners = [value for value, array in pairs for _ in jax.tree.leaves(array)]

        def pullback(residuals: Any, cotangents: Any, **_: Any) -> dict[str, Any]:
            return self._pullback(jax.tree.unflatten(structure, residuals), cotangents)

        def needs(used: Sequence[bool]) -> list[bool]:
            given, read = tuple(compress(self._differentiable, used)), set()
            for iteration in self._way.iterations:
                reversal = iteration.reversal(given)
                graphs = iteration.hoisted, reversal.saving, reversal.backward
                read |= {value for graph in graphs for value in graph.inputs}
            reached = iteration.joint.reached(reversal.given)
            reached.update(iteration.positions[index] for index in reversal.carried)
            return [owner in read for owner in owners] + [index in reached for index in positions]

        pushed = tangents_of(outputs, self._differentiable, pullback, residuals, moving, needs)
        return outputs, pushed

    def _pullback(self, kept: Sequence[Sequence[Any]], cotangents: Sequence[Any]) -> dict[str, Any]:
        pairs = zip(self._differentiable, cotangents, strict=True)
        given = {index: cotangent for index, cotangent in pairs if cotangent is not None}
        operands, states, tail = (
            dict(zip(values, arrays, strict=True))
            for values, arrays in zip(self._kept, kept, strict=True)
        )
        inputs = self._iteration.joint.forward.inputs
        with self._nests([*map(operands.get, inputs)]) as (nest, rest):
            found = nest.backward(states, tail, given, rest)
        return {str(index): gradient for index, gradient in found.items()}
