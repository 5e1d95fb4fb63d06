"""Nothing waits for a weight's gradient, so XLA may make it late and hold its operands."""

from collections.abc import Collection, Sequence

from jaxops._lean.cost.target import Target
from jaxops._lean.graph.graph import Graph, Step, Value
from jaxops._lean.graph.rules import Kind


def weight_gradients(backward: Graph, target: Target) -> set[Step]:
    """The products and large sums that no product needs."""
    needed = _needed_by_products(backward)
    return {
        s for s in backward.steps if _sums_over_batch(s, target) and needed.isdisjoint(s.outputs)
    }


def last_products(backward: Graph) -> set[Value]:
    """The results that no product needs, also of a call or a loop that has products in it."""
    results = {value for step in backward.steps if step.flops for value in step.outputs}
    return results - _needed_by_products(backward)


def _needed_by_products(backward: Graph) -> set[Value]:
    needed: set[Value] = set()
    for step in reversed(backward.steps):
        if step.flops or not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
    return needed


def _sums_over_batch(step: Step, target: Target) -> bool:
    if step.kind is Kind.REDUCTION:
        return step.inputs[0].size >= target.large_sum > step.outputs[0].size
    return bool(step.flops) and step.kind is Kind.PRODUCT


def worth_making_early(
    gradients: set[Step], steps: Sequence[Step], saved: Collection[Value]
) -> set[Value]:
    """The results of those gradients whose operands could raise the peak if they were late.

    XLA runs a convolution's just late enough to fuse its repeat with other work, which is faster.
    It may leave any other to the very end.
    """
    read: set[Value] = set()
    held, loads = 0, {}
    for step in reversed(steps):
        held += sum(value.bytes for value in set(step.inputs) - read if value in saved)
        read.update(step.inputs)
        if step in gradients:
            loads[step] = held, max(value.bytes for value in step.inputs)
    peak = max((held + 2 * size for held, size in loads.values()), default=0)
    return {
        step.outputs[0]
        for step, (held, size) in loads.items()
        if not step.rule.is_convolution or held + 5 * size > peak
    }


def by_products(repeats: Sequence[Step], reader: Step) -> set[Value]:
    """What an activation that is repeated for ``reader`` makes on the way, such as GELU's tanh.

    Its slope needs the same, but later. XLA would store it until then, so it is made twice.
    """
    made = {value for step in repeats for value in step.outputs}
    largest = max((value.size for value in made), default=0)
    sources = {v for step in repeats for v in step.inputs if v.size >= largest} - made
    is_activation = len(sources) <= 2 and all(step.is_fusible for step in repeats)
    return made - set(reader.inputs) if is_activation else set()
