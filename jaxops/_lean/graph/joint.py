"""The forward and the backward pass of a function, as two graphs that share their values.

They are spliced together from the derivatives of single steps. So trying an option in a step's
place takes no new trace of the whole function.
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxops._lean.graph import chains
from jaxops._lean.graph.derivative import Backward, Derivative, Derivatives, Function, cotangent_of
from jaxops._lean.graph.fingerprint import fingerprint
from jaxops._lean.graph.graph import Graph, Step, Value, inlined, pruned


@dataclass(frozen=True, eq=False)
class Substitute:
    """``step`` gives the results of other steps, by calling ``function`` and not a primitive."""

    step: Step
    function: Function


class _Record(NamedTuple):
    step: Step
    derivative: Derivative
    residuals: Sequence[Value]


class Joint:
    """``graph``, differentiated as by ``jax.vjp`` with respect to the inputs at ``argnums``.

    Args:
        rewrite: changes the forward graph of each step's derivative.

    Attributes:
        forward: computes ``outputs``, then the ``residuals`` that JAX would save.
        differentiable_outputs: the positions of the outputs that have a derivative.
        with_tangents: the values of ``graph`` that have one.
        backward: gives the ``Backward`` for some of those outputs. It takes their cotangents, and
            reads values of ``forward``.
        whole_backward: its graph for all of them.
    """

    def __init__(
        self,
        graph: Graph,
        argnums: tuple[int, ...],
        derivatives: Derivatives,
        substitutes: Iterable[Substitute] = (),
        rewrite: Callable[[Graph], Graph] = lambda graph: graph,
    ) -> None:
        functions = {each.step: each.function for each in substitutes}
        graph = substituted(graph, [*functions])
        self.argnums, self.graph, self.derivatives = argnums, graph, derivatives
        self.with_tangents = {graph.inputs[index] for index in argnums}
        self._records: list[_Record] = []
        values, steps = {value: value for value in graph.inputs}, []
        for step in graph.steps:
            operands = [values.get(value, value) for value in step.inputs]
            differentiated = tuple(
                [i for i, v in enumerate(step.inputs) if v in self.with_tangents]
            )
            if differentiated or step in functions:
                derivative = derivatives.of(step, differentiated, functions.get(step))
                added, results = inlined(rewrite(derivative.forward), operands, step)
                residuals = results[len(step.outputs) :]
                self._records.append(_Record(step, derivative, residuals))
                self.with_tangents.update(
                    step.outputs[i] for i in derivative.differentiable_outputs
                )
            else:
                added = [Step.making(step.operation, operands, step.outputs, step)]
                results = [*added[0].outputs]
            steps += added
            values.update(zip(step.outputs, results, strict=False))

        self.outputs = [values.get(value, value) for value in graph.outputs]
        self.differentiable_outputs = tuple(
            index for index, value in enumerate(graph.outputs) if value in self.with_tangents
        )
        self.backward = functools.cache(self._backward)
        self.whole_backward = self.backward(self.differentiable_outputs).graph
        self.residuals = read_by(self.whole_backward)
        self.forward = pruned(Graph(graph.inputs, steps, [*self.outputs, *self.residuals]))

    @property
    def flops(self) -> int:
        return sum(step.flops for step in (*self.forward.steps, *self.whole_backward.steps))

    @property
    def size(self) -> int:
        """The number of steps in both passes. A body's are not counted."""
        return max(len(self.forward.steps) + len(self.whole_backward.steps), 1)

    @functools.cached_property
    def links(self) -> list[chains.Link]:
        """Those of the long chains in ``graph``."""
        return chains.links(self.graph, self.residuals)

    @functools.cached_property
    def link_of(self) -> dict[Step | None, int]:
        """For each step of ``graph`` that is in one of the ``links``, the number of that."""
        return {step: number for number, link in enumerate(self.links) for step in link}

    @property
    def fingerprint(self) -> Hashable:
        """Both passes are compared, as a difference may show only in a custom derivative."""
        forward, backward = self.forward, self.whole_backward
        inputs, outputs = [*forward.inputs, *backward.inputs], [*self.outputs, *backward.outputs]
        key = fingerprint([*forward.steps, *backward.steps], outputs, inputs)
        return key, self.argnums, self.differentiable_outputs

    def reached(self, given: Sequence[int]) -> set[int]:
        """The arguments on whose tangents the outputs at ``given`` depend."""
        found = {self.graph.outputs[index] for index in given}
        for step, derivative, _ in reversed(self._records):
            if used := tuple(i for i, value in enumerate(step.outputs) if value in found):
                found.update(step.inputs[index] for index in derivative.reached(used))
        return {index for index in self.argnums if self.graph.inputs[index] in found}

    def _backward(self, given: tuple[int, ...]) -> Backward:
        steps: list[Step] = []
        cotangents: dict[Value, Value] = {}

        def accumulate(value: Value, term: Value, origin: Step | None) -> None:
            if value in cotangents:
                terms = cotangents[value], term
                added, (term,) = inlined(self.derivatives.addition(*terms), terms, origin)
                steps.extend(added)
            cotangents[value] = term

        inputs = [cotangent_of(self.outputs[index]) for index in given]
        for index, cotangent in zip(given, inputs, strict=True):
            accumulate(self.graph.outputs[index], cotangent, None)
        for step, derivative, residuals in reversed(self._records):
            used = tuple([i for i, value in enumerate(step.outputs) if value in cotangents])
            if used or derivative.has_backward_effects:
                graph, argnums = derivative.backward(used)
                operands = [*residuals, *(cotangents[step.outputs[index]] for index in used)]
                added, gradients = inlined(graph, operands, step)
                steps += added
                for index, gradient in zip(argnums, gradients, strict=True):
                    accumulate(step.inputs[index], gradient, step)
        argnums = tuple(i for i in self.argnums if self.graph.inputs[i] in cotangents)
        gradients = [cotangents[self.graph.inputs[index]] for index in argnums]
        return Backward(pruned(Graph(inputs, steps, gradients)), argnums)


def substituted(graph: Graph, new: Sequence[Step]) -> Graph:
    """With the ``new`` steps as the makers of their results, and the steps in a valid order."""
    if not new:
        return pruned(graph)
    makers = {value: step for step in new for value in step.outputs}
    kept = (step for step in graph.steps if makers.keys().isdisjoint(step.outputs))
    makers |= {value: step for step in [*kept] for value in step.outputs}
    steps: dict[Step, None] = {}
    for old in graph.steps:
        pending = [makers[v] for v in old.outputs if v in makers] if old.outputs else [old]
        while pending:
            needed = (makers.get(value) for value in pending[-1].inputs)
            if missing := [step for step in needed if step is not None and step not in steps]:
                pending += missing
            else:
                steps[pending.pop()] = None
    return pruned(Graph(graph.inputs, [*steps], graph.outputs))


def read_by(backward: Graph) -> list[Value]:
    """The values of the forward pass that a backward pass reads."""
    own = {*backward.inputs, *(value for step in backward.steps for value in step.outputs)}
    read = [*(value for step in backward.steps for value in step.inputs), *backward.outputs]
    return [value for value in dict.fromkeys(read) if value not in own and value.constant is None]
