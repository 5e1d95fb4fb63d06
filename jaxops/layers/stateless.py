"""Dropout and max-pooling, as the frameworks spell them."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from jax import Array

from jaxops._base.checks import check_known
from jaxops._base.windows import Padding
from jaxops.layers.shell import real_floats
from jaxops.vjp.core.record import OPS
from jaxops.vjp.spatial import pool


def serves_dropout(x: Array, broadcast_dims: Sequence[int]) -> bool:
    return not broadcast_dims and real_floats(x)


def check_flax_rate(layer: Any) -> None:
    check_known("Dropout", "rate", layer.rate, "in [0, 1]", lambda rate: (rate >= 0) & (rate <= 1))


def _padding_pairs(padding: Any, count: int) -> Any:
    """A name as it is, or else a pair of widths for each of ``count`` axes."""
    if isinstance(padding, str):
        return padding
    sides = [padding] * count if isinstance(padding, Integral) else padding
    return [(side, side) if isinstance(side, Integral) else side for side in sides]


def flax_drops(layer: Any, x: Array) -> bool:
    """Whether the op serves, and the stock layer would draw a key at this rate."""
    return 0 < layer.rate < 1 and serves_dropout(x, layer.broadcast_dims)


def flax_max_pool(stock: Callable[..., Array], module: str) -> Callable[..., Array]:
    def max_pool(
        inputs: Array,
        window_shape: Sequence[int],
        strides: Sequence[int] | None = None,
        padding: Padding = "VALID",
        *,
        residual: str | None = None,
        implementation: str | None = None,
    ) -> Array:
        """Flax's ``max_pool`` on ``jaxops.max_pool``."""
        OPS["max_pool"].check_choices(residual, implementation)
        padding = _padding_pairs(padding, len(window_shape))
        sides: Any = () if isinstance(padding, str) else zip(window_shape, padding, strict=False)
        if not 1 <= len(window_shape) <= 3 or any(
            not 0 <= side < size for size, pair in sides for side in pair
        ):
            return stock(inputs, window_shape, strides, padding)
        chosen: Any = {"residual": residual, "implementation": implementation}
        return pool.max_pool(inputs, window_shape, strides or None, padding, **chosen)

    max_pool.__module__, max_pool.__qualname__ = module, "max_pool"  # where pickle will look
    return max_pool
