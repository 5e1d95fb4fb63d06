"""Why a step of the forward pass may not be repeated, whatever the allowance."""

import enum
from collections.abc import Iterator

import jax.numpy as jnp

from jaxops._lean.cost.stored import materialised
from jaxops._lean.graph.graph import Graph, Step, Value, dependents, is_exact_test
from jaxops._lean.graph.joint import Joint
from jaxops._lean.graph.rules import Kind
from jaxops._lean.graph.sharding import places_by_label, sent_by
from jaxops._lean.plan import Region


class Obstacle(enum.Enum):
    """Each value ends a sentence that starts with the step's name."""

    UNKNOWN = "is never repeated"
    EXACT_TEST = "could come out differently if it were repeated"
    TESTED_EXACTLY = "makes what the gradient compares exactly"
    COMMUNICATES = "would communicate again if it were repeated"


def activations(graph: Graph, region: Region) -> set[Value]:
    """The values that come from the data. Masks and what is made from weights alone do not."""
    steps, inputs = graph.steps, graph.inputs
    sources = (v for s in steps if s.kind >= Kind.PRODUCT or s.rule.is_lookup for v in s.outputs)
    return dependents(steps, [*(inputs[index] for index in region.stored_only_if_saved), *sources])


def obstacles(joint: Joint, region: Region) -> dict[Step, Obstacle]:
    steps, found = joint.forward.steps, {}
    if region.target.is_partitioned:
        found = dict.fromkeys(_communicating(joint, region), Obstacle.COMMUNICATES)
    tested = _tested_exactly(joint.whole_backward)
    for step in steps:
        if step.kind is Kind.OPAQUE:
            found[step] = Obstacle.UNKNOWN
        elif is_exact_test(step) or _may_reorder(step):
            found[step] = Obstacle.EXACT_TEST
        elif not tested.isdisjoint(step.outputs):
            found[step] = Obstacle.TESTED_EXACTLY
    return found


def _may_reorder(step: Step) -> bool:
    """Two values that nearly tie may swap harmlessly, but not what is sorted along with them.

    Of two writes to one place, a GPU may keep either.
    """
    if step.rule.is_sort:
        return len((step.origin or step).inputs) > 1 and step.inputs[0].has_dtype(jnp.inexact)
    if step.name == "scatter":
        return not step.params["unique_indices"]
    return any(_may_reorder(inner) for body in step.bodies for inner in body.steps)


def _tested_exactly(backward: Graph) -> set[Value]:
    """The values that a custom backward rule tests exactly."""
    found: set[Value] = set()
    for step in reversed(backward.steps):
        if is_exact_test(step) or (step.is_fusible and not found.isdisjoint(step.outputs)):
            found.update(step.inputs)
    return found


def _communicating(joint: Joint, region: Region) -> Iterator[Step]:
    """The steps that sum across devices, and those whose results are sent to other devices.

    XLA sends a value once for both passes, but would send a repeat of it again.
    """
    steps, target = joint.forward.steps, region.target
    from_data = activations(joint.forward, region)
    # A loop's two passes share nothing, so each gathers its weights anyway.
    is_shared = region.iterations <= 1
    # Nothing tells whether a weight is gathered along the Auto axes that do not split it here.
    automatic = {name for name in target.mesh.auto_axes if target.mesh.shape[name] > 1}
    for value in materialised(steps) - from_data if is_shared else ():
        if value.step and automatic - {axis.name for axes in value.layout for axis in axes}:
            yield value.step
    for step in steps:
        if step.kind is Kind.ROUTINE and any(any(value.layout) for value in step.inputs):
            yield step
        if step.rule.is_lookup:  # The indices of a sharded table go to every device.
            table, indices = step.inputs
            if any(table.layout) or (automatic and table.size >= target.small):
                yield from filter(None, (step, indices.step))
        if sent := sent_by(step):
            if not from_data.isdisjoint(sent):
                yield step
            yield from (v.step for v in sent if v.step and is_shared and not _is_summed(step, v))


def _is_summed(step: Step, operand: Value) -> bool:
    """Whether ``operand`` stays where it is, and the devices add up their partial results."""
    if step.kind is Kind.REDUCTION:
        return True
    for places in places_by_label(step).values():
        splits = {v.layout[axis] if v.layout else frozenset() for v, axis in places}
        is_summed = len(places) == 2 and all(value in step.inputs for value, _ in places)
        if is_summed and len(splits) == 1 and any(splits) and step.flops:
            return operand in step.inputs
    return False
