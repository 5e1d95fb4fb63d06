"""Quantisers with a learned step, and products of quantised operands."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base.checks import as_axes, as_int, reject
from jaxops._base.dtypes import widen
from jaxops._base.options import check_choice, wants_autodiff
from jaxops._base.public import public
from jaxops._formula.stable_math import nonzero
from jaxops.layers.shell import choices
from jaxops.vjp.elementwise.quantize import codes, lsq_quantize, straight_through
from jaxops.vjp.norm.layout import along

SMALLEST_STEP = 2.0**-40  # its square, which autodiff divides by, is still a normal float32
_MAGNITUDE_OF_ZEROS = 2.0**-10  # about one optimiser step, so that zeros can leave their code

Rounder = Callable[[Array], Array]


@public
class Integers(NamedTuple):
    """``(values - zero_point) * scale`` is the fake-quantised array. The three broadcast."""

    values: np.ndarray
    scale: np.ndarray
    zero_point: np.ndarray

    def dequantize(self) -> np.ndarray:
        return (self.values.astype(np.float32) - self.zero_point) * self.scale


@public
@dataclass(frozen=True)
class LSQ:
    """How one array is quantised.

    Args:
        bits: 2 to 8.
        signed: codes from ``-2**(bits - 1)``, and otherwise from 0.
        per_channel: a step for each channel, which for a kernel is each output feature.
        zero_point: also learn the code that stands for 0.
    """

    bits: int
    signed: bool = True
    per_channel: bool = False
    zero_point: bool = False

    def __post_init__(self) -> None:
        check_choice("LSQ", "bits", as_int("LSQ", "bits", self.bits), range(2, 9))
        for name in ("signed", "per_channel", "zero_point"):
            check_choice("LSQ", name, getattr(self, name), (True, False))

    @property
    def qmin(self) -> int:
        return -(2 ** (int(self.bits) - 1)) if self.signed else 0

    @property
    def qmax(self) -> int:
        return self.qmin + 2 ** int(self.bits) - 1

    def export(self, x: Any, step: Any, zero_point: Any = None) -> Integers:
        """``x`` as integers, from the parameters of its quantiser. Channels are the last axis."""
        scale, offset = usable(self, jnp.asarray(step), zero_point)
        if not np.isfinite(np.asarray(scale)).all() or np.isnan(np.asarray(x, np.float32)).any():
            reject("LSQ.export", "x and step", "free of NaN", "a NaN, which has no code")
        dtype = np.int8 if self.signed else np.uint8
        values = codes(jnp.asarray(x), scale, offset, self.qmin, self.qmax)
        return Integers(np.asarray(values, dtype), np.asarray(scale), np.asarray(offset, dtype))


WEIGHTS, INPUTS = LSQ(8, per_channel=True), LSQ(8)


def check_lsq(owner: str, argument: str, value: Any, optional: bool = True) -> None:
    if not isinstance(value, LSQ) and not (optional and value is None):
        reject(owner, argument, "an LSQ" + " or None" * optional, repr(value), TypeError)


def parameter_names(lsq: LSQ) -> tuple[str, ...]:
    return ("step", "zero_point") if lsq.zero_point else ("step",)


def _channel_axes(lsq: LSQ, x: Array, axis: int) -> tuple[int, ...]:
    return as_axes("Quantizer", axis, x) if lsq.per_channel else ()


def parameter_shape(lsq: LSQ, x: Array, axis: int) -> tuple[int, ...]:
    return tuple(x.shape[a] for a in _channel_axes(lsq, x, axis))


@functools.partial(jax.jit, static_argnames=("lsq", "axis"))
def initial_parameters(lsq: LSQ, x: Array, axis: int = -1) -> dict[str, Array]:
    """The step of Esser et al., and a zero point that splits the codes as 0 splits ``|x|``."""
    x = widen(jax.lax.stop_gradient(x))
    shared = tuple(a for a in range(-x.ndim, 0) if a not in _channel_axes(lsq, x, axis))
    is_finite = jnp.isfinite(x)
    magnitude, below = (
        part.sum(shared, where=is_finite) / nonzero(is_finite.sum(shared, x.dtype))
        for part in (jnp.abs(x), jnp.maximum(-x, 0))
    )
    share = jnp.where(magnitude > 0, below / nonzero(magnitude), 0.5)
    # A channel of zeros borrows the other channels' size, so that it has room to grow.
    fallback = jnp.where(magnitude.mean() > 0, magnitude.mean(), _MAGNITUDE_OF_ZEROS)
    values = {
        "step": jnp.where(magnitude > 0, magnitude, fallback) * (2 / math.sqrt(lsq.qmax)),
        "zero_point": lsq.qmin + share * (lsq.qmax - lsq.qmin),
    }
    return {name: values[name].astype(jnp.float32) for name in parameter_names(lsq)}


def widest(first: Mapping[str, Array], second: Mapping[str, Array]) -> dict[str, Array]:
    """Per channel, the parameters with the larger step, so that no call of a shared layer clips."""
    is_first = first["step"] >= second["step"]
    return {name: jnp.where(is_first, first[name], second[name]) for name in first}


def usable(lsq: LSQ, step: Array, zero_point: Array | None = None) -> tuple[Array, Array]:
    """A positive step and a zero point on the grid, wherever the optimiser took the parameters."""
    size = jnp.abs(widen(step))
    size = straight_through(size, jnp.maximum(size, SMALLEST_STEP))
    if zero_point is None:
        return size, jnp.zeros((), size.dtype)
    zero_point = widen(jnp.asarray(zero_point))
    return size, straight_through(zero_point, jnp.clip(jnp.round(zero_point), lsq.qmin, lsq.qmax))


def rounder(quantizer: Any, parameters: Mapping[str, Array], example_rank: int) -> Rounder:
    """The quantiser as a pure function. An example is the last ``example_rank`` axes."""
    lsq, axis, chosen = quantizer.lsq, quantizer.axis, choices(quantizer)

    def fake_quantize(x: Array) -> Array:
        channels, expected = _channel_axes(lsq, x, axis), parameters["step"].shape
        if parameter_shape(lsq, x, axis) != expected:
            reject("Quantizer", "x", f"an array with {expected} channels", f"shape {x.shape}")
        example = range(-min(example_rank, x.ndim), 0)
        sharing = math.prod(x.shape[a] for a in example if a not in channels)
        step, zero_point = usable(lsq, **parameters)
        shape = along(x.shape, channels) if channels else ()
        return lsq_quantize(
            x,
            step.reshape(shape),
            zero_point.reshape(shape) if lsq.zero_point else 0.0,
            qmin=lsq.qmin,
            qmax=lsq.qmax,
            grad_scale=(max(sharing, 1) * lsq.qmax) ** -0.5,
            **chosen,
        )

    return fake_quantize


def quantized_product(
    layer: Any,
    quantizers: tuple[Any, Any],
    product: Callable[[Array, Array], Array],
    x: Array,
    kernel: Array,
) -> Array:
    """``product`` of the quantised ``x`` and ``kernel``, saving neither quantised array.

    Either quantiser may be None. The checkpoint repeats only the rounding: no gradient reads the
    product's own result.
    """
    of_x, of_kernel = quantizers
    round_x = _identity if of_x is None else of_x._rounder(x, kernel.ndim - 1)
    round_kernel = _identity if of_kernel is None else of_kernel._rounder(kernel, kernel.ndim)

    def rounded_product(x: Array, kernel: Array) -> Array:
        return product(round_x(x), round_kernel(kernel))

    plain = wants_autodiff(choices(layer)["implementation"])
    with jax.named_scope("jaxops quantised layer"):
        return (rounded_product if plain else jax.checkpoint(rounded_product))(x, kernel)


def product_choices(layer: Any) -> dict[str, Any]:
    """A quantised layer's choices are its quantisers'; the product shares only "autodiff"."""
    is_autodiff = choices(layer)["implementation"] == "autodiff"
    return {"residual": None, "implementation": "autodiff" if is_autodiff else None}


def _identity(x: Array) -> Array:
    return x
