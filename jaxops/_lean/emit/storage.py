"""Runs the steps that a plan adds: barriers, the packing of masks, and copies."""

import collections
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._base import compat
from jaxops._base.packing import pack
from jaxops._base.sharding import varying_axes
from jaxops._lean.cost.stored import product_shape
from jaxops._lean.cost.target import Target
from jaxops._lean.graph.graph import Step, Value
from jaxops._lean.graph.jaxprs import bind
from jaxops._lean.schedule.steps import ADD_ZERO, BARRIER, PACK, TO_DEVICE, TO_HOST, UNPACK
from jaxops.vjp.core.forward_mode import zeros_of

IDLE_LOOP = "_through_idle_loop"  # This is the name of its jitted function.


def run(target: Target, step: Step, *operands: Any) -> Sequence[Any]:
    if step.operation is BARRIER:
        if target.is_partitioned:  # A reshape could move data between devices.
            return _hold(target, operands)
        # A reshape between a product and a barrier would keep XLA from overwriting the product.
        shapes = map(product_shape, step.inputs)
        matrices = [a if s is None else a.reshape(s) for a, s in zip(operands, shapes, strict=True)]
        pairs = zip(_hold(target, matrices), matrices, operands, strict=True)
        return [held if matrix is a else held.reshape(a.shape) for held, matrix, a in pairs]
    if step.operation is ADD_ZERO:
        return [lax.add(*operands[:2])]
    if step.operation is TO_HOST or step.operation is TO_DEVICE:
        with compat.under_source(step.source):
            return [(to_host if step.operation is TO_HOST else to_device)(*operands)]
    if step.operation is not PACK and step.operation is not UNPACK:
        return bind(step, *operands)
    with compat.under_source(step.source):
        return [pack(operands[0], 1) if step.operation is PACK else operands[0].unpack()]


def blank(value: Value) -> Any:
    """Zeros in the form that ``run`` gives ``value``, which for a packed mask is a pytree."""
    if value.step and value.step.operation is PACK:
        return pack(zeros_of(value.step.inputs[0].aval), 1)
    return zeros_of(value.aval)


def to_host(array: Any) -> Any:
    """With ``src``, a second derivative can transpose the copy."""
    return jax.device_put(array, jax.memory.Space.Host, src=jax.memory.Space.Device)


def to_device(array: Any) -> Any:
    return jax.device_put(array, jax.memory.Space.Device, src=jax.memory.Space.Host)


def _hold(target: Target, arrays: Sequence[Any]) -> list[Any]:
    # Under shard_map, one barrier would make all its operands vary along the same mesh axes.
    groups: dict[Any, dict[int, Any]] = collections.defaultdict(dict)
    for index, array in enumerate(arrays):
        groups[varying_axes(jax.tree.leaves(array))][index] = array
    hold = lax.optimization_barrier if target.keeps_barriers else _through_idle_loop
    held = {i: a for group in groups.values() for i, a in hold(group).items()}
    return [held[index] for index in range(len(arrays))]


@jax.custom_jvp
@jax.jit
def _through_idle_loop(arrays: Any) -> Any:
    """A barrier for a compiler that drops them: a loop that never runs, though XLA cannot tell."""

    def changed(array: Any) -> Any:
        """XLA would move an array that the body leaves alone out of the loop."""
        if jnp.issubdtype(array.dtype, jnp.number):
            return -array
        return ~array if array.dtype == jnp.bool_ else array

    def body(carry: Any) -> Any:
        return False, jax.tree.map(changed, carry[1])

    start = lax.optimization_barrier(False), arrays
    return lax.while_loop(lambda carry: carry[0], body, start)[1]


_through_idle_loop.defjvp(lambda primals, tangents: (_through_idle_loop(*primals), tangents[0]))
