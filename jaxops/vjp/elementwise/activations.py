"""Smooth activations whose slope follows from their output."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._base.checks import (
    check_known,
)
from jaxops._formula.stable_math import (
    clamp,
    expm1,
    log1p_of_fraction,
    logistic_pair,
    minus_abs,
    one_minus_exp,
    select,
    zero_where,
)
from jaxops.vjp.core.apply import apply
from jaxops.vjp.core.record import Draw, Math
from jaxops.vjp.elementwise.rules import Rule, declare, from_output_or_input


def sigmoid(
    x: ArrayLike, *, residual: str | None = None, implementation: str | None = None
) -> Array:
    """``y = 1 / (1 + exp(-x))``, with slope ``y * (1 - y)``.

    Residuals: ``"output"``, ``"input"``. Only the input keeps the slope where ``y`` rounds to 1.

    >>> print(f"{jax.grad(jaxops.sigmoid)(0.0):.4f}")
    0.2500
    """
    return apply(_SIGMOID, {"x": x}, residual, implementation)


def _logistic_slope(x: Array) -> Array:
    rising, falling = logistic_pair(x)
    return rising * falling


_SIGMOID = declare(
    sigmoid,
    value=lambda x: lax.logistic(x),
    rules=from_output_or_input(
        lambda g, out: g * (out * (1 - out)), lambda g, x: g * _logistic_slope(x)
    ),
    stock=jax.nn.sigmoid,
    math=Math("out = 1 / (1 + exp(-x))", "dx = g * out * (1 - out)"),
)


def tanh(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """The hyperbolic tangent ``y``, with slope ``1 - y**2``.

    Residuals: ``"output"``, ``"input"``. Only the input keeps the slope where ``y`` rounds to ±1.

    >>> print(f"{jax.grad(jaxops.tanh)(1.0):.4f}")
    0.4200
    """
    return apply(_TANH, {"x": x}, residual, implementation)


_TANH = declare(
    tanh,
    value=lambda x: jnp.tanh(x),
    rules=from_output_or_input(
        lambda g, out: g * ((1 - out) * (1 + out)), lambda g, x: g * (4 * _logistic_slope(2 * x))
    ),
    stock=lambda x: jnp.tanh(x),
    math=Math("out = tanh(x)", "dx = g * (1 - out**2)"),
)


def elu(
    x: ArrayLike,
    alpha: ArrayLike = 1.0,
    *,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``x`` where it is positive, else ``alpha * (exp(x) - 1)``.

    Residuals: ``"output"``, ``"input"``. The output tells the two sides apart only if ``alpha``
    is a Python number of at least 0; otherwise the input is saved.

    >>> print(f"{jax.grad(jaxops.elu)(-1.0):.4f}")
    0.3679
    """
    return apply(_ELU, {"x": x, "alpha": alpha}, residual, implementation)


def _negative_part(x: Array) -> Array:
    return select(x > 0, 0, x)


def _elu(x: Array, alpha: Array | float) -> Array:
    return select(x > 0, x, alpha * jnp.expm1(_negative_part(x)))


def _elu_from_input(g: Array, x: Array, alpha: Array | float) -> Array:
    return g * select(x > 0, 1, alpha * jnp.exp(_negative_part(x)))


def _elu_from_output(g: Array, out: Array, alpha: Array | float) -> Array:
    # A rounded output can lie below -alpha, which would flip the slope's sign.
    return g * select(out > 0, 1, jnp.maximum(out + alpha, 0))


def _elu_alpha_gradient(g: Array, x: Array) -> Array:
    return zero_where(x > 0, g * expm1(_negative_part(x)))


_ELU = declare(
    elu,
    operands=("x", "alpha"),
    value=_elu,
    rules={
        "output": Rule({"x": _elu_from_output}, holds=lambda alpha: alpha >= 0),
        "input": Rule({"x": _elu_from_input, "alpha": _elu_alpha_gradient}),
    },
    samples=[{"x": Draw(), "alpha": 0.7}, {"x": Draw(), "alpha": Draw((), -2, -1)}],
    stock=jax.nn.elu,
    math=Math("out = where(x > 0, x, alpha * expm1(x))", "dx = g * where(x > 0, 1, out + alpha)"),
)


def celu(
    x: ArrayLike,
    alpha: ArrayLike = 1.0,
    *,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``x`` where it is positive, else ``alpha * (exp(x / alpha) - 1)``.

    Residuals: ``"output"``, ``"input"``. Differentiating ``alpha`` saves the input.

    >>> print(f"{jax.grad(jaxops.celu)(-2.0, 2.0):.4f}")
    0.3679
    """
    check_known("celu", "alpha", alpha, "nonzero", lambda alpha: alpha != 0)
    return apply(_CELU, {"x": x, "alpha": alpha}, residual, implementation)


def _celu_exponent(x: Array, alpha: Array) -> Array:
    return clamp(_negative_part(x) / alpha)


def _celu(x: Array, alpha: Array) -> Array:
    return select(x > 0, x, alpha * jnp.expm1(_celu_exponent(x, alpha)))


def _celu_from_output(g: Array, out: Array, alpha: Array) -> Array:
    return g * jnp.maximum(_negative_part(out) / alpha + 1, 0)


def _celu_from_input(g: Array, x: Array, alpha: Array) -> Array:
    return g * jnp.exp(_celu_exponent(x, alpha))


def _celu_alpha_gradient(g: Array, x: Array, alpha: Array) -> Array:
    exponent = _celu_exponent(x, alpha)
    return zero_where(x > 0, g * (expm1(exponent) - exponent * jnp.exp(exponent)))


_CELU = declare(
    celu,
    operands=("x", "alpha"),
    value=_celu,
    rules={
        "output": Rule({"x": _celu_from_output}),
        "input": Rule({"x": _celu_from_input, "alpha": _celu_alpha_gradient}),
    },
    samples=[{"x": Draw(), "alpha": 0.7}, {"x": Draw(), "alpha": Draw(("features",), 0.5, 2)}],
    stock=jax.nn.celu,
    math=Math(
        "out = where(x > 0, x, alpha * expm1(x / alpha))",
        "dx = g * where(x > 0, 1, out / alpha + 1)",
    ),
)


def selu(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """``1.0507 * elu(x, 1.6733)``, the self-normalising activation.

    Residuals: ``"output"``, ``"input"``.

    >>> print(f"{jax.grad(jaxops.selu)(1.0):.4f}")
    1.0507
    """
    return apply(_SELU, {"x": x}, residual, implementation)


# These are the fixed point of Klambauer et al., "Self-Normalizing Neural Networks".
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

_SELU = declare(
    selu,
    value=lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA),
    rules=from_output_or_input(
        lambda g, out: _SELU_SCALE * _elu_from_output(g, out / _SELU_SCALE, _SELU_ALPHA),
        lambda g, x: _SELU_SCALE * _elu_from_input(g, x, _SELU_ALPHA),
    ),
    stock=jax.nn.selu,
    math=Math(
        "out = where(x > 0, 1.0507 * x, 1.7581 * expm1(x))",
        "dx = g * where(x > 0, 1.0507, out + 1.7581)",
    ),
)


def softplus(
    x: ArrayLike, *, residual: str | None = None, implementation: str | None = None
) -> Array:
    """``y = log(1 + exp(x))``, with slope ``sigmoid(x) = 1 - exp(-y)``.

    Residuals: ``"output"``, ``"input"``.

    >>> print(f"{jax.grad(jaxops.softplus)(0.0):.4f}")
    0.5000
    """
    return apply(_SOFTPLUS, {"x": x}, residual, implementation)


def _softplus(x: Array) -> Array:
    return select(x >= 0, x, 0) + log1p_of_fraction(jnp.exp(minus_abs(x)))


_SOFTPLUS = declare(
    softplus,
    value=_softplus,
    rules=from_output_or_input(
        lambda g, out: g * one_minus_exp(-out), lambda g, x: g * logistic_pair(x)[0]
    ),
    stock=jax.nn.softplus,
    math=Math("out = log(1 + exp(x))", "dx = g * sigmoid(x)"),
)


def log_sigmoid(
    x: ArrayLike, *, residual: str | None = None, implementation: str | None = None
) -> Array:
    """``y = -softplus(-x)``, with slope ``sigmoid(-x) = 1 - exp(y)``.

    Residuals: ``"output"``, ``"input"``.

    >>> print(f"{jax.grad(jaxops.log_sigmoid)(0.0):.4f}")
    0.5000
    """
    return apply(_LOG_SIGMOID, {"x": x}, residual, implementation)


_LOG_SIGMOID = declare(
    log_sigmoid,
    value=lambda x: -_softplus(-x),
    rules=from_output_or_input(
        lambda g, out: g * one_minus_exp(out), lambda g, x: g * logistic_pair(x)[1]
    ),
    stock=jax.nn.log_sigmoid,
    math=Math("out = -log(1 + exp(-x))", "dx = g * sigmoid(-x)"),
)
