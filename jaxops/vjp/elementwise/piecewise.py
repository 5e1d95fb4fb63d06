"""Piecewise-linear ops: one or two bits per element decide the slope."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._formula.stable_math import (
    keep_where,
    select,
    zero_where,
)
from jaxops.vjp.core.apply import apply
from jaxops.vjp.core.record import Draw, Math
from jaxops.vjp.elementwise.rules import Formula, Rule, declare, from_input


def _rules(
    gradient: Formula, branch_from_output: Formula | None = None, bits: int = 1
) -> dict[str, Rule]:
    rules = {"mask": Rule({"x": gradient}, bits=bits)} | from_input(gradient)
    if branch_from_output is not None:
        rules["output"] = Rule({"x": gradient}, branch=branch_from_output)
    return rules


def _flat_outside(branch: Array, sloped: Array, low: float, high: float | None = None) -> Array:
    """``sloped``, clipped; JAX differentiates it as flat wherever ``branch`` is false."""
    return select(branch, sloped, lax.stop_gradient(jnp.clip(sloped, low, high)))


def _unit_slope_inside(g: Array, branch: Array) -> Array:
    return keep_where(branch, g)


def relu(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """``max(x, 0)``, with slope 0 at 0.

    Residuals: ``"mask"`` (1 bit per element), ``"input"``, ``"output"``.

    >>> print(jax.grad(lambda x: jaxops.relu(x).sum())(jnp.array([-1.0, 0.0, 2.0])))
    [0. 0. 1.]
    """
    return apply(_RELU, {"x": x}, residual, implementation)


_RELU = declare(
    relu,
    value=lambda x, branch: _flat_outside(branch, x, 0),
    branch=lambda x: x > 0,
    rules=_rules(_unit_slope_inside, branch_from_output=lambda out: out > 0),
    keeps_integers=True,
    stock=jax.nn.relu,
    math=Math("out = maximum(x, 0)", "dx = g * (x > 0)"),
)


def relu6(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """``min(max(x, 0), 6)``, with slope 0 at 0 and at 6.

    Residuals: ``"mask"`` (1 bit per element), ``"input"``, ``"output"``.

    >>> print(jaxops.relu6(jnp.array([-1.0, 3.0, 7.0])))
    [0. 3. 6.]
    """
    return apply(_RELU6, {"x": x}, residual, implementation)


_RELU6 = declare(
    relu6,
    value=lambda x, branch: _flat_outside(branch, x, 0, 6),
    branch=lambda x: (x > 0) & (x < 6),
    rules=_rules(_unit_slope_inside, branch_from_output=lambda out: (out > 0) & (out < 6)),
    samples=[{"x": Draw(low=-3, high=9)}],
    stock=jax.nn.relu6,
    math=Math("out = clip(x, 0, 6)", "dx = g * (x > 0) * (x < 6)"),
)


def leaky_relu(
    x: ArrayLike,
    negative_slope: ArrayLike = 0.01,
    *,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``x`` where it is positive, else ``negative_slope * x``, whose slope also holds at 0.

    Residuals: ``"mask"`` (1 bit per element), ``"input"``, ``"output"``. The output tells the two
    sides apart only if ``negative_slope`` is a Python number of at least 0; otherwise the mask is
    saved. Differentiating ``negative_slope`` saves the input.

    >>> print(f"{jax.grad(jaxops.leaky_relu)(-2.0, 0.1):.4f}")
    0.1000
    """
    return apply(_LEAKY_RELU, {"x": x, "negative_slope": negative_slope}, residual, implementation)


def _leaky_relu(x: Array, negative_slope: Array, branch: Array) -> Array:
    unused = branch | ((negative_slope == 0) & (x == -jnp.inf))
    return select(branch, x, negative_slope * select(unused, 0, x))


def _leaky_relu_gradient(g: Array, branch: Array, negative_slope: Array) -> Array:
    return select(branch, g, negative_slope * g)


def _negative_slope_gradient(g: Array, x: Array, branch: Array) -> Array:
    # Both factors are masked, as forward mode meets them in the opposite order.
    return zero_where(branch, g) * zero_where(branch, x)


_LEAKY_RELU = declare(
    leaky_relu,
    operands=("x", "negative_slope"),
    value=_leaky_relu,
    branch=lambda x: x > 0,
    rules={
        "mask": Rule({"x": _leaky_relu_gradient}, bits=1),
        "input": Rule({"x": _leaky_relu_gradient, "negative_slope": _negative_slope_gradient}),
        "output": Rule(
            {"x": _leaky_relu_gradient},
            branch=lambda out: out > 0,
            holds=lambda negative_slope: negative_slope >= 0,
        ),
    },
    samples=[
        {"x": Draw(), "negative_slope": 0.2},
        {"x": Draw(), "negative_slope": Draw(("features",), -1, 1)},
    ],
    stock=jax.nn.leaky_relu,
    math=Math(
        "out = where(x > 0, x, negative_slope * x)", "dx = g * where(x > 0, 1, negative_slope)"
    ),
)


def hard_tanh(
    x: ArrayLike, *, residual: str | None = None, implementation: str | None = None
) -> Array:
    """``x`` clipped to [-1, 1], with slope 1 on the bounds.

    Residuals: ``"mask"`` (1 bit per element), ``"input"``.

    >>> print(jaxops.hard_tanh(jnp.array([-2.0, 0.5, 2.0])))
    [-1.   0.5  1. ]
    """
    return apply(_HARD_TANH, {"x": x}, residual, implementation)


_HARD_TANH = declare(
    hard_tanh,
    value=lambda x, branch: _flat_outside(branch, x, -1, 1),
    branch=lambda x: ~(jnp.abs(x) > 1),
    rules=_rules(_unit_slope_inside),
    keeps_integers=True,
    samples=[{"x": Draw(low=-2, high=2)}],
    stock=jax.nn.hard_tanh,
    math=Math("out = clip(x, -1, 1)", "dx = g * (abs(x) <= 1)"),
)


def hard_sigmoid(
    x: ArrayLike, *, residual: str | None = None, implementation: str | None = None
) -> Array:
    """``relu6(x + 3) / 6``, with slope 0 at -3 and at 3.

    Residuals: ``"mask"`` (1 bit per element), ``"input"``, ``"output"``.

    >>> print(f"{jax.grad(jaxops.hard_sigmoid)(0.0):.4f}")
    0.1667
    """
    return apply(_HARD_SIGMOID, {"x": x}, residual, implementation)


def _hard_sigmoid(x: Array, branch: Array) -> Array:
    # Measured from the nearer kink, so that no input between the kinks rounds to 0 or 1.
    return _flat_outside(branch, select(x > 0, 1 - (3 - x) / 6, (x + 3) / 6), 0, 1)


_HARD_SIGMOID = declare(
    hard_sigmoid,
    value=_hard_sigmoid,
    branch=lambda x: jnp.abs(x) < 3,
    rules=_rules(
        lambda g, branch: keep_where(branch, g / 6),
        branch_from_output=lambda out: (out > 0) & (out < 1),
    ),
    stock=jax.nn.hard_sigmoid,
    math=Math("out = clip(x + 3, 0, 6) / 6", "dx = g * (abs(x) < 3) / 6"),
)


def clip(
    x: ArrayLike,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    *,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``x`` limited to ``[min, max]``, with slope 1 on a bound (``jnp.clip`` has 0.5).

    Residuals: ``"mask"`` (1 bit per element), ``"input"``. Differentiating a bound saves the input.

    >>> print(f"{jax.grad(jaxops.clip)(1.0, -1.0, 1.0):.4f}")
    1.0000
    """
    return apply(_CLIP, {"x": x, "min": min, "max": max}, residual, implementation)


class _Clipped(NamedTuple):
    value: Array
    at_min: Array  # The lower bound acts here, unless the upper one does too.
    at_max: Array


def _clip(x: Array, min: Array | None, max: Array | None) -> _Clipped:
    """A NaN bound always acts. As in NumPy, the upper bound wins if the two cross."""
    at_min = at_max = x < x
    if min is not None:
        at_min = (x < min) | (min != min)
        x = select(at_min, min, x)
    if max is not None:
        at_max = (x > max) | (max != max)
        x = select(at_max, max, x)
    return _Clipped(x, at_min, at_max)


def _is_clipped(x: Array, min: Array | None, max: Array | None) -> Array:
    clipped = _clip(x, min, max)
    return clipped.at_min | clipped.at_max


def _clip_gradient(g: Array, branch: Array) -> Array:
    return zero_where(branch, g)


def _min_gradient(g: Array, x: Array, min: Array, max: Array | None) -> Array:
    clipped = _clip(x, min, max)
    return keep_where(clipped.at_min & ~clipped.at_max, g)


def _max_gradient(g: Array, x: Array, min: Array | None, max: Array) -> Array:
    return keep_where(_clip(x, min, max).at_max, g)


def stock_clip(x: Array, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Array:
    """``jnp.clip``, but with all of the slope going to an ``x`` that lies on a bound."""
    clipped = jnp.clip(x, min, max)
    return jnp.where(clipped == x, x, clipped)


_CLIP = declare(
    clip,
    operands=("x", "min", "max"),
    optional=("min", "max"),
    value=lambda x, min, max: _clip(x, min, max).value,
    branch=_is_clipped,
    rules={
        "mask": Rule({"x": _clip_gradient}, bits=1),
        "input": Rule({"x": _clip_gradient, "min": _min_gradient, "max": _max_gradient}),
    },
    keeps_integers=True,
    samples=[
        {"x": Draw(), "min": -1.3},
        {"x": Draw(), "min": Draw(("features",), -3, 0), "max": Draw((), 1, 2)},
    ],
    stock=stock_clip,
    math=Math("out = minimum(maximum(x, min), max)", "dx = g * (x >= min) * (x <= max)"),
)


def abs(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """``|x|``, with slope 0 at 0 (``jnp.abs`` has 1).

    Residuals: ``"mask"`` (2 bits per element), ``"input"``.

    >>> print(f"{jax.grad(jaxops.abs)(0.0):.4f}")
    0.0000
    """
    return apply(_ABS, {"x": x}, residual, implementation)


_ZERO, _POSITIVE, _NEGATIVE = range(3)


def _abs_gradient(g: Array, branch: Array) -> Array:
    return keep_where(branch != _ZERO, select(branch == _POSITIVE, g, -g))


_ABS = declare(
    abs,
    value=lambda x: zero_where(x == 0, jnp.abs(x)),
    branch=lambda x: select(x == 0, _ZERO, select(x > 0, _POSITIVE, _NEGATIVE)),
    rules=_rules(_abs_gradient, bits=2),
    keeps_integers=True,
    stock=lambda x: jnp.abs(x),
    math=Math("out = abs(x)", "dx = g * sign(x)"),
)
