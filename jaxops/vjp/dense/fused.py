"""Activations fused with what follows them: the backward pass computes the activation again."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._base.checks import (
    as_array,
    check_broadcast,
    reject,
)
from jaxops._base.dtypes import add_bias, cast, compute_dtype, float_dtype, widen
from jaxops._base.shapes import sum_to_shape
from jaxops._base.sharding import explicit_spec, free_entry, shard_alike, with_auto_sharding
from jaxops._dispatch.choice import (
    GpuKernels,
)
from jaxops._formula.fusion import Backend, Values, fuse
from jaxops.vjp.core.apply import apply, apply_checkpointed
from jaxops.vjp.core.call import Call
from jaxops.vjp.core.record import Draw, Math, Op, Residual, Saved, register
from jaxops.vjp.dense import products
from jaxops.vjp.dense.activation import Activation, BoundOp, as_bound_op
from jaxops.vjp.elementwise.gated_activations import gelu, silu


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
    parameters, which get their gradients. The kernel needs a jaxops function, one made by
    ``elementwise``, or a ``functools.partial`` of either.

    >>> print(jaxops.gated(jnp.array([-1.0, 2.0]), jnp.array([3.0, 3.0]), activation=jaxops.relu))
    [0. 6.]
    """
    return _apply(_GATED, {"gate": gate, "up": up}, {}, activation, residual, implementation)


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
    if bound := as_bound_op(activation):
        return apply(op, operands, residual, implementation, activation=bound)
    if op.gpu_kernels is not None and implementation in ("pallas", "interpret"):
        accepted = f"a jaxops function for implementation={implementation!r}"
        reject(op.name, "activation", accepted, repr(activation))

    def elementwise(x: Array) -> Array:
        if jnp.shape(out := activation(x)) != x.shape:
            got = f"one that maps shape {x.shape} to {jnp.shape(out)}"
            reject(op.name, "activation", "an elementwise function", got)
        return out

    return apply_checkpointed(op, operands, residual, implementation, activation=elementwise)


def _activated(activation: Activation, x: Array) -> Array:
    return cast(activation(widen(x)), float_dtype(x.dtype))


def _activated_gradients(activation: BoundOp, backend: Backend, g: Array, x: Array) -> Values:
    return {"x": activation.gradient(backend, g, x)}


def _gating(activation: Activation, gate: Array, up: Array) -> Array:
    dtype = float_dtype(jnp.result_type(gate, up))
    alike = shard_alike({"gate": gate, "up": up})
    gate, up = (cast(array, compute_dtype(dtype)) for array in alike.values())
    return cast(activation(gate) * up, dtype)


def _gating_gradients(
    activation: BoundOp, backend: Backend, g: Array, gate: Array, up: Array
) -> Values:
    gate = cast(gate, g.dtype)
    return {"gate": activation.gradient(backend, g * up, gate), "up": g * activation(gate)}


class _Hidden(NamedTuple):
    """The elementwise part of an op. Both functions take the activation first."""

    value: Callable[..., Array]
    gradients: Callable[..., Values]

    def backward(
        self, call: Call, g: Array, activation: BoundOp, with_value: bool = False, **inputs: Array
    ) -> Values:
        """The gradients of the inputs. ``with_value`` adds ``hidden``, from the same pass."""
        types = {name: t for name, t in call.gradient_types().items() if name in inputs}
        if with_value:
            dtype = float_dtype(jnp.result_type(*inputs.values()))
            types["hidden"] = jax.ShapeDtypeStruct(g.shape, dtype)

        def formula(backend: Backend, g: Array, **inputs: Array) -> Values:
            value = {"hidden": self.value(activation, **inputs)} if with_value else {}
            return {**self.gradients(activation, backend, g, **inputs), **value}

        return fuse(
            call.run_backward, formula, {"g": g, **inputs}, types, recomputes_from=("x", "gate")
        )


_ACTIVATED, _GATING = _Hidden(_activated, _activated_gradients), _Hidden(_gating, _gating_gradients)


def _save_gated(call: Call, gate: Array, up: Array, activation: BoundOp) -> Saved:
    return Saved(_gating(activation, gate, up), {"gate": gate, "up": up})


def _linear(
    part: _Hidden, kernel: Array, bias: Array | None, activation: Activation, **inputs: Array
) -> Array:
    def dense(hidden: Array, kernel: Array, bias: Array | None) -> Array:
        dtype = jnp.result_type(hidden, kernel, *([] if bias is None else [bias]))
        out = products.project(cast(hidden, dtype), cast(kernel, dtype))
        return out if bias is None else add_bias(out, bias)

    hidden = part.value(activation, **inputs)
    leading = explicit_spec(hidden)[:-1]
    spec = jax.P(*leading, free_entry(explicit_spec(kernel)[-1], leading))
    return with_auto_sharding(dense, hidden, kernel, bias, out_specs=spec)


def _save_linear(
    part: _Hidden,
    call: Call,
    kernel: Array,
    bias: Array | None,
    activation: BoundOp,
    **inputs: Array,
) -> Saved:
    wants_inputs = any(name in inputs for name in call.wanted)
    reused: dict[str, Any] = inputs if wants_inputs or "kernel" in call.wanted else {}
    out = _linear(part, kernel, bias, activation, **inputs)
    return Saved(out, reused | {"kernel": kernel if wants_inputs else None})


def _linear_backward(
    part: _Hidden, call: Call, g: Array, kernel: Array | None, activation: BoundOp, **inputs: Array
) -> Values:
    def kernel_gradient(g: Array, hidden: Array) -> Array:
        return with_auto_sharding(
            products.kernel_gradient, g, hidden, out_specs=call.spec("kernel")
        )

    def input_gradients(g: Array, kernel: Array, inputs: Values) -> Values:
        g_hidden = products.input_gradient(g, cast(kernel, g.dtype))
        return part.backward(call, g_hidden, activation, **inputs)

    def of_kernel(g: Array, kernel: Array | None, inputs: Values) -> Values:
        hidden = cast(part.value(activation, **inputs), g.dtype)
        return {"kernel": call.sum_over_batch("kernel", kernel_gradient, g, hidden)}

    def of_inputs(g: Array, kernel: Array | None, inputs: Values) -> Values:
        specs = {name: call.spec(name) for name in call.wanted if name in inputs}
        return with_auto_sharding(input_gradients, g, kernel, inputs, out_specs=specs)

    def in_one_pass(g: Array, kernel: Array, inputs: Values) -> Values:
        g_hidden = products.input_gradient(g, cast(kernel, g.dtype))
        found = dict(part.backward(call, g_hidden, activation, with_value=True, **inputs))
        hidden = cast(found.pop("hidden"), g.dtype)
        return found | {"kernel": products.kernel_gradient(g, hidden)}

    gradients: dict[str, Any] = {}
    wants_both = "kernel" in call.wanted and kernel is not None
    if wants_both and call.request.device.is_gpu and not call.shared:
        # XLA takes the bias gradient of the layer before in the same launch, as no kernel could.
        specs = {name: call.spec(name) for name in call.wanted if name != "bias"}
        gradients = {**with_auto_sharding(in_one_pass, g, kernel, inputs, out_specs=specs)}
    elif wants_both:
        # The hidden array and its cotangent are as large as each other, so a barrier keeps them
        # apart in time. Under a vmap the kernel's product is put off, so it comes second.
        first, second = (
            (of_inputs, of_kernel) if "kernel" in call.shared else (of_kernel, of_inputs)
        )
        done, g, kernel, inputs = lax.optimization_barrier(
            (first(g, kernel, inputs), g, kernel, inputs)
        )
        gradients = {**done, **second(g, kernel, inputs)}
    elif inputs:
        gradients = {**(of_kernel if kernel is None else of_inputs)(g, kernel, inputs)}
    if "bias" in call.wanted:
        gradients["bias"] = sum_to_shape(widen(g), call.types["bias"].shape)
    return gradients


def _check_linear(
    op: str, kernel: Array, bias: Array | None, activation: Activation, **inputs: Array
) -> None:
    check_broadcast(op, **inputs)
    shape = jnp.broadcast_shapes(*(array.shape for array in inputs.values()))
    products.check_kernel(op, next(iter(inputs)), shape, kernel)
    if bias is not None and jnp.shape(bias) != kernel.shape[1:]:
        reject(op, "bias", f"of shape {kernel.shape[1:]}", f"shape {jnp.shape(bias)}")


def _declare_linear(function: Callable[..., Array], part: _Hidden, **record: Any) -> Op:
    save, backward = (
        functools.partial(_save_linear, part),
        functools.partial(_linear_backward, part),
    )
    op = Op(
        function,
        functools.partial(_linear, part),
        {"input": Residual(save, backward, recomputes=True)},
        functools.partial(_check_linear, function.__name__),
        optional=("bias",),
        **record,
    )
    return register(op)


def _stock_of(activation: Activation) -> Activation:
    bound = as_bound_op(activation)
    return functools.partial(bound.op.stock, **dict(bound.arguments)) if bound else activation


def _stock_gated(gate: Array, up: Array, activation: Activation = silu) -> Array:
    return _stock_of(activation)(gate) * up


def _stock_activation_linear(
    x: Array, kernel: Array, bias: ArrayLike = 0, *, activation: Activation
) -> Array:
    return _stock_of(activation)(x) @ kernel + bias


def _stock_gated_linear(
    gate: Array, up: Array, kernel: Array, bias: ArrayLike = 0, activation: Activation = silu
) -> Array:
    return _stock_gated(gate, up, activation) @ kernel + bias


_DENSE = {"kernel": Draw(("features", 8), -0.3, 0.3), "bias": Draw((8,))}

_GATED = register(
    Op(
        gated,
        _gating,
        {"input": Residual(_save_gated, _GATING.backward, recomputes=True, barriers_on_gpu=False)},
        check=lambda gate, up, activation: check_broadcast("gated", gate=gate, up=up),
        gpu_kernels=GpuKernels(),
        samples=[{"gate": Draw(), "up": Draw()}],
        stock=_stock_gated,
        math=Math(
            "out = activation(gate) * up",
            "dgate = g * up * slope(gate); dup = g * activation(gate)",
        ),
    )
)
_ACTIVATION_LINEAR = _declare_linear(
    activation_linear,
    _ACTIVATED,
    samples=[{"x": Draw(), **_DENSE, "activation": activation} for activation in (gelu, jnp.sin)],
    stock=_stock_activation_linear,
    math=Math(
        "out = activation(x) @ kernel + bias",
        "dx = g @ kernel.T * slope(x); dkernel = activation(x).T @ g; dbias = g",
    ),
)
_GATED_LINEAR = _declare_linear(
    gated_linear,
    _GATING,
    samples=[{"gate": Draw(low=-2, high=2), "up": Draw(low=-2, high=2), **_DENSE}],
    stock=_stock_gated_linear,
    math=Math(
        "h = activation(gate) * up; out = h @ kernel + bias",
        "dgate = g @ kernel.T * up * slope(gate); dup = g @ kernel.T * activation(gate); "
        "dkernel = h.T @ g",
    ),
)
