"""What Haiku's layers have in common."""

import math
from typing import Any

import haiku as hk
from jax import Array

from jaxops.layers.shell import choose


class Chooses(hk.Module):
    """Adds ``residual`` and ``implementation`` to the constructor of the next base class."""

    def __init__(
        self,
        *args: Any,
        residual: str | None = None,
        implementation: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        choose(self, residual, implementation)


def weights_and_bias(
    layer: Any, shape: tuple[int, ...], bias_shape: tuple[int, ...], dtype: Any
) -> tuple[Array, Array | None]:
    """The parameters of a ``Linear`` or a convolution, made as Haiku makes them."""
    default = hk.initializers.TruncatedNormal(1 / math.sqrt(math.prod(shape[:-1])))
    w = hk.get_parameter("w", shape, dtype, layer.w_init or default)
    return w, hk.get_parameter("b", bias_shape, dtype, layer.b_init) if layer.with_bias else None


def linear_parameters(layer: Any, x: Array) -> tuple[Array, Array | None]:
    layer.input_size = x.shape[-1]
    return weights_and_bias(layer, (x.shape[-1], layer.output_size), (layer.output_size,), x.dtype)
