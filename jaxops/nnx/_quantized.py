"""Layers for quantisation-aware training."""

import copy
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxops._base.checks import as_int
from jaxops.layers import conv
from jaxops.layers.lsq import (
    INPUTS,
    LSQ,
    WEIGHTS,
    Rounder,
    check_lsq,
    initial_parameters,
    parameter_names,
    product_choices,
    quantized_product,
    rounder,
    widest,
)
from jaxops.layers.shell import choices, choose, spelled_out
from jaxops.nnx._layers import Chooses, Conv, value_of


class Quantizer(nnx.Module):
    """Fake-quantises its input, whose first axis is a batch, with a learned ``step``.

    Until ``calibrate`` has run, the step suits inputs of mean magnitude 1.

    Args:
        lsq: the grid.
        num_features: the number of channels, if ``lsq`` is per channel.
        axis: the channel axis.
    """

    _op = "lsq_quantize"
    residual = implementation = None

    def __init__(
        self,
        lsq: LSQ,
        num_features: int | None = None,
        *,
        axis: int = -1,
        residual: str | None = None,
        implementation: str | None = None,
    ) -> None:
        check_lsq("nnx.Quantizer", "lsq", lsq, optional=False)
        choose(self, residual, implementation)
        self.lsq, self.axis, self._calibrating = lsq, axis, False
        count = as_int("nnx.Quantizer", "num_features", num_features, 1) if lsq.per_channel else 1
        sample = jnp.broadcast_to(jnp.array([[-1.0], [1.0]]), (2, count))
        for name, value in initial_parameters(lsq, sample).items():
            setattr(self, name, nnx.Param(value))

    def __call__(self, x: Array) -> Array:
        return self._rounder(x, max(x.ndim - 1, 1))(x)

    def _parameters(self) -> dict[str, Array]:
        return {name: getattr(self, name)[...] for name in parameter_names(self.lsq)}

    def _rounder(self, x: Array, example_rank: int) -> Rounder:
        if self._calibrating:
            latest = initial_parameters(self.lsq, x, self.axis)
            for name, value in widest(self._parameters(), latest).items():
                getattr(self, name)[...] = value
        return rounder(self, self._parameters(), example_rank)


class Quantized(Chooses):
    """Puts quantisers in front of the product of the next base class."""

    _op = "lsq_quantize"
    kernel: Any
    bias: Any
    in_features: int
    out_features: int

    def __init__(
        self, *args: Any, weights: LSQ | None = WEIGHTS, inputs: LSQ | None = INPUTS, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._add_quantizers(weights, inputs)

    def _add_quantizers(self, weights: LSQ | None, inputs: LSQ | None) -> None:
        def quantizer(argument: str, grid: LSQ | None, features: int) -> Any:
            check_lsq(f"nnx.{type(self).__name__}", argument, grid)
            if grid is None:
                return nnx.data(None)
            made = Quantizer(grid, features, **choices(self))
            for name, value in made._parameters().items():
                setattr(made, name, nnx.Param(jnp.broadcast_to(value, self._stack + value.shape)))
            return made

        self.input_quantizer = quantizer("inputs", inputs, self.in_features)
        self.weight_quantizer = quantizer("weights", weights, self.out_features)
        if weights is not None:
            initialize: Any = functools.partial(initial_parameters, weights)
            for _ in self._stack:
                initialize = jax.vmap(initialize)
            for name, value in initialize(self._masked_kernel()).items():
                setattr(self.weight_quantizer, name, nnx.Param(value))

    @property
    def _stack(self) -> tuple[int, ...]:
        """The leading axes of layers that were made under ``nnx.vmap``."""
        return self.kernel.shape[: -2 - len(getattr(self, "kernel_size", ()))]

    def _masked_kernel(self) -> Array:
        kernel, mask = self.kernel[...], getattr(self, "mask", None)
        return conv.masked(
            kernel, None if mask is None else jnp.broadcast_to(mask, self._stack + mask.shape)
        )

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        bias = value_of(self.bias)

        def product(x: Array, kernel: Array) -> Array:
            # The float layer reads its parameters with [...], which serves for arrays too.
            layer = copy.copy(self)
            vars(layer).update(kernel=kernel, bias=bias, mask=None, **product_choices(self))
            return super(Quantized, layer).__call__(x, out_sharding)  # type: ignore[misc]

        quantizers = self.input_quantizer, self.weight_quantizer
        return quantized_product(self, quantizers, product, inputs, self._masked_kernel())


@spelled_out
class QuantizedLinear(Quantized, nnx.Linear):
    """``nnx.Linear`` with its kernel quantised as ``weights`` and its input as ``inputs``.

    None leaves that operand in floating point. ``calibrate`` sets the input's first step.
    """


@spelled_out
class QuantizedConv(Quantized, Conv):
    """``nnx.Conv`` with quantised operands, as in ``QuantizedLinear``."""
