"""Smooth ops whose slope follows from their output, which the next layer often saves anyway."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._base.checks import (
    check_known,
)
from jaxops._formula import stable_math
from jaxops._formula.stable_math import select
from jaxops.vjp.core.call import apply
from jaxops.vjp.core.record import Draw, Formula, Math
from jaxops.vjp.elementwise.rules import Pointwise, Rule, blocked


def _rules(from_output: Formula, from_input: Formula) -> dict[str, Rule]:
    return {"output": Rule({"x": from_output}), "input": Rule({"x": from_input})}


def _logistic_slope(x: Array) -> Array:
    rising, falling = stable_math.logistic_pair(x)
    return rising * falling


_SIGMOID = Pointwise(
    "sigmoid",
    value=lambda x: lax.logistic(x),
    rules=_rules(lambda g, out: g * (out * (1 - out)), lambda g, x: g * _logistic_slope(x)),
).declare(math=Math("out = 1 / (1 + exp(-x))", "dx = g * out * (1 - out)"), stock=jax.nn.sigmoid)


def sigmoid(
    x: ArrayLike, *, residual: str | None = None, implementation: str | None = None
) -> Array:
    """``y = 1 / (1 + exp(-x))``, with slope ``y * (1 - y)``.

    Residuals: ``"output"``, ``"input"``. Only the input keeps the slope where ``y`` rounds to 1.

    >>> print(f"{jax.grad(jaxops.sigmoid)(0.0):.4f}")
    0.2500
    """
    return apply(_SIGMOID, {"x": x}, residual, implementation)


_TANH = Pointwise(
    "tanh",
    value=lambda x: jnp.tanh(x),
    rules=_rules(
        lambda g, out: g * ((1 - out) * (1 + out)), lambda g, x: g * (4 * _logistic_slope(2 * x))
    ),
).declare(math=Math("out = tanh(x)", "dx = g * (1 - out**2)"), stock=lambda x: jnp.tanh(x))


def tanh(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """The hyperbolic tangent ``y``, with slope ``1 - y**2``.

    Residuals: ``"output"``, ``"input"``. Only the input keeps the slope where ``y`` rounds to ±1.

    >>> print(f"{jax.grad(jaxops.tanh)(1.0):.4f}")
    0.4200
    """
    return apply(_TANH, {"x": x}, residual, implementation)


_EXP = Pointwise(
    "exp",
    value=lambda x: jnp.exp(x),
    rules=_rules(lambda g, out: g * out, lambda g, x: g * jnp.exp(x)),
).declare(math=Math("out = exp(x)", "dx = g * out"), stock=lambda x: jnp.exp(x))


def exp(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """``y = e**x``, with slope ``y``.

    Residuals: ``"output"``, ``"input"``.

    >>> print(f"{jax.grad(jaxops.exp)(1.0):.4f}")
    2.7183
    """
    return apply(_EXP, {"x": x}, residual, implementation)


# The root of -0.0 is -0.0, and the slope there is +inf all the same.
_SQRT = Pointwise(
    "sqrt",
    value=lambda x: jnp.sqrt(x),
    rules=_rules(
        lambda g, out: g / (2 * jnp.abs(out)),
        lambda g, x: g * (lax.rsqrt(select(x == 0, 0, x)) / 2),
    ),
).declare(
    math=Math("out = sqrt(x)", "dx = g / (2 * out)"),
    stock=lambda x: jnp.sqrt(x),
    samples=[{"x": Draw(low=0.2)}],
)


def sqrt(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """The square root ``y``, with slope ``1 / (2 * y)``.

    Residuals: ``"output"``, ``"input"``.

    >>> print(f"{jax.grad(jaxops.sqrt)(4.0):.4f}")
    0.2500
    """
    return apply(_SQRT, {"x": x}, residual, implementation)


def _negative_part(x: Array) -> Array:
    return select(x > 0, 0, x)


def _elu(x: Array, alpha: Array | float) -> Array:
    return select(x > 0, x, alpha * jnp.expm1(_negative_part(x)))


def _elu_from_input(g: Array, x: Array, alpha: Array | float) -> Array:
    return g * select(x > 0, 1, alpha * jnp.exp(_negative_part(x)))


def _elu_from_output(g: Array, out: Array, alpha: Array | float) -> Array:
    # A rounded output can lie below -alpha, which would flip the slope's sign.
    return g * select(out > 0, 1, jnp.maximum(out + alpha, 0))


_ELU = Pointwise(
    "elu",
    operands=("x", "alpha"),
    value=_elu,
    rules={
        "output": Rule({"x": _elu_from_output}, holds=lambda alpha: alpha >= 0),
        "input": Rule(
            {
                "x": _elu_from_input,
                "alpha": lambda g, x: blocked(g * stable_math.expm1(_negative_part(x)), x > 0),
            }
        ),
    },
).declare(
    math=Math("out = where(x > 0, x, alpha * expm1(x))", "dx = g * where(x > 0, 1, out + alpha)"),
    stock=jax.nn.elu,
    samples=[{"x": Draw(), "alpha": 0.7}, {"x": Draw(), "alpha": Draw((), -2, -1)}],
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


def _celu_exponent(x: Array, alpha: Array) -> Array:
    return stable_math.clamp(_negative_part(x) / alpha)


def _celu_alpha_gradient(g: Array, x: Array, alpha: Array) -> Array:
    exponent = _celu_exponent(x, alpha)
    return blocked(g * (stable_math.expm1(exponent) - exponent * jnp.exp(exponent)), x > 0)


_CELU = Pointwise(
    "celu",
    operands=("x", "alpha"),
    value=lambda x, alpha: select(x > 0, x, alpha * jnp.expm1(_celu_exponent(x, alpha))),
    rules={
        "output": Rule(
            {"x": lambda g, out, alpha: g * jnp.maximum(_negative_part(out) / alpha + 1, 0)}
        ),
        "input": Rule(
            {
                "x": lambda g, x, alpha: g * jnp.exp(_celu_exponent(x, alpha)),
                "alpha": _celu_alpha_gradient,
            }
        ),
    },
).declare(
    math=Math(
        "out = where(x > 0, x, alpha * expm1(x / alpha))",
        "dx = g * where(x > 0, 1, out / alpha + 1)",
    ),
    stock=jax.nn.celu,
    samples=[{"x": Draw(), "alpha": 0.7}, {"x": Draw(), "alpha": Draw(("features",), 0.5, 2)}],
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


# The fixed point of Klambauer et al., "Self-Normalizing Neural Networks".
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805

_SELU = Pointwise(
    "selu",
    value=lambda x: _SELU_SCALE * _elu(x, _SELU_ALPHA),
    rules=_rules(
        lambda g, out: _SELU_SCALE * _elu_from_output(g, out / _SELU_SCALE, _SELU_ALPHA),
        lambda g, x: _SELU_SCALE * _elu_from_input(g, x, _SELU_ALPHA),
    ),
).declare(
    math=Math(
        "out = where(x > 0, 1.0507 * x, 1.7581 * expm1(x))",
        "dx = g * where(x > 0, 1.0507, out + 1.7581)",
    ),
    stock=jax.nn.selu,
)


def selu(x: ArrayLike, *, residual: str | None = None, implementation: str | None = None) -> Array:
    """``1.0507 * elu(x, 1.6733)``, the self-normalising activation.

    Residuals: ``"output"``, ``"input"``.

    >>> print(f"{jax.grad(jaxops.selu)(1.0):.4f}")
    1.0507
    """
    return apply(_SELU, {"x": x}, residual, implementation)


def _softplus(x: Array) -> Array:
    return select(x >= 0, x, 0) + stable_math.log1p_of_fraction(jnp.exp(stable_math.minus_abs(x)))


_SOFTPLUS = Pointwise(
    "softplus",
    value=_softplus,
    rules=_rules(
        lambda g, out: g * stable_math.one_minus_exp(-out),
        lambda g, x: g * stable_math.logistic_pair(x)[0],
    ),
).declare(math=Math("out = log(1 + exp(x))", "dx = g * sigmoid(x)"), stock=jax.nn.softplus)


def softplus(
    x: ArrayLike, *, residual: str | None = None, implementation: str | None = None
) -> Array:
    """``y = log(1 + exp(x))``, with slope ``sigmoid(x) = 1 - exp(-y)``.

    Residuals: ``"output"``, ``"input"``.

    >>> print(f"{jax.grad(jaxops.softplus)(0.0):.4f}")
    0.5000
    """
    return apply(_SOFTPLUS, {"x": x}, residual, implementation)


_LOG_SIGMOID = Pointwise(
    "log_sigmoid",
    value=lambda x: -_softplus(-x),
    rules=_rules(
        lambda g, out: g * stable_math.one_minus_exp(out),
        lambda g, x: g * stable_math.logistic_pair(x)[1],
    ),
).declare(math=Math("out = -log(1 + exp(-x))", "dx = g * sigmoid(-x)"), stock=jax.nn.log_sigmoid)


def log_sigmoid(
    x: ArrayLike, *, residual: str | None = None, implementation: str | None = None
) -> Array:
    """``y = -softplus(-x)``, with slope ``sigmoid(-x) = 1 - exp(y)``.

    Residuals: ``"output"``, ``"input"``.

    >>> print(f"{jax.grad(jaxops.log_sigmoid)(0.0):.4f}")
    0.5000
    """
    return apply(_LOG_SIGMOID, {"x": x}, residual, implementation)
