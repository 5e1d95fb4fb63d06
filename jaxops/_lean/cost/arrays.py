"""A schedule as XLA's fusion sees it: calls inlined, and no duplicate, alias or dead step."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from jaxops._lean.cost.target import Target
from jaxops._lean.graph import axes
from jaxops._lean.graph.graph import Graph, Operation, Step, Value
from jaxops._lean.graph.rules import RULES, Kind, Rule
from jaxops._lean.graph.sharding import as_multiplied

_COPY = Operation("transpose", RULES["transpose"], Kind.VIEW)
_SLICE = Operation("dynamic_slice", RULES["dynamic_slice"], Kind.VIEW)
_NO_RULE = Rule()
_GATHER = Operation("all_gather", _NO_RULE, Kind.OPAQUE)


@dataclass(eq=False, slots=True, repr=False)
class Array:
    """One result of a step, or else an input. Those of one step have the same ``position``."""

    value: Value
    step: Step | None = None
    operands: Sequence["Array"] = ()
    position: int = 0
    kind: Kind = Kind.OPAQUE
    rule: Rule = _NO_RULE
    call: Step | None = None  # This is the outermost call whose body makes it.
    is_barrier: bool = False  # It is its one operand, in the same buffer, as a barrier gives it.


_Operand = Array | Value  # A constant stays a value.
Users = dict[Array, list[Array]]


def flattened(graph: Graph, target: Target) -> tuple[Users, set[Array]]:
    """The arrays that the outputs need, from the last, each with its users. Then those outputs."""
    flattening = _Flattening(target)
    outputs = flattening.add(graph, [Array(value) for value in graph.inputs])
    results = {array for array in outputs if isinstance(array, Array)}
    pending: Users = {result: [] for result in results}
    users: Users = {}
    running: set[int] = set()  # These are the positions of the steps that are needed.
    for array in reversed(flattening.arrays):
        # A loop needs its carries, even if only its stacks are read.
        if array in pending or (array.position in running and _is_carry(array)):
            users[array] = pending.get(array, [])
            running.add(array.position)
            for operand in array.operands:
                pending.setdefault(operand, []).append(array)
    return users, results


def is_stacked(array: Array) -> bool:
    if array.step is None or not array.rule.is_loop:
        return False
    each = array.step.bodies[0].outputs[array.step.outputs.index(array.value)]
    return len(each.shape) < len(array.value.shape)


def _is_carry(array: Array) -> bool:
    return array.rule.is_loop and not is_stacked(array)


class _Flattening:
    def __init__(self, target: Target) -> None:
        self.arrays: list[Array] = []
        self._target = target
        self._known: dict[Hashable, list[Array]] = {}

    def add(
        self, graph: Graph, inputs: Sequence[_Operand], call: Step | None = None
    ) -> list[_Operand]:
        arrays = dict(zip(graph.inputs, inputs, strict=True))
        for step in graph.steps:
            operands, rule = [arrays.get(v, v) for v in step.inputs], step.operation.rule
            results: Sequence[_Operand]
            if rule.bodies and (body := self._inlined_body(step)):
                # The backward pass of a jax.checkpoint starts with a barrier.
                if step.params.get("differentiated") and step.params["prevent_cse"]:
                    operands = self._through_barrier(step, operands)
                results = self.add(body, operands[len(operands) - len(body.inputs) :], call or step)
            elif rule.is_barrier:
                results = self._through_barrier(step, operands)
            elif (rule.is_alias or rule.is_cast or rule.is_transpose) and _moves_nothing(step):
                results = operands
            else:
                results = self._computed(step, operands, call)
            arrays.update(zip(step.outputs, results, strict=True))
        return [arrays.get(value, value) for value in graph.outputs]

    def _inlined_body(self, step: Step) -> Graph | None:
        """That of a call, or the target's branch of a ``platform_dependent``."""
        if step.rule.is_call:
            return step.bodies[0]
        name = "cuda" if self._target.is_gpu else "cpu"
        branches = zip(step.params.get("branches_platforms") or (), step.bodies, strict=False)
        return next((body for names, body in branches if names is None or name in names), None)

    def _through_barrier(self, step: Step, operands: list[_Operand]) -> list[_Operand]:
        position, results = len(self.arrays), []
        for operand in operands:
            if isinstance(operand, Array):
                operand = Array(operand.value, step, [operand], position, is_barrier=True)
                self.arrays.append(operand)
            results.append(operand)
        return results

    def _computed(self, step: Step, operands: list[_Operand], call: Step | None) -> list[Array]:
        if step.operation.rule.is_sum:
            step, operands = _with_scatter_folded(step, operands)
        operation = step.operation
        key = operation.signature or operation.name, *operands
        if (found := self._known.get(key)) is None:
            if operation.rule.flops:
                operands = [self._readable(step, *each, call) for each in enumerate(operands)]
            read = [each for each in dict.fromkeys(operands) if isinstance(each, Array)]
            shared = step, read, len(self.arrays), operation.kind, operation.rule, call
            found = self._known[key] = [Array(value, *shared) for value in step.outputs]
            self.arrays += found
        return found

    def _readable(
        self, product: Step, index: int, operand: _Operand, call: Step | None
    ) -> _Operand:
        """XLA gathers or copies an operand that a product cannot read as it lies."""
        if isinstance(operand, Value):
            return operand
        target, rearranged = self._target, product.rule.rearranged
        given = product.inputs[index]
        if target.is_partitioned and (held := as_multiplied(product)[index]) is not given:
            gather = Step.making(_GATHER, [operand.value], [held])
            (operand,) = self._computed(gather, [operand], call or product)
        if target.copies_to_rearrange and rearranged and index in rearranged(product.equation):
            copy = Step(_COPY, [operand.value], [operand.value])
            (operand,) = self._computed(copy, [operand], call or product)
        return operand


def _with_scatter_folded(step: Step, operands: list[_Operand]) -> tuple[Step, list[_Operand]]:
    """A scatter into zeros that is added to an array becomes a scatter into that array."""
    for scattered, other in (operands, operands[::-1]):
        if isinstance(scattered, Array) and scattered.step and scattered.rule.is_update:
            zeros, *rest = scattered.operands or [scattered]
            if zeros.step and not zeros.operands and scattered.rule.labels is axes.scatter:
                return scattered.step, [other, *rest]
    return step, operands


def as_loop_body(loop: Step) -> Graph:
    """Its body, with the steps that slice the stacked operands and write each result in place."""
    (body,) = loop.bodies
    pairs = zip(loop.operands_of(body), body.inputs, strict=True)
    inputs = {inner: outer.copy() if outer.size > inner.size else inner for outer, inner in pairs}
    slices = [Step(_SLICE, [whole], [part]) for part, whole in inputs.items() if whole is not part]
    # An update of a carry, or an inner loop that carries it on, needs no buffer of its own.
    results = [*zip(loop.outputs, body.outputs, strict=True)]
    in_place = [v for outer, v in results if outer.size == v.size and _continues_an_input(v)]
    writes = [Step.making(_SLICE, [v], [v]) for v in body.outputs if v not in in_place]
    outputs = [*in_place, *(write.outputs[0] for write in writes)]
    return Graph([*inputs.values()], [*slices, *body.steps, *writes], outputs)


def _continues_an_input(value: Value) -> bool:
    """Whether its step works in the buffer of an input of the same size."""
    if (step := value.step) is None:
        return False
    if step.rule.is_update:
        return step.inputs[0].step is None
    has_its_size = any(each.step is None and each.size == value.size for each in step.inputs)
    if has_its_size and step.rule.is_call:
        return _continues_an_input(step.bodies[0].outputs[step.outputs.index(value)])
    return has_its_size and step.rule.is_loop


def _moves_nothing(step: Step) -> bool:
    """A reshape does not, and XLA folds a transpose into the product beside it."""
    (before,), (after,), rule = step.inputs, step.outputs, step.rule
    if rule.is_transpose:
        return len(before.shape) == 2 or (before.step is not None and before.step.flops > 0)
    if rule.is_cast:
        return before.aval.dtype == after.aval.dtype
    return before.bytes == after.bytes
