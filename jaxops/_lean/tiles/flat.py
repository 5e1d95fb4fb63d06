"""An area's steps as plain primitives, since a custom rule holds only for its own shapes."""

from collections.abc import Iterable, Sequence

from jax import lax

from jaxops._lean.graph.graph import Graph, Step, Value, pruned
from jaxops._lean.graph.jaxprs import from_jaxpr, traced

_PLATFORMS = {"cpu", "cuda", "rocm", "tpu"}


class Flat:
    """Copies steps with their calls inlined. ``values`` gives the copy of each value so far."""

    def __init__(self, values: dict[Value, Value] | None = None) -> None:
        self.values = dict(values or {})
        self.steps: list[Step] = []

    def of(self, values: Iterable[Value]) -> list[Value]:
        return [self.values.get(value, value) for value in values]

    def add(self, steps: Iterable[Step], caller: Step | None = None) -> "Flat":
        for step in steps:
            results = self._results(step, self.of(step.inputs), caller)
            self.values.update(zip(step.outputs, results, strict=True))
        return self

    def _results(self, step: Step, operands: Sequence[Value], caller: Step | None) -> list[Value]:
        origin = caller or step.origin
        if step.rule.is_barrier and len(operands) > 1:
            # One barrier would have a tile's rows wait for a total over all tiles.
            barriers = (traced(lax.optimization_barrier, [value]) for value in operands)
            pairs = zip(barriers, operands, strict=True)
            return [self._copy(graph.steps[0], [v], [v], origin)[0] for graph, v in pairs]
        if (body := _inlined_body(step)) is None:
            return self._copy(step, operands, step.outputs, origin)
        taken = operands[len(operands) - len(body.inputs) :]
        inner = Flat(dict(zip(body.inputs, taken, strict=True))).add(body.steps, origin)
        self.steps += inner.steps
        return inner.of(body.outputs)

    def _copy(
        self, step: Step, operands: Sequence[Value], like: Sequence[Value], origin: Step | None
    ) -> list[Value]:
        operation = step.operation
        if step.bodies:
            operation = operation._replace(bodies=tuple(_flat(b, origin) for b in step.bodies))
        self.steps.append(Step.making(operation, operands, like, origin))
        return [*self.steps[-1].outputs]


def _flat(body: Graph, origin: Step | None) -> Graph:
    flat = Flat().add(body.steps, origin)
    return pruned(Graph(body.inputs, flat.steps, flat.of(body.outputs)))


def _inlined_body(step: Step) -> Graph | None:
    rule = step.rule
    if rule.definition:
        return from_jaxpr(step.params[rule.definition])
    if rule.is_call and not rule.plans_bodies:
        return step.bodies[0]
    # The branches of our ops are all equal, and some of JAX's are only for its kernels.
    *named, last = step.params.get("branches_platforms") or [()]
    if last is None and (_PLATFORMS.isdisjoint(sum(named, ())) or step.is_in_our_op):
        return step.bodies[-1]
    return None
