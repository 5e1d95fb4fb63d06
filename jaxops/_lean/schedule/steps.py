"""The steps that a plan adds to a gradient: barriers, the packing of masks, and copies."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxops._lean.graph.graph import Operation, Step, Value
from jaxops._lean.graph.rules import RULES, Kind, Rule

BARRIER = Operation("barrier", RULES["optimization_barrier"], Kind.OPAQUE)
PACK = Operation("pack", Rule(Kind.REDUCTION), Kind.REDUCTION)
UNPACK = Operation("unpack", Rule(Kind.POINTWISE), Kind.POINTWISE)
TO_HOST = Operation("to_host", Rule(), Kind.OPAQUE)
TO_DEVICE = Operation("to_device", Rule(is_copy=True), Kind.OPAQUE)
# The 0 has come through a barrier with the last operand, so the result waits for that too.
ADD_ZERO = Operation("add_zero", Rule(Kind.POINTWISE), Kind.POINTWISE)


def barrier(values: Sequence[Value]) -> Step:
    """None of the values is ready until all are, and XLA cannot see where they came from."""
    return Step(BARRIER, values, values)


def unpacking(mask: Value) -> Step:
    """The step that gives ``mask`` again. Its operand is the result of the step that packs it."""
    bits = jax.core.ShapedArray((*mask.shape[:-1], -(-mask.shape[-1] // 8)), jnp.uint8)
    packing = Step.making(PACK, [mask], [Value.of(bits, mask.layout)], mask.maker.origin)
    return Step(UNPACK, packing.outputs, [mask], mask.maker.origin)


def fetching(value: Value) -> Step:
    """The step that gives ``value`` again. Its operand is the result of the step that sends it."""
    copy = Value.of(value.aval.update(memory_space=jax.memory.Space.Host), value.layout)
    sending = Step.making(TO_HOST, [value], [copy], value.maker.origin)
    return Step(TO_DEVICE, sending.outputs, [value], value.maker.origin)
