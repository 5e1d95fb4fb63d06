"""What a rewrite gives, and the small structures that several of them look for."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxops._base import compat
from jaxops._lean.graph.constants import number
from jaxops._lean.graph.graph import Step, Value, inlined, is_ascending, made_by

Readers = Mapping[Value, Sequence[Step]]
Read = Callable[[Value], Any]


class Replacement(NamedTuple):
    """``function(read)`` gives ``result``, where ``read`` gives the array of one of ``operands``.

    Attributes:
        avoids: values that it never makes, and that nothing else may need.
        extra_flops: those of the products that its backward pass repeats.
    """

    result: Value
    function: Callable[[Read], Any]
    operands: Sequence[Value]
    avoids: Sequence[Value] = ()
    extra_flops: int = 0


def is_cast(value: Value) -> bool:
    """Whether ``value`` is another float array, changed by no more than ordinary rounding."""
    if value.step is not None and value.step.rule.is_constraint:
        return is_real(value)
    step = made_by(value, "convert_element_type")
    if step is None or not all(map(is_real, (value, step.inputs[0]))):
        return False
    # In float64, a step through float32 is far more than that.
    return not step.inputs[0].has_dtype(jnp.float64) or value.has_dtype(jnp.float64)


def is_real(value: Value) -> bool:
    return value.has_dtype(jnp.floating) and value.aval.dtype.itemsize >= 2


def inside(value: Value) -> Value:
    """For the result of a call with a custom derivative, the same array inside that call."""
    while (step := value.step) is not None and step.rule.is_custom:
        value = inlined(step.bodies[0], step.inputs)[1][step.outputs.index(value)]
    return value


def source(value: Value) -> Value:
    """The earliest value with the same numbers in the same order.

    It looks into JAX's own functions with custom derivatives. A user's may have any derivative.
    """
    while (step := value.step) is not None:
        if step.name == "custom_jvp_call" and _is_jax_s_own(step):
            value = inside(value)
        elif is_cast(value) or _is_reshape(step):
            value = step.inputs[0]
        else:
            break
    return value


def _is_jax_s_own(step: Step) -> bool:
    """The rule must be JAX's too, since a user may give JAX's function one of their own."""
    parts = compat.opened(step.params["call_jaxpr"])[0], step.params["jvp_jaxpr_fun"]
    return all(
        compat.is_jax_s_own(part) and re.search("softmax", compat.origin(part)[0]) for part in parts
    )


def _is_reshape(step: Step) -> bool:
    if not step.inputs or step.inputs[0].size != step.outputs[0].size:
        return False
    if step.name == "broadcast_in_dim":
        return is_ascending(step.params["broadcast_dimensions"])
    return step.name == "squeeze" or (step.name == "reshape" and not step.params["dimensions"])


def unscaled(value: Value) -> tuple[Value, float]:
    """``value`` as an earlier one times a positive constant."""
    scale = 1.0
    while (step := value.step) is not None:
        if is_cast(value):
            value = step.inputs[0]
            continue
        if step.name not in ("mul", "div"):
            break
        operand, other = step.inputs
        if step.name == "mul" and number(operand) is not None:
            operand, other = other, operand
        if not 0 < (factor := number(other) or 0) < math.inf or operand.shape != value.shape:
            break
        value, scale = operand, scale * (factor if step.name == "mul" else 1 / factor)
    return value, scale


def uncapped(value: Value) -> tuple[Value, float, float | None]:
    """``x``, ``scale`` and ``cap``, where ``value`` is ``cap * tanh(scale * x / cap)``.

    Without a ``cap`` it is ``scale * x``.
    """
    value, outer = unscaled(value)
    if (step := made_by(value, "tanh")) is None:
        return value, outer, None
    value, inner = unscaled(step.inputs[0])
    return value, outer * inner, outer


def is_plain_product(value: Value) -> bool:
    """Whether a matrix product over one axis makes ``value``, as precisely as our ops would."""
    step = made_by(value, "dot_general")
    if step is None or len(step.params["dimension_numbers"][0][0]) != 1:
        return False
    if not all(is_real(each) and each.size for each in (*step.inputs, value)):
        return False
    is_narrow = all(operand.aval.dtype.itemsize == 2 for operand in step.inputs)
    return is_narrow or step.params["precision"] == compat.canonicalize_precision(None)


def free_axes(product: Step, side: int) -> list[int]:
    """The axes of a product's operand that it neither sums over nor shares with the other."""
    summed, shared = (pair[side] for pair in product.params["dimension_numbers"])
    return [a for a in range(len(product.inputs[side].shape)) if a not in (*summed, *shared)]
