"""The values that XLA stores whether or not they are saved."""

import math
from collections.abc import Mapping, Sequence

from jaxops._lean.graph.graph import Step, Value, made_by, readers, unbroadcast
from jaxops._lean.graph.rules import Kind


def materialised(steps: Sequence[Step]) -> set[Value]:
    """These are the operands and the results of what it cannot fuse."""
    found: set[Value] = set()
    reads = readers(steps)
    for step in reversed(steps):
        if step.kind >= Kind.PRODUCT:
            found.update(step.inputs)
            found.update(_with_bias(v, reads) if step.flops else v for v in step.outputs)
        elif step.rule.is_alias and step.outputs[0] in found:
            found.update(step.inputs)
    return found


def product_shape(value: Value) -> tuple[int, ...] | None:
    """The shape in which XLA makes a matrix product, if that is not its own."""
    if len(value.shape) < 3 or (step := made_by(value, "dot_general")) is None:
        return None
    (summed, _), (shared, _) = step.params["dimension_numbers"]
    start, stop = len(shared), len(step.inputs[0].shape) - len(summed)
    shape = *value.shape[:start], math.prod(value.shape[start:stop]), math.prod(value.shape[stop:])
    return shape if len(shape) < len(value.shape) else None


def _with_bias(product: Value, reads: Mapping[Value, Sequence[Step]]) -> Value:
    """cuBLAS and cuDNN add a bias before they store a product."""
    following = reads.get(product, ())
    if len(following) != 1 or not following[0].outputs:
        return product
    add = made_by(following[0].outputs[0], "add")
    has_bias = add and any(unbroadcast(value)[0].size in product.shape for value in add.inputs)
    return following[0].outputs[0] if has_bias else product
