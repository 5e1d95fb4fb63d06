"""The second half of a feed-forward block."""

from typing import Any

from jax import Array

from jaxops.layers.shell import choices
from jaxops.vjp.dense.fused import activation_linear, gated_linear


def project_down(block: Any, hidden: list[Array], kernel: Array, bias: Array | None) -> Array:
    """``hidden`` is the activation's input, and then what multiplies it, if anything does."""
    op: Any = activation_linear if len(hidden) == 1 else gated_linear
    return op(*hidden, kernel, bias, activation=block.activation, **choices(block))
