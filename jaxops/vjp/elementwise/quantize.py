"""Learned step size quantisation (LSQ), after Esser et al., with a learned zero point."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._base.checks import (
    as_operand,
    check_known,
    is_number,
)
from jaxops._base.dtypes import widen
from jaxops._base.options import check_choice
from jaxops._dispatch.choice import WIDE_ROWS, GpuKernels
from jaxops._formula.fusion import Backend
from jaxops._formula.stable_math import (
    keep_where,
    select,
    zero_where,
)
from jaxops.vjp.core.apply import apply
from jaxops.vjp.core.record import Draw, Math
from jaxops.vjp.elementwise.piecewise import stock_clip
from jaxops.vjp.elementwise.rules import Formula, Rule, declare

_ROUNDING = {
    "half_away": lax.RoundingMethod.AWAY_FROM_ZERO,
    "half_even": lax.RoundingMethod.TO_NEAREST_EVEN,
}


def lsq_quantize(
    x: ArrayLike,
    scale: ArrayLike,
    zero_point: ArrayLike = 0.0,
    *,
    qmin: ArrayLike,
    qmax: ArrayLike,
    grad_scale: ArrayLike = 1.0,
    rounding: str = "half_away",
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """Fake-quantise ``x`` to a grid whose step and offset can be learned.

    With ``v = x / scale + zero_point`` and ``q = round(clip(v, qmin, qmax))``, the result is
    ``(q - zero_point) * scale``, in the dtype of ``x``. The rounding is straight-through:

    ==========  =====================  ==================
    slope in    ``qmin <= v <= qmax``  outside
    ==========  =====================  ==================
    x           1                      0
    scale       ``q - v``              ``q - zero_point``
    zero_point  0                      ``-scale``
    ==========  =====================  ==================

    Residual: ``"input"``.

    Args:
        scale, zero_point: broadcast against ``x``: per tensor, per channel or per group.
        grad_scale: multiplies the gradients of ``scale`` and ``zero_point``.
        rounding: ``"half_away"`` from zero, or ``"half_even"`` as ONNX runtimes round.

    >>> print(jaxops.lsq_quantize(jnp.array([0.3, 0.8, 9.0]), 0.5, qmin=-8, qmax=7))
    [0.5 1.  3.5]
    """
    name = "lsq_quantize"
    check_choice(name, "rounding", rounding, tuple(_ROUNDING))
    if is_number(scale):
        check_known(name, "scale", scale, "positive", lambda scale: scale > 0)
    qmax = as_operand(name, "qmax", qmax)
    if not isinstance(qmax, jax.core.Tracer):
        check_known(
            name, "qmin", qmin, f"at most qmax={qmax}", lambda qmin: qmin <= np.asarray(qmax)
        )
    if isinstance(grad_scale := as_operand(name, "grad_scale", grad_scale), jax.core.Tracer):
        grad_scale = lax.stop_gradient(grad_scale)  # The value does not depend on it.
    operands = {"x": x, "scale": scale, "zero_point": zero_point}
    operands |= {"qmin": qmin, "qmax": qmax, "grad_scale": grad_scale}
    return apply(_LSQ_QUANTIZE, operands, residual, implementation, rounding=rounding)


class _Grid(NamedTuple):
    """Where ``x`` falls on the integer grid."""

    position: Array  # It is clipped to the grid, and not yet rounded.
    code: Array
    below: Array
    above: Array
    inside: Array


def _locate(
    x: Array, scale: Array, zero_point: Array, qmin: Any, qmax: Any, rounding: str
) -> _Grid:
    # XLA would divide by a broadcast scale as x * (1 / scale), which moves near-ties.
    position = x / select(x == x, scale, x) + zero_point
    below, above = position < qmin, position > qmax
    inside = (position >= qmin) & (position <= qmax)
    position = select(below, qmin, select(above, qmax, position))
    return _Grid(position, lax.round(position, _ROUNDING[rounding]), below, above, inside)


@functools.partial(jax.jit, static_argnames=("qmin", "qmax"))
def codes(x: Array, scale: Array, zero_point: Array, qmin: int, qmax: int) -> Array:
    """The grid points that ``lsq_quantize`` rounds ``x`` to, as floats."""
    x, scale, zero_point = jnp.broadcast_arrays(widen(x), scale, zero_point)
    return _locate(x, scale, zero_point, qmin, qmax, "half_away").code


def straight_through(surrogate: Array, value: Array) -> Array:
    """``value``, with the derivatives of ``surrogate``."""
    finite = keep_where(jnp.isfinite(surrogate), surrogate)
    return lax.stop_gradient(value) + (finite - lax.stop_gradient(finite))


def _quantize(
    x: Array,
    scale: Array,
    zero_point: Array,
    qmin: Array,
    qmax: Array,
    grad_scale: Array,
    branch: _Grid,
) -> Array:
    scale = straight_through(scale * grad_scale, scale)
    zero_point = straight_through(zero_point * grad_scale, zero_point)
    unrounded = select(
        branch.inside,
        keep_where(branch.inside, x) / scale + zero_point,
        select(branch.below, qmin, qmax),
    )
    return (straight_through(unrounded, branch.code) - zero_point) * scale


# A second derivative must see the rounding and grad_scale in these formulas as the first one does,
# or the Hessian is not symmetric.
def _slowed(backend: Backend, parameter: Array, grad_scale: Array) -> Array:
    return backend.with_slope(parameter * jnp.ones_like(grad_scale), parameter, grad_scale)


def _scale_gradient(
    backend: Backend, g: Array, branch: _Grid, zero_point: Array, grad_scale: Array
) -> Array:
    code = backend.with_slope(branch.code, branch.position, 1.0)
    origin = select(branch.inside, branch.position, _slowed(backend, zero_point, grad_scale))
    return grad_scale * g * (code - origin)


def _zero_point_gradient(
    backend: Backend, g: Array, branch: _Grid, scale: Array, grad_scale: Array
) -> Array:
    return zero_where(branch.inside, -grad_scale * _slowed(backend, scale, grad_scale) * g)


def _qmin_gradient(
    backend: Backend, g: Array, branch: _Grid, scale: Array, grad_scale: Array
) -> Array:
    return keep_where(branch.below, g * _slowed(backend, scale, grad_scale))


def _qmax_gradient(
    backend: Backend, g: Array, branch: _Grid, scale: Array, grad_scale: Array
) -> Array:
    return keep_where(branch.above, g * _slowed(backend, scale, grad_scale))


_GRADIENTS: dict[str, Formula] = {
    "x": lambda g, branch: keep_where(branch.inside, g),
    "scale": _scale_gradient,
    "zero_point": _zero_point_gradient,
    "qmin": _qmin_gradient,
    "qmax": _qmax_gradient,
}


def _stock(
    x: Array,
    scale: Array,
    zero_point: ArrayLike = 0.0,
    *,
    qmin: int,
    qmax: int,
    grad_scale: float = 1.0,
) -> Array:
    """LSQ as it is usually written with ``stop_gradient``."""

    def slowed(parameter: Any) -> Array:
        return parameter * grad_scale + lax.stop_gradient(parameter - parameter * grad_scale)

    scale, zero_point = slowed(scale), slowed(zero_point)
    position = stock_clip(x / scale + zero_point, qmin, qmax)
    return (position + lax.stop_gradient(lax.round(position) - position) - zero_point) * scale


_LSQ_QUANTIZE = declare(
    lsq_quantize,
    operands=("x", "scale", "zero_point", "qmin", "qmax", "grad_scale"),
    value=_quantize,
    branch=_locate,
    rules={"input": Rule(_GRADIENTS)},
    promotes=False,
    gpu_kernels=GpuKernels(backward_widths=WIDE_ROWS),
    straight_through=True,
    tuning_sample={"x": Draw(), "scale": Draw(("features",), 0.2, 0.6), "qmin": -8, "qmax": 7},
    samples=[
        {"x": Draw(), "scale": Draw((), 0.3, 0.4), "qmin": -8, "qmax": 7},
        {
            "x": Draw(),
            "scale": Draw(("features",), 0.2, 0.6),
            "zero_point": Draw(("features",), 5, 9),
            "qmin": 0,
            "qmax": 15,
            "grad_scale": 0.25,
        },
    ],
    stock=_stock,
    math=Math(
        "v = x / scale + zero_point; q = round(clip(v, qmin, qmax)); "
        "out = (q - zero_point) * scale",
        "inside = (v >= qmin) * (v <= qmax); dx = g * inside; "
        "dscale = grad_scale * g * (q - where(inside, v, zero_point))",
    ),
)
