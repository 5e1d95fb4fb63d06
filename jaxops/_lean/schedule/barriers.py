"""Where the barriers go."""

import collections
from collections.abc import Collection, Iterator, Sequence

from jaxops._lean.cost.target import Target
from jaxops._lean.graph.graph import Step, Value, readers
from jaxops._lean.graph.joint import Joint
from jaxops._lean.graph.rules import Kind
from jaxops._lean.schedule.steps import barrier

Waiting = dict[Value | None, dict[Value, None]]  # By anchor, the saved values that wait for it.


def in_backward(
    steps: Sequence[Step],
    inputs: Sequence[Value],
    waiting: Waiting,
    early: set[Value],
    target: Target,
) -> Iterator[Step]:
    """Each repeat waits for its anchor, and the next layer for the ``early`` weight gradients.

    On a mesh a gradient is due one barrier later, so that its sum across devices can overlap work.
    """
    pending: dict[Value, Step] = {}  # These are such gradients, with the steps that made them.
    put_off: set[Step] = set()

    def after(anchors: Sequence[Value]) -> Iterator[Step]:
        for anchor in anchors:
            if held := waiting.get(anchor):
                due = [v for v in pending if pending[v] in put_off or not target.is_partitioned]
                yield barrier([*dict.fromkeys([anchor, *held, *due])])
                for value in due:
                    del pending[value]
                put_off.update(pending.values())

    if waiting.get(None):
        yield barrier([*waiting[None]])
    yield from after(inputs)
    for step in steps:
        # A layer's two gradients share a cotangent. The weight's goes first, to free its repeat.
        if step.flops and not target.is_partitioned:
            products = [each for each in pending.values() if each.flops]
            if shared := [v for v in step.inputs if any(v in each.inputs for each in products)]:
                yield barrier([shared[0], *pending])
                pending.clear()
        yield step
        # XLA drops from a barrier what nothing reads after it, so it must get the latest form.
        if step.kind is Kind.VIEW and step.inputs and step.inputs[0] in pending:
            pending.update(dict.fromkeys(step.outputs, pending.pop(step.inputs[0])))
        pending.update({value: step for value in step.outputs if value in early})
        yield from after(step.outputs)


def before_products(
    steps: Sequence[Step], saved: Collection[Value], target: Target
) -> Iterator[Step]:
    """Has each of ``saved`` made before the next product, and not late from larger arrays."""
    pending: list[Value] = []
    for step in steps:
        if pending and step.kind >= Kind.PRODUCT and step.inputs:
            yield barrier([*dict.fromkeys([largest_operand(step), *pending])])
            pending = []
        yield step
        pending += [v for v in step.outputs if v in saved and v.size >= target.small // 8]


def largest_operand(step: Step) -> Value:
    """A barrier on it holds ``step`` back. One that is computed is better than a weight."""
    return max(step.inputs, key=lambda value: (value.step is not None, value.size))


def after_the_loss(joint: Joint, read_first: Collection[Value], target: Target) -> Iterator[Step]:
    """Has the loss and its metrics finish with an array before the backward pass starts on it.

    Otherwise XLA may take them last, and cannot write the logits' gradient over the logits.
    """
    large = [value for value in read_first if value.step and value.size >= target.small]
    # A second derivative would send real zeros from a barrier to the other outputs that have one.
    others = joint.differentiable_outputs[1:]
    outputs = (value for index, value in enumerate(joint.outputs) if index not in others)
    small = [value for value in outputs if value.step and value.size < target.small]
    if large and small:
        yield barrier([*dict.fromkeys([*small, *large])])


def before_sums(steps: Sequence[Step], target: Target) -> Iterator[Step]:
    """Stores what a long formula hands to a reduction, as a last activation does to a loss.

    XLA's CPU library would take in the formula, and want each of its constants as a full array.
    """
    reads = readers(steps)
    constants: collections.Counter[Value] = collections.Counter()
    for step in steps:
        count = sum(constants[v] + (v.constant is not None) for v in step.inputs)
        if step.kind is Kind.REDUCTION and count > 1 and step.inputs[0].size >= target.small:
            yield barrier(step.inputs[:1])
        elif step.is_fusible and count:
            constants.update({v: count for v in step.outputs if len(reads.get(v, ())) == 1})
        yield step
