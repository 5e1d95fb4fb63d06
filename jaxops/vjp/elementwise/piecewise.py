"""Piecewise-linear ops: one or two bits per element decide the slope."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._formula.stable_math import select
from jaxops.vjp.core.call import apply
from jaxops.vjp.core.record import Draw, Formula, Math
from jaxops.vjp.elementwise.rules import Pointwise, Rule, blocked, passed


def _rules(gradient: Formula, from_output: Formula | None = None, bits: int = 1) -> dict[str, Rule]:
    rules = {"mask": Rule({"x": gradient}, bits=bits), "input": Rule({"x": gradient})}
    if from_output is not None:
        rules["output"] = Rule({"x": gradient}, branch=from_output)
    return rules


def _flat_outside(branch: Array, sloped: Array, low: float, high: float | None = None) -> Array:
    """``sloped``, clipped; JAX differentiates it as flat wherever ``branch`` is false."""
    return select(branch, sloped, lax.stop_gradient(jnp.clip(sloped, low, high)))


_RELU = Pointwise(
    "relu",
    value=lambda x, branch: _flat_outside(branch, x, 0),
    branch=lambda x: x > 0,
    rules=_rules(passed, from_output=lambda out: out > 0),
    keeps_integers=True,
).declare(math=Math("out = maximum(x, 0)", "dx = g * (x > 0)"), stock=jax.nn.relu)


def relu(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """``max(x, 0)``, with slope 0 at 0.

    Residuals: ``"mask"`` (1 bit per element), ``"input"``, ``"output"``.

    >>> print(jax.grad(lambda x: jaxops.relu(x).sum())(jnp.array([-1.0, 0.0, 2.0])))
    [0. 0. 1.]
    """
    return apply(_RELU, {"x": x}, residual, implementation)


_RELU6 = Pointwise(
    "relu6",
    value=lambda x, branch: _flat_outside(branch, x, 0, 6),
    branch=lambda x: (x > 0) & (x < 6),
    rules=_rules(passed, from_output=lambda out: (out > 0) & (out < 6)),
).declare(
    math=Math("out = clip(x, 0, 6)", "dx = g * (x > 0) * (x < 6)"),
    stock=jax.nn.relu6,
    samples=[{"x": Draw(low=-3, high=9)}],
)


def relu6(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """``min(max(x, 0), 6)``, with slope 0 at 0 and at 6.

    Residuals: ``"mask"`` (1 bit per element), ``"input"``, ``"output"``.

    >>> print(jaxops.relu6(jnp.array([-1.0, 3.0, 7.0])))
    [0. 3. 6.]
    """
    return apply(_RELU6, {"x": x}, residual, implementation)


def _leaky_relu(x: Array, negative_slope: Array, branch: Array) -> Array:
    unused = branch | ((negative_slope == 0) & (x == -jnp.inf))
    return select(branch, x, negative_slope * select(unused, 0, x))


def _leaky_relu_gradient(g: Array, branch: Array, negative_slope: Array) -> Array:
    return select(branch, g, negative_slope * g)


_LEAKY_RELU = Pointwise(
    "leaky_relu",
    operands=("x", "negative_slope"),
    value=_leaky_relu,
    branch=lambda x: x > 0,
    rules={
        "mask": Rule({"x": _leaky_relu_gradient}, bits=1),
        "input": Rule(
            {
                "x": _leaky_relu_gradient,
                "negative_slope": lambda g, x, branch: blocked(g * x, branch),
            }
        ),
        "output": Rule(
            {"x": _leaky_relu_gradient},
            branch=lambda out: out > 0,
            holds=lambda negative_slope: negative_slope >= 0,
        ),
    },
).declare(
    math=Math(
        "out = where(x > 0, x, negative_slope * x)", "dx = g * where(x > 0, 1, negative_slope)"
    ),
    stock=jax.nn.leaky_relu,
    samples=[
        {"x": Draw(), "negative_slope": 0.2},
        {"x": Draw(), "negative_slope": Draw(("features",), -1, 1)},
    ],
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


_HARD_TANH = Pointwise(
    "hard_tanh",
    value=lambda x, branch: _flat_outside(branch, x, -1, 1),
    branch=lambda x: ~(jnp.abs(x) > 1),
    rules=_rules(passed),
    keeps_integers=True,
).declare(
    math=Math("out = clip(x, -1, 1)", "dx = g * (abs(x) <= 1)"),
    stock=jax.nn.hard_tanh,
    samples=[{"x": Draw(low=-2, high=2)}],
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


def _hard_sigmoid(x: Array, branch: Array) -> Array:
    # Measured from the nearer kink, so that no input between the kinks rounds to 0 or 1.
    return _flat_outside(branch, select(x > 0, 1 - (3 - x) / 6, (x + 3) / 6), 0, 1)


_HARD_SIGMOID = Pointwise(
    "hard_sigmoid",
    value=_hard_sigmoid,
    branch=lambda x: jnp.abs(x) < 3,
    rules=_rules(
        lambda g, branch: passed(g / 6, branch), from_output=lambda out: (out > 0) & (out < 1)
    ),
).declare(
    math=Math("out = clip(x + 3, 0, 6) / 6", "dx = g * (abs(x) < 3) / 6"), stock=jax.nn.hard_sigmoid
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


def _raised(x: Array, min: Array | None) -> tuple[Array, Array]:
    """Where the lower bound acts, and ``x`` after it. A NaN bound always acts."""
    if min is None:
        return x < x, x
    acts = (x < min) | (min != min)
    return acts, select(acts, min, x)


def _lowered(x: Array, min: Array | None, max: Array | None) -> tuple[Array, Array]:
    """Where the upper bound acts, and the result. As in NumPy, it wins if the bounds cross."""
    _, x = _raised(x, min)
    if max is None:
        return x < x, x
    acts = (x > max) | (max != max)
    return acts, select(acts, max, x)


def stock_clip(x: Array, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Array:
    """``jnp.clip``, but with all of the slope going to an ``x`` that lies on a bound."""
    clipped = jnp.clip(x, min, max)
    return jnp.where(clipped == x, x, clipped)


_CLIP = Pointwise(
    "clip",
    operands=("x", "min", "max"),
    value=lambda x, min, max: _lowered(x, min, max)[1],
    branch=lambda x, min, max: _raised(x, min)[0] | _lowered(x, min, max)[0],
    rules={
        "mask": Rule({"x": blocked}, bits=1),
        "input": Rule(
            {
                "x": blocked,
                "min": lambda g, x, min, max: passed(
                    g, _raised(x, min)[0] & ~_lowered(x, min, max)[0]
                ),
                "max": lambda g, x, min, max: passed(g, _lowered(x, min, max)[0]),
            }
        ),
    },
    keeps_integers=True,
).declare(
    math=Math("out = minimum(maximum(x, min), max)", "dx = g * (x >= min) * (x <= max)"),
    stock=stock_clip,
    optional=("min", "max"),
    samples=[
        {"x": Draw(), "min": -1.3},
        {"x": Draw(), "min": Draw(("features",), -3, 0), "max": Draw((), 1, 2)},
    ],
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


_ZERO, _POSITIVE, _NEGATIVE = range(3)

_ABS = Pointwise(
    "abs",
    value=lambda x: select(x == 0, 0, jnp.abs(x)),
    branch=lambda x: select(x == 0, _ZERO, select(x > 0, _POSITIVE, _NEGATIVE)),
    rules=_rules(
        lambda g, branch: passed(select(branch == _POSITIVE, g, -g), branch != _ZERO), bits=2
    ),
    keeps_integers=True,
).declare(math=Math("out = abs(x)", "dx = g * sign(x)"), stock=lambda x: jnp.abs(x))


def abs(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """``|x|``, with slope 0 at 0 (``jnp.abs`` has 1).

    Residuals: ``"mask"`` (2 bits per element), ``"input"``.

    >>> print(f"{jax.grad(jaxops.abs)(0.0):.4f}")
    0.0000
    """
    return apply(_ABS, {"x": x}, residual, implementation)
