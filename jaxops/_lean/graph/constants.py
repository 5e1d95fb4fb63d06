"""Finds the values that are known while tracing."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._lean.graph.graph import Value, made_by

ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "select_n": lambda which, *cases: np.choose(np.asarray(which, int), cases),
    **dict.fromkeys(("broadcast_in_dim", "convert_element_type", "pvary"), lambda x: x),
    **dict.fromkeys(("copy", "reshard", "sharding_constraint", "stop_gradient"), lambda x: x),
}


def number(value: Value, depth: int = 8) -> float | None:
    """The constant that fills ``value``, if a few steps of arithmetic show that one does."""
    if not (value.has_dtype(jnp.number) or value.has_dtype(jnp.bool_)):
        return None
    if value.constant is not None:
        is_known = not value.shape and not isinstance(value.constant, jax.core.Tracer)
        known = np.asarray(value.constant) if is_known else None
    elif depth and (step := made_by(value, "reshape", "squeeze", "transpose")):
        return number(step.inputs[0], depth - 1)
    elif depth and (step := made_by(value, *ARITHMETIC)):
        operands = [number(operand, depth - 1) for operand in step.inputs]
        if step.name == "mul" and 0 in operands and value.has_dtype(jnp.integer):
            return 0.0
        with np.errstate(all="ignore"):
            pairs = zip(operands, step.inputs, strict=True)
            typed = (np.asarray(each).astype(operand.aval.dtype) for each, operand in pairs)
            known = None if None in operands else ARITHMETIC[step.name](*typed)
    else:
        return None
    if known is None or value.has_dtype(jnp.complexfloating):
        return None
    with np.errstate(all="ignore"):
        return float(np.asarray(known).astype(value.aval.dtype))
