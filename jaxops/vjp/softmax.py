"""Softmax and log-softmax."""

import functools
from collections.abc import Callable, Sequence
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
from jaxops._base.dtypes import cast, compute_dtype, float_dtype
from jaxops._dispatch.choice import (
    WIDE_ROWS,
    GpuKernels,
)
from jaxops._formula.fusion import Backend, Runner, Values, evaluate, fuse
from jaxops._formula.stable_math import (
    below_infinity,
    nonzero,
    select,
    zero_where,
)
from jaxops.vjp.core.apply import apply
from jaxops.vjp.core.call import Call
from jaxops.vjp.core.record import Draw, Math, Op, Residual, Saved, register

Axes = tuple[int, ...]
Formula = Callable[..., Array]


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
    nothing but -inf, gives -inf and a zero gradient. Residuals: ``"output"``, ``"input"``, and
    ``"exponentials"``, which is what JAX saves and the default on a CPU.

    >>> print(jaxops.log_softmax(jnp.array([0.0, -jnp.inf])))
    [  0. -inf]
    """
    return _apply(_LOG_SOFTMAX, x, axis, where, residual, implementation)


def _apply(
    op: Op, x: ArrayLike, axis: Any, where: Any, residual: str | None, implementation: str | None
) -> Array:
    x = as_array(op.name, "x", x)
    operands = {"x": x, "where": None if where is None else as_array(op.name, "where", where)}
    return apply(op, operands, residual, implementation, axes=as_axes(op.name, axis, x))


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


def _log_softmax_parts(backend: Backend, shifted: Array, where: Array | None) -> dict[str, Array]:
    weights = jnp.exp(shifted)
    total = backend.nonzero_sum(weights)
    # The maximum and the logarithm stay apart: added, the maximum can swallow the other.
    out = _masked(shifted - jnp.log(total), where, -jnp.inf)
    return {"out": out, "weights": weights, "total": total}


def _log_softmax(backend: Backend, x: Array, where: Array | None) -> Array:
    return _log_softmax_parts(backend, _shifted(backend, x, where), where)["out"]


def _with_exponentials(backend: Backend, x: Array, where: Array | None) -> dict[str, Array]:
    # This is _shifted with selects. A CPU then makes it for each reader, and does not store it.
    x, largest = _masked(x, where, -jnp.inf), float(jnp.finfo(x.dtype).max)
    x, peak = (select(a > largest, largest, a) for a in (x, backend.max(x, at_least=-largest)))
    return _log_softmax_parts(backend, x - peak, where)


def _softmax_gradient(backend: Backend, g: Array, weights: Array, normalize: bool) -> Array:
    """With ``normalize``, ``weights`` need only be proportional to the probabilities."""
    # Each use of g has its own select: XLA would store a shared one.
    if not normalize:
        return zero_where(weights == 0, weights * (g - backend.weighted_sum(g, weights)))
    g_total, total = backend.sum(zero_where(weights == 0, g * weights), weights)
    inverse = 1 / nonzero(total)
    return zero_where(weights == 0, weights * inverse * (g - g_total * inverse))


def _softmax_from_output(backend: Backend, g: Array, out: Array, is_narrow: bool) -> Array:
    # Normalising again removes most of the error of a saved 16-bit output.
    return _softmax_gradient(backend, g, out, normalize=is_narrow)


def _softmax_from_input(backend: Backend, g: Array, x: Array, where: Array | None) -> Array:
    return _softmax_gradient(backend, g, jnp.exp(_shifted(backend, x, where)), normalize=True)


def _log_softmax_gradient(backend: Backend, g: Array, shifted: Array, where: Array | None) -> Array:
    """``shifted`` is the output plus any number per row."""
    g, weights = _masked(g, where, 0), jnp.exp(shifted)
    total, g_total = backend.sum(weights, g)  # A total of 0 marks a row with nothing left.
    return _masked(zero_where(total == 0, g - weights * (g_total / nonzero(total))), where, 0)


def _log_softmax_from_output(
    backend: Backend, g: Array, out: Array, where: Array | None, is_narrow: bool
) -> Array:
    if is_narrow or not EXTREMA_KEEP_NAN:
        return _log_softmax_gradient(backend, g, out, where)
    g, empty = _masked(g, where, 0), backend.max(out) == -jnp.inf
    return _masked(zero_where(empty, g - jnp.exp(out) * backend.sum(g)[0]), where, 0)


def _log_softmax_from_input(backend: Backend, g: Array, x: Array, where: Array | None) -> Array:
    return _log_softmax_gradient(backend, g, _shifted(backend, x, where), where)


def _log_softmax_from_exponentials(
    backend: Backend, g: Array, weights: Array, total: Array, where: Array | None
) -> Array:
    g, empty = _masked(g, where, 0), total < 0.5  # The largest weight of any other row is 1.
    return _masked(zero_where(empty, g - weights * (backend.sum(g)[0] / total)), where, 0)


def _forward(value: Formula, run: Runner, x: Array, where: Array | None, axes: Axes) -> Array:
    def formula(backend: Backend, x: Array, where: Array | None) -> dict[str, Array]:
        return {"out": value(backend, x, where)}

    x = cast(x, float_dtype(x.dtype))
    outputs = {"out": jax.ShapeDtypeStruct(x.shape, x.dtype)}
    return fuse(run, formula, {"x": x, "where": where}, outputs, axes=axes)["out"]


def _backward(gradient: Formula, call: Call, g: Array, axes: Axes, **saved: Any) -> Values:
    def formula(backend: Backend, **operands: Any) -> dict[str, Array]:
        return {"x": gradient(backend, **operands)}

    return fuse(call.run_backward, formula, {"g": g, **saved}, call.gradient_types(), axes=axes)


def _input_residual(value: Formula, gradient: Formula) -> Residual:
    def save(call: Call, x: Array, where: Array | None, axes: Axes) -> Saved:
        return Saved(_forward(value, call.run_forward, x, where, axes), {"x": x, "where": where})

    return Residual(save, functools.partial(_backward, gradient), recomputes=True)


def _output_residual(value: Formula, gradient: Formula, *, reads_where: bool) -> Residual:
    def save(call: Call, x: Array, where: Array | None, axes: Axes) -> Saved:
        out = _forward(value, call.run_forward, x, where, axes)
        return Saved(out, {"out": out, "where": where} if reads_where else {"out": out})

    def backward(call: Call, g: Array, axes: Axes, **saved: Any) -> Values:
        formula = functools.partial(gradient, is_narrow=g.dtype.itemsize < 4)
        return _backward(formula, call, g, axes, **saved)

    return Residual(save, backward, output_barrier=True)


def _save_exponentials(call: Call, x: Array, where: Array | None, axes: Axes) -> Saved:
    x = cast(x, float_dtype(x.dtype))
    rows = [1 if axis - x.ndim in axes else size for axis, size in enumerate(x.shape)]
    whole = jax.ShapeDtypeStruct(x.shape, x.dtype)
    total = jax.ShapeDtypeStruct(rows, compute_dtype(x.dtype))
    outputs = {"out": whole, "weights": whole, "total": total}
    operands = {"x": x, "where": where}
    parts = fuse(
        call.run_forward, _with_exponentials, operands, outputs, axes=axes, row_values=("total",)
    )
    # The forward pass stores the weights anyway, so they need no barrier.
    return Saved(parts.pop("out"), {**parts, "where": where})


# These two change no value, but give JAX's own gradient the zeros that the rules give.
def _differentiable_softmax(x: Array, where: Array | None, axes: Axes) -> Array:
    out = _forward(_softmax, evaluate, x, where, axes)
    return select(out == 0, lax.stop_gradient(out), out)


def _differentiable_log_softmax(x: Array, where: Array | None, axes: Axes) -> Array:
    out = _forward(_log_softmax, evaluate, x, where, axes)
    return select((out == -jnp.inf).all(axes, keepdims=True), lax.stop_gradient(out), out)


def _declare(function: Formula, value: Formula, **record: Any) -> Op:
    def check(x: Array, where: Array | None, axes: Axes) -> None:
        if where is not None:
            if where.dtype != jnp.bool_:
                reject(function.__name__, "where", "boolean", f"dtype {where.dtype}", TypeError)
            check_broadcasts_to(function.__name__, "where", where, x.shape)

    # Up to 16,384 columns, XLA makes one kernel of the forward pass itself.
    kernels = GpuKernels(range(16384 + 1, 2**31), WIDE_ROWS, has_triton=True)
    masked = {"x": Draw(("batch", "features", 3)), "where": Draw(("features", 3), kind="bool")}
    op = Op(
        function,
        functools.partial(_forward, value, evaluate),
        check=check,
        optional=("where",),
        gpu_kernels=kernels,
        samples=[{"x": Draw()}, {**masked, "axis": 1}],
        **record,
    )
    return register(op)


_SOFTMAX = _declare(
    softmax,
    _softmax,
    residuals={
        "output": _output_residual(_softmax, _softmax_from_output, reads_where=False),
        "input": _input_residual(_softmax, _softmax_from_input),
    },
    autodiff_forward=_differentiable_softmax,
    stock=jax.nn.softmax,
    math=Math("out = exp(x) / sum(exp(x))", "dx = out * (g - sum(g * out))"),
)
_LOG_SOFTMAX = _declare(
    log_softmax,
    _log_softmax,
    residuals={
        "output": _output_residual(_log_softmax, _log_softmax_from_output, reads_where=True),
        "input": _input_residual(_log_softmax, _log_softmax_from_input),
        "exponentials": Residual(
            _save_exponentials, functools.partial(_backward, _log_softmax_from_exponentials)
        ),
    },
    cpu_residual="exponentials",
    autodiff_forward=_differentiable_log_softmax,
    stock=jax.nn.log_softmax,
    math=Math("out = x - log(sum(exp(x)))", "dx = g - exp(out) * sum(g)"),
)
