"""Softmax and log-softmax."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._base.checks import (
    as_array,
    as_axes,
    check_broadcasts_to,
    reject,
)
from jaxops._base.compat import EXTREMA_KEEP_NAN
from jaxops._base.dtypes import cast, float_dtype
from jaxops._base.options import wants_autodiff
from jaxops._formula.fusion import Backend, Values
from jaxops._formula.stable_math import below_infinity, select
from jaxops.vjp.core.call import apply
from jaxops.vjp.core.record import (
    Call,
    Draw,
    Formula,
    Math,
    Op,
    Residual,
    Saved,
    call_by_name,
    fuse_forward,
    reads,
    register,
)
from jaxops.vjp.elementwise.rules import blocked


def nonzero(total: Array) -> Array:
    """A row's sum of weights as a divisor: a wholly masked row stays zero."""
    return select(total == 0, 1, total)


def _masked(x: Array, where: Array | None, fill: float) -> Array:
    return x if where is None else select(where, x, fill)


# The forward passes deal with infinities by arithmetic: a select on a row's maximum or sum would
# stop XLA from making one GPU kernel of the row.
def _shifted(backend: Backend, x: Array, where: Array | None) -> Array:
    x = below_infinity(_masked(x, where, -jnp.inf))
    return x - backend.max(x, at_least=float(jnp.finfo(x.dtype).min))


def _softmax(backend: Backend, x: Array, where: Array | None) -> Array:
    weights = jnp.exp(_shifted(backend, x, where))
    return _masked(weights / backend.nonzero_sum(weights), where, 0)


def _log_softmax(backend: Backend, x: Array, where: Array | None) -> Array:
    # The maximum and the logarithm stay apart: added, the maximum can swallow the other.
    shifted = _shifted(backend, x, where)
    return _masked(shifted - jnp.log(backend.nonzero_sum(jnp.exp(shifted))), where, -jnp.inf)


# With ``normalizes``, ``out`` need only be proportional to the probabilities. Normalising again
# removes most of the error of a saved 16-bit output, and lets the input share the formula.
def _softmax_gradient(backend: Backend, g: Array, out: Array, normalizes: bool) -> Array:
    # Each use of g has its own select: XLA would store a shared one.
    weighted, *total = backend.sum(blocked(g * out, out == 0), *[out] * normalizes)
    inverse = 1 / nonzero(total[0]) if normalizes else 1
    return blocked(out * inverse * (g - weighted * inverse), out == 0)


def _log_softmax_gradient(
    backend: Backend, g: Array, out: Array, where: Array | None, normalizes: bool
) -> Array:
    g, weights = _masked(g, where, 0), jnp.exp(out)
    if not normalizes and EXTREMA_KEEP_NAN:
        empty = backend.max(out) == -jnp.inf
        return _masked(blocked(g - weights * backend.sum(g)[0], empty), where, 0)
    total, g_total = backend.sum(weights, g)  # a total of 0 marks a row with nothing left
    return _masked(blocked(g - weights * (g_total / nonzero(total)), total == 0), where, 0)


def _declare(
    name: str, value: Formula, from_output: Formula, from_input: Formula, math: Math
) -> Op:
    def arrays(values: Values) -> dict[str, Array]:
        return {key: values[key] for key in ("x", "where") if values[key] is not None}

    def forward(values: Values, call: Call | None = None) -> Array:
        x = cast(values["x"], float_dtype(values["x"].dtype))
        out = fuse_forward(
            call,
            lambda known: {"out": call_by_name(value, known)},
            values,
            arrays(values) | {"x": x},
            {"out": jax.ShapeDtypeStruct(x.shape, x.dtype)},
            axes=values["axes"],
        )["out"]
        if not values["autodiff"]:
            return out
        # Changes no value, but gives JAX's own gradient the zeros that the rules give.
        empty = (_masked(x, values["where"], -jnp.inf) == -jnp.inf).all(
            values["axes"], keepdims=True
        )
        return select(
            empty | (out == 0) if name == "softmax" else empty, lax.stop_gradient(out), out
        )

    def residual(gradient: Formula) -> Residual:
        def save(call: Call, values: Values) -> Saved:
            out = forward(values, call)
            available = arrays(values) | {"out": out}
            return Saved(out, {k: v for k, v in available.items() if k in reads(gradient)}, {})

        def backward(call: Call, saved: Values, g: Array) -> Values:
            is_narrow = g.dtype.itemsize < 4
            return call.fuse(
                lambda known: {"x": call_by_name(gradient, {**known, "normalizes": is_narrow})},
                {**saved, "g": g},
                axes=call.settings["axes"],
            )

        return Residual(
            save, backward, recomputes="x" in reads(gradient), pins_output="out" in reads(gradient)
        )

    def check(values: Values) -> None:
        if (where := values["where"]) is not None:
            if where.dtype != jnp.bool_:
                reject(name, "where", "boolean", f"dtype {where.dtype}", TypeError)
            check_broadcasts_to(name, "where", where, values["x"].shape)

    residuals = {"output": residual(from_output), "input": residual(from_input)}
    samples: list[Values] = [
        {"x": Draw()},
        {
            "x": Draw(("batch", "features", 3)),
            "axis": 1,
            "where": Draw(("features", 3), kind="bool"),
        },
    ]
    return register(
        Op(name, forward, residuals, check, getattr(jax.nn, name), samples, ("where",), math=math)
    )


def _apply(
    op: Op, x: ArrayLike, axis: Any, where: Any, residual: str | None, implementation: str | None
) -> Array:
    axes = as_axes(op.name, axis, x)
    operands = {
        "x": as_array(op.name, "x", x),
        "where": None if where is None else as_array(op.name, "where", where),
    }
    autodiff = wants_autodiff(implementation)
    return apply(op, operands, residual, implementation, axes=axes, autodiff=autodiff)


_SOFTMAX = _declare(
    "softmax",
    _softmax,
    _softmax_gradient,
    lambda backend, g, x, where: _softmax_gradient(
        backend, g, jnp.exp(_shifted(backend, x, where)), True
    ),
    Math("out = exp(x) / sum(exp(x))", "dx = out * (g - sum(g * out))"),
)


def softmax(
    x: ArrayLike,
    axis: int | Sequence[int] | None = -1,
    where: ArrayLike | None = None,
    *,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``y = exp(x) / sum(exp(x))`` over ``axis``, with gradient ``y * (g - sum(g * y))``.

    Elements where ``where`` is false are left out and give 0. A row with nothing left, or nothing
    but -inf, gives zeros and a zero gradient. Residuals: ``"output"``, ``"input"``.

    >>> print(jaxops.softmax(jnp.zeros(3), where=jnp.array([True, True, False])))
    [0.5 0.5 0. ]
    """
    return _apply(_SOFTMAX, x, axis, where, residual, implementation)


_LOG_SOFTMAX = _declare(
    "log_softmax",
    _log_softmax,
    _log_softmax_gradient,
    lambda backend, g, x, where: _log_softmax_gradient(
        backend, g, _shifted(backend, x, where), where, True
    ),
    Math("out = x - log(sum(exp(x)))", "dx = g - exp(out) * sum(g)"),
)


def log_softmax(
    x: ArrayLike,
    axis: int | Sequence[int] | None = -1,
    where: ArrayLike | None = None,
    *,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``y = x - log(sum(exp(x)))`` over ``axis``, with gradient ``g - exp(y) * sum(g)``.

    Elements where ``where`` is false are left out and give -inf. A row with nothing left, or
    nothing but -inf, gives -inf and a zero gradient. Residuals: ``"output"``, ``"input"``.

    >>> print(jaxops.log_softmax(jnp.array([0.0, -jnp.inf])))
    [  0. -inf]
    """
    return _apply(_LOG_SOFTMAX, x, axis, where, residual, implementation)
