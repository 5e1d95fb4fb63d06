"""Layers for quantisation-aware training."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
from jax import Array

from jaxops.haiku._base import Chooses, linear_parameters
from jaxops.haiku._conv import channel_axis, conv_parameters, convolve
from jaxops.layers.calibration import averaged, only_new
from jaxops.layers.lsq import (
    INPUTS,
    LSQ,
    WEIGHTS,
    Rounder,
    check_lsq,
    initial_parameters,
    parameter_names,
    parameter_shape,
    product_choices,
    quantized_product,
    rounder,
    widest,
)
from jaxops.layers.shell import choices, spelled_out

Parameters = Mapping[str, Mapping[str, Any]]


class Quantizer(Chooses):
    """Fake-quantises its input, whose first axis is a batch, with a learned ``step``.

    The step starts from the input that ``init`` or ``calibrate`` gives it. ``axis`` has the
    channels.
    """

    _op = "lsq_quantize"

    def __init__(
        self,
        lsq: LSQ,
        axis: int = -1,
        *,
        residual: str | None = None,
        implementation: str | None = None,
        name: str | None = None,
    ) -> None:
        check_lsq("haiku.Quantizer", "lsq", lsq, optional=False)
        super().__init__(name=name, residual=residual, implementation=implementation)
        self.lsq, self.axis = lsq, axis

    def __call__(self, x: Array) -> Array:
        return self._rounder(x, max(x.ndim - 1, 1))(x)

    def _rounder(self, x: Array, example_rank: int) -> Rounder:
        def parameter(name: str) -> Array:
            return hk.get_parameter(
                name,
                parameter_shape(self.lsq, x, self.axis),
                init=lambda *_: initial_parameters(self.lsq, x, self.axis)[name],
            )

        return rounder(self, {n: parameter(n) for n in parameter_names(self.lsq)}, example_rank)


class _Quantized(Chooses):
    _op = "lsq_quantize"

    def __init__(
        self, *args: Any, weights: LSQ | None = WEIGHTS, inputs: LSQ | None = INPUTS, **kwargs: Any
    ) -> None:
        check_lsq(f"haiku.{type(self).__name__}", "weights", weights)
        check_lsq(f"haiku.{type(self).__name__}", "inputs", inputs)
        super().__init__(*args, **kwargs)
        self.weights, self.inputs = weights, inputs

    def __call__(self, inputs: Array, *, precision: Any = None) -> Array:
        inputs, linear = jnp.asarray(inputs), isinstance(self, hk.Linear)
        w, b = (linear_parameters if linear else conv_parameters)(self, inputs)

        def product(x: Array, w: Array) -> Array:
            with jax.default_matmul_precision(_precision_name(precision)):
                if not linear:
                    return convolve(self, x, w, b, **product_choices(self))
                out = x @ w
                return out if b is None else out + jnp.broadcast_to(b, out.shape)

        quantizer: Any = functools.partial(Quantizer, **choices(self))
        axis = -1 if linear else channel_axis(self)
        quantizers = (
            self.inputs and quantizer(self.inputs, axis, name="input_quantizer"),
            self.weights and quantizer(self.weights, name="weight_quantizer"),
        )
        return quantized_product(self, quantizers, product, inputs, w)


def _precision_name(precision: Any) -> str | None:
    if precision is None:
        return jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return precision.name.lower() if isinstance(precision, jax.lax.Precision) else precision


@spelled_out
class QuantizedLinear(_Quantized, hk.Linear):
    """``hk.Linear`` with ``w`` quantised as ``weights`` and its input as ``inputs``.

    None leaves that operand in floating point.
    """


@spelled_out
class QuantizedConv1D(_Quantized, hk.Conv1D):
    """``hk.Conv1D`` with quantised operands, as in ``QuantizedLinear``."""


@spelled_out
class QuantizedConv2D(_Quantized, hk.Conv2D):
    """``hk.Conv2D`` with quantised operands, as in ``QuantizedLinear``."""


@spelled_out
class QuantizedConv3D(_Quantized, hk.Conv3D):
    """``hk.Conv3D`` with quantised operands, as in ``QuantizedLinear``."""


def _flat(tree: Parameters) -> dict[tuple[str, ...], Any]:
    return {(module, name): leaf for module, part in tree.items() for name, leaf in part.items()}


def calibrate(
    forward: Callable[..., Any],
    params: Parameters,
    batches: Iterable[Any],
    state: Parameters | None = None,
) -> dict[str, dict[str, Any]]:
    """``params``, such as a float model's, with the quantisers' parameters that they lack.

    Args:
        forward: the function that ``hk.transform`` would be given.
        batches: each is its argument, or a tuple of its arguments.
        state: its state, if it has any.
    """
    given = _flat(params)

    def reuse(create: Any, shape: Any, dtype: Any, init: Any, context: Any) -> Array:
        path = context.module_name, context.name
        return given[path] if path in given else create(shape, dtype, init)

    calls: list[tuple[str, dict[str, Array]]] = []

    def note_call(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        """Haiku makes a parameter at a layer's first call, but a shared layer has more."""
        quantizer = context.module
        if isinstance(quantizer, Quantizer) and context.method_name == "_rounder":
            found = initial_parameters(quantizer.lsq, args[0], quantizer.axis)
            # A callback also reaches the calls in a loop, such as an RNN's.
            jax.debug.callback(lambda found: calls.append((quantizer.module_name, found)), found)
        return method(*args, **kwargs)

    @hk.transform_with_state
    def model(*arguments: Any) -> None:
        for (module, name), value in _flat(state or {}).items():
            top = module == "~"
            with contextlib.nullcontext() if top else hk.name_scope(hk.force_name(module)):
                hk.set_state(name, value)
        with hk.custom_creator(reuse), hk.intercept_methods(note_call):
            forward(*arguments)

    def initialize(*arguments: Any) -> dict[tuple[str, ...], Array]:
        calls.clear()
        made: Any = dict(model.init(jax.random.key(0), *arguments)[0])
        jax.effects_barrier()
        for module, found in calls:
            # Layers that are stacked or lifted share no step, and are stored elsewhere.
            if module in made and made[module]["step"].shape == found["step"].shape:
                made[module] = widest(made[module], found)
        return only_new("haiku.calibrate", _flat(made), given)

    result: dict[str, dict[str, Any]] = {}
    for (module, name), leaf in (given | averaged("haiku.calibrate", initialize, batches)).items():
        result.setdefault(module, {})[name] = leaf
    return result
