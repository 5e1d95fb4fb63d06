"""Carries residuals whose structure depends on which operands are differentiated.

JAX keeps one residual structure per staged ``custom_vjp`` call: that of the forward rule's latest
trace. A jitted function or a ``scan`` body can be differentiated for several sets of operands, and
every backward pass would then be handed the last set's structure. Array shapes do reach the right
backward pass. So the structure is a list of fixed length, filled up with an empty array whose shape
says which entry of this ledger describes the rest.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

_DERIVED_ARRAYS = 4  # the most that any op saves besides its operands


class Ledger:
    def __init__(self, operands: int, differentiable: int) -> None:
        self._slots = operands + _DERIVED_ARRAYS + 1
        self._unambiguous = differentiable == 1
        self._structures: list[Any] = []

    def write(self, residuals: Any) -> Any:
        if self._unambiguous:
            return residuals
        leaves, structure = jax.tree.flatten(residuals)
        assert len(leaves) < self._slots
        self._structures.append(structure)
        marker = jnp.zeros((0, len(self._structures)), jnp.uint8)
        return leaves + [marker] * (self._slots - len(leaves))

    def read(self, slots: list[Array]) -> Any:
        if self._unambiguous:
            return slots
        structure = self._structures[slots[-1].shape[1] - 1]
        return jax.tree.unflatten(structure, slots[: structure.num_leaves])
