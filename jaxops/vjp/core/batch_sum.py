"""A gradient that is put off until a ``vmap`` has stacked the examples that it sums over."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BatchSum:
    """``function(*arrays)``, where ``function`` sums over any axes that are added in front.

    Each ``vmap`` around the call adds one axis to the arrays. If its examples share the operand,
    that axis joins the sum. Otherwise it is kept, and the kept axes come first.
    """

    arrays: tuple[Array, ...]
    function: Callable[..., Array] = field(metadata={"static": True})
    kept_axes: int = field(default=0, metadata={"static": True})

    @classmethod
    def of(cls, gradient: Array) -> "BatchSum":
        """The plain sum of a gradient that each example has computed for itself."""
        rank = gradient.ndim
        return cls((gradient,), lambda stacked: stacked.sum(tuple(range(stacked.ndim - rank))))

    def summing_first_axis(self) -> "BatchSum":
        return replace(self, arrays=tuple(jnp.moveaxis(a, 0, self.kept_axes) for a in self.arrays))

    def keeping_first_axis(self) -> "BatchSum":
        return BatchSum(self.arrays, jax.vmap(self.function), self.kept_axes + 1)

    def compute(self) -> Array:
        return self.function(*self.arrays)
