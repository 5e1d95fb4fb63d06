"""Layers for quantisation-aware training."""

import dataclasses
from collections.abc import Container, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

import jax
from flax import linen
from flax.core import unfreeze
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from jaxops.layers import lsq
from jaxops.layers.calibration import averaged, only_new
from jaxops.layers.lsq import INPUTS, LSQ, WEIGHTS
from jaxops.layers.shell import choices
from jaxops.linen._layers import Chooses, Conv, conv_parameters, kernel_and_bias

# While ``calibrate`` runs, this has the paths of the parameters that it was given.
_given: ContextVar[Container[tuple[str, ...]] | None] = ContextVar("given", default=None)


def _is_starting(quantizer: linen.Module) -> bool:
    """Whether the quantiser's parameters are being made in this run."""
    given = _given.get()
    is_new = given is not None and (*quantizer.path, "step") not in given
    return quantizer.is_mutable_collection("params") and (is_new or quantizer.is_initializing())


class _Grid(linen.Module):
    lsq: LSQ
    axis: int = -1


class Quantizer(Chooses, _Grid):
    """Fake-quantises its input, whose first axis is a batch, with a learned ``step``.

    The step starts from the input that ``init`` or ``calibrate`` gives it. ``axis`` has the
    channels.
    """

    _op = "lsq_quantize"

    def __post_init__(self) -> None:
        lsq.check_lsq("linen.Quantizer", "lsq", self.lsq, optional=False)
        super().__post_init__()

    def __call__(self, x: Array) -> Array:
        return self._rounder(x, max(x.ndim - 1, 1))(x)

    @linen.compact
    def _rounder(self, x: Array, example_rank: int) -> lsq.Rounder:
        def initial() -> dict[str, Array]:
            return lsq.initial_parameters(self.lsq, x, self.axis)

        was_called = self.has_variable("params", "step")
        names = lsq.parameter_names(self.lsq)
        parameters = {n: self.param(n, lambda _, n=n: initial()[n]) for n in names}
        if was_called and _is_starting(self):
            parameters = lsq.widest(parameters, initial())
            for name, value in parameters.items():
                self.put_variable("params", name, value)
        return lsq.rounder(self, parameters, example_rank)


class _Grids(linen.Module):
    weights: LSQ | None = WEIGHTS
    inputs: LSQ | None = INPUTS


def _product(
    layer: Any, kind: Any, x: Array, kernel: Array, bias: Array | None, **changes: Any
) -> Array:
    """Quantise, and apply the float layer of this ``kind`` with the same settings."""

    def quantizer(argument: str, name: str) -> Quantizer | None:
        lsq.check_lsq(f"linen.{type(layer).__name__}", argument, grid := getattr(layer, argument))
        return None if grid is None else Quantizer(grid, name=name, **choices(layer))

    settings = {field.name: getattr(layer, field.name) for field in dataclasses.fields(kind)}
    inner = kind(**settings | changes | {"parent": None})

    def product(x: Array, kernel: Array) -> Array:
        return inner.apply({"params": {"kernel": kernel, "bias": bias}}, x)

    quantizers = quantizer("inputs", "input_quantizer"), quantizer("weights", "weight_quantizer")
    return lsq.quantized_product(layer, quantizers, product, x, kernel)


class QuantizedDense(Chooses, _Grids, linen.Dense):
    """``Dense`` with its kernel quantised as ``weights`` and its input as ``inputs``.

    None leaves that operand in floating point.
    """

    _op = "lsq_quantize"

    @linen.compact
    def __call__(self, inputs: Array) -> Array:
        parameters = kernel_and_bias(self, (inputs.shape[-1], self.features))
        return _product(self, linen.Dense, inputs, *parameters)


class QuantizedConv(Chooses, _Grids, linen.Conv):
    """``Conv`` with quantised operands, as in ``QuantizedDense``."""

    _op = "lsq_quantize"

    @linen.compact
    def __call__(self, inputs: Array) -> Array:
        parameters = conv_parameters(self, inputs)
        return _product(self, Conv, inputs, *parameters, mask=None, **lsq.product_choices(self))


def calibrate(
    model: linen.Module, variables: Mapping[str, Any], batches: Iterable[Any], **kwargs: Any
) -> dict[str, Any]:
    """``variables``, such as a float model's, with the quantisers' parameters that they lack.

    Args:
        batches: each is the model's argument, or a tuple of its arguments.
        kwargs: passed to ``model.apply``.
    """
    plain: Any = unfreeze(variables)  # type: ignore[arg-type]
    given = flatten_dict(plain.get("params", {}))
    rngs = kwargs.pop("rngs", {})
    rngs = {"params": jax.random.key(0), **rngs} if isinstance(rngs, Mapping) else rngs

    def initialize(*arguments: Any) -> dict[tuple[str, ...], Array]:
        made = model.apply(plain, *arguments, rngs=rngs, mutable=True, **kwargs)[1]
        return only_new("linen.calibrate", flatten_dict(made["params"]), given)

    token = _given.set(given)
    try:
        new = averaged("linen.calibrate", initialize, batches)
    finally:
        _given.reset(token)
    return plain | {"params": unflatten_dict(given | new)}
