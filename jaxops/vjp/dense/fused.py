"""Activations fused with what follows them: the backward pass computes the activation again."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._base.checks import as_array, check_broadcast, is_number, reject
from jaxops._base.dtypes import add_bias, cast, compute_dtype, float_dtype, widen
from jaxops._base.shapes import sum_to_shape
from jaxops._base.sharding import explicit_spec, free_entry, with_auto_sharding
from jaxops._formula.fusion import Values
from jaxops.vjp.core.call import apply, apply_checkpointed
from jaxops.vjp.core.record import OPS, Call, Draw, Math, Op, Residual, Saved, register
from jaxops.vjp.dense import products
from jaxops.vjp.elementwise.activations import gelu, silu
from jaxops.vjp.elementwise.rules import POINTWISE

Activation = Callable[[Array], Array]


@dataclass(frozen=True)
class _Own:
    """One of this library's activations, whose slope has a formula that a kernel can run."""

    name: str
    arguments: tuple[tuple[str, Any], ...]

    def __call__(self, x: Array) -> Array:
        return POINTWISE[self.name].forward({**dict(self.arguments), "x": x})

    def pull_back(self, g: Array, x: Array) -> Array:
        return POINTWISE[self.name].pull_back({**dict(self.arguments), "x": x, "g": g})


def _recognize(activation: Any) -> _Own | None:
    """Recognise an op that needs only ``x``, or a partial of one with constant keywords."""
    keywords = {}
    if isinstance(activation, functools.partial) and not activation.args:
        activation, keywords = activation.func, activation.keywords
    name = getattr(activation, "__name__", None)
    if name not in POINTWISE or getattr(sys.modules["jaxops"], name) is not activation:
        return None
    defaults = _defaults(activation)
    arguments = defaults | keywords
    constant = all(is_number(v) or v is None or isinstance(v, bool) for v in arguments.values())
    needs_only_x = inspect.Parameter.empty not in defaults.values()
    if constant and needs_only_x and keywords.keys() <= defaults.keys():
        return _Own(name, tuple(arguments.items()))
    return None


@functools.cache
def _defaults(function: Callable[..., Array]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters.values()
    return {
        p.name: p.default for p in parameters if p.name not in ("x", "residual", "implementation")
    }


def _inputs(values: Values) -> dict[str, Array]:
    """What goes into the activation, then what multiplies it, if anything does."""
    return {name: values[name] for name in ("x", "gate", "up") if name in values}


def _hidden(values: Values, activation: Activation) -> Array:
    inputs = _inputs(values).values()
    dtype = float_dtype(jnp.result_type(*inputs))
    first, *up = (cast(array, compute_dtype(dtype)) for array in inputs)
    activated = activation(first)
    return cast(activated * up[0] if up else activated, dtype)


def _forward(values: Values) -> Array:
    hidden = _hidden(values, values["activation"])
    if "kernel" not in values:
        return hidden

    def dense(hidden: Array, kernel: Array, bias: Array | None) -> Array:
        dtype = jnp.result_type(hidden, kernel, *([] if bias is None else [bias]))
        out = products.project(cast(hidden, dtype), cast(kernel, dtype))
        return out if bias is None else add_bias(out, bias)

    leading = explicit_spec(hidden)[:-1]
    spec = jax.P(*leading, free_entry(explicit_spec(values["kernel"])[-1], leading))
    return with_auto_sharding(dense, hidden, values["kernel"], values["bias"], out_specs=spec)


def _save(call: Call, values: Values) -> Saved:
    kept = _inputs(values) if set(call.wanted) - {"bias"} else {}
    if "kernel" in values and not kept.keys().isdisjoint(call.wanted):
        kept["kernel"] = values["kernel"]
    return Saved(_forward(values), kept, {})


def _through_activation(call: Call, inputs: Values, g: Array) -> Values:
    def gradients(values: Values) -> Values:
        activation, g = values["activation"], values["g"]
        if "x" in values:
            return {"x": activation.pull_back(g, values["x"])}
        gate = cast(values["gate"], g.dtype)
        return {"gate": activation.pull_back(g * values["up"], gate), "up": g * activation(gate)}

    return call.fuse(
        gradients, {**inputs, "g": g}, call.like(*(n for n in call.wanted if n in inputs))
    )


def _backward(call: Call, saved: Values, g: Array) -> Values:
    def dense(saved: Values, g: Array) -> Values:
        gradients = {}
        if "kernel" in call.wanted:
            hidden = _hidden(saved, call.settings["activation"])
            gradients["kernel"] = products.kernel_gradient(g, cast(hidden, g.dtype))
        if "kernel" in saved:
            # The hidden array is freed before its cotangent, which is as large, is made.
            gradients, saved, g = lax.optimization_barrier((gradients, saved, g))
            g_hidden = products.input_gradient(g, cast(saved["kernel"], g.dtype))
            gradients |= _through_activation(call, _inputs(saved), g_hidden)
        if "bias" in call.wanted:
            gradients["bias"] = sum_to_shape(widen(g), call.types["bias"].shape)
        return gradients

    if "kernel" not in call.types:
        return _through_activation(call, saved, g)
    return with_auto_sharding(dense, saved, g, out_specs=call.specs())


def _stock(
    activation: Activation = silu,
    kernel: Array | None = None,
    bias: Array | None = None,
    **inputs: Array,
) -> Array:
    own = _recognize(activation)
    function = OPS[own.name].stock if own else activation
    hidden = function(inputs["x"]) if "x" in inputs else function(inputs["gate"]) * inputs["up"]
    return hidden if kernel is None else hidden @ kernel + (0 if bias is None else bias)


def _declare(name: str, samples: list[Values], math: Math) -> Op:
    def check(values: Values) -> None:
        inputs = _inputs(values)
        check_broadcast(name, inputs)
        if "kernel" in values:
            shape = jnp.broadcast_shapes(*(array.shape for array in inputs.values()))
            products.check_kernel(name, next(iter(inputs)), shape, values["kernel"])
            features = values["kernel"].shape[1:]
            if values["bias"] is not None and jnp.shape(values["bias"]) != features:
                reject(name, "bias", f"of shape {features}", f"shape {jnp.shape(values['bias'])}")

    residuals = {"input": Residual(_save, _backward, recomputes=True, cheap_on_gpu=name == "gated")}
    return register(
        Op(name, _forward, residuals, check, _stock, samples, ("bias",), name == "gated", math=math)
    )


def _apply(
    op: Op,
    inputs: Values,
    parameters: Values,
    activation: Activation,
    residual: str | None,
    implementation: str | None,
) -> Array:
    if not callable(activation):
        reject(op.name, "activation", "an elementwise function", repr(activation), TypeError)
    operands = {**{name: as_array(op.name, name, x) for name, x in inputs.items()}, **parameters}
    if own := _recognize(activation):
        return apply(op, operands, residual, implementation, activation=own)
    if op.has_kernel and implementation in ("pallas", "interpret"):
        accepted = f"a jaxops function for implementation={implementation!r}"
        reject(op.name, "activation", accepted, repr(activation))

    def elementwise(x: Array) -> Array:
        if jnp.shape(out := activation(x)) != x.shape:
            got = f"one that maps shape {x.shape} to {jnp.shape(out)}"
            reject(op.name, "activation", "an elementwise function", got)
        return out

    return apply_checkpointed(op, operands, residual, implementation, activation=elementwise)


_DENSE = {"kernel": Draw(("features", 8), -0.3, 0.3), "bias": Draw((8,))}
_GATED = _declare(
    "gated",
    [{"gate": Draw(), "up": Draw()}],
    Math("out = activation(gate) * up", "dgate = g * up * slope(gate); dup = g * activation(gate)"),
)


def gated(
    gate: ArrayLike,
    up: ArrayLike,
    *,
    activation: Activation = silu,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``activation(gate) * up``. Residual: ``"input"``, which is ``gate`` and ``up`` alone.

    ``activation`` is any elementwise function, and receives float32 or wider. It may close over
    parameters, which get their gradients. The kernel needs a jaxops function, or a
    ``functools.partial`` of one.

    >>> print(jaxops.gated(jnp.array([-1.0, 2.0]), jnp.array([3.0, 3.0]), activation=jaxops.relu))
    [0. 6.]
    """
    return _apply(_GATED, {"gate": gate, "up": up}, {}, activation, residual, implementation)


_ACTIVATION_LINEAR = _declare(
    "activation_linear",
    [{"x": Draw(), **_DENSE, "activation": activation} for activation in (gelu, jnp.sin)],
    Math(
        "out = activation(x) @ kernel + bias",
        ("dx = g @ kernel.T * slope(x); dkernel = activation(x).T @ g; dbias = g"),
    ),
)


def activation_linear(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``activation(x) @ kernel + bias``, with ``activation`` as in ``gated``.

    Residual: ``"input"``. The backward pass repeats the activation, and never the product.

    >>> jaxops.activation_linear(jnp.ones((4, 8)), jnp.ones((8, 2)), activation=jaxops.gelu).shape
    (4, 2)
    """
    parameters = {"kernel": kernel, "bias": bias}
    return _apply(_ACTIVATION_LINEAR, {"x": x}, parameters, activation, residual, implementation)


_GATED_LINEAR = _declare(
    "gated_linear",
    [{"gate": Draw(low=-2, high=2), "up": Draw(low=-2, high=2), **_DENSE}],
    Math(
        "h = activation(gate) * up; out = h @ kernel + bias",
        (
            "dgate = g @ kernel.T * up * slope(gate); "
            "dup = g @ kernel.T * activation(gate); "
            "dkernel = h.T @ g"
        ),
    ),
)


def gated_linear(
    gate: ArrayLike,
    up: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Activation = silu,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``(activation(gate) * up) @ kernel + bias``, with ``activation`` as in ``gated``.

    Residual: ``"input"``. The backward pass repeats the gating, and never the product.

    >>> jaxops.gated_linear(jnp.ones((4, 8)), jnp.ones((4, 8)), jnp.ones((8, 2))).shape
    (4, 2)
    """
    inputs, parameters = {"gate": gate, "up": up}, {"kernel": kernel, "bias": bias}
    return _apply(_GATED_LINEAR, inputs, parameters, activation, residual, implementation)
