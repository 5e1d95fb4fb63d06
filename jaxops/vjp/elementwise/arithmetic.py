"""Arithmetic that saves only what the wanted gradients read, and sums them in float32."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops.vjp.core.apply import apply
from jaxops.vjp.core.record import Draw, Math, Op
from jaxops.vjp.elementwise.rules import Formula, Rule, declare, from_input


def negative(
    x: ArrayLike, *, residual: str | None = None, implementation: str | None = None
) -> Array:
    """``-x``. Saves nothing.

    >>> print(f"{jax.grad(jaxops.negative)(3.0):.4f}")
    -1.0000
    """
    return apply(_NEGATIVE, {"x": x}, residual, implementation)


_NEGATIVE = declare(
    negative,
    value=lambda x: -x,
    rules=from_input(lambda g: -g),
    keeps_integers=True,
    stock=lambda x: jnp.negative(x),
    math=Math("out = -x", "dx = -g"),
)


def _declare_binary(
    function: Callable[..., Array],
    operation: Callable[[Array, Array], Array],
    dx: Formula,
    dy: Formula,
    math: Math,
    keeps_integers: bool = True,
) -> Op:
    def value(x: Array, y: Array) -> Array:
        return operation(x, y)

    return declare(
        function,
        operands=("x", "y"),
        value=value,
        rules={"input": Rule({"x": dx, "y": dy})},
        keeps_integers=keeps_integers,
        samples=[{"x": Draw(), "y": 1.5}, {"x": Draw(), "y": Draw(("features",), low=0.5)}],
        stock=value,
        math=math,
    )


def add(
    x: ArrayLike, y: ArrayLike, *, residual: str | None = None, implementation: str | None = None
) -> Array:
    """``x + y`` with broadcasting. Saves nothing.

    >>> x, bias = jnp.zeros((1000, 2), jnp.bfloat16), jnp.zeros(2, jnp.bfloat16)
    >>> print(jax.grad(lambda bias: jaxops.add(x, bias).sum())(bias))
    [1000 1000]
    """
    return apply(_ADD, {"x": x, "y": y}, residual, implementation)


_ADD = _declare_binary(
    add, jnp.add, dx=lambda g: g, dy=lambda g: g, math=Math("out = x + y", "dx = g; dy = g")
)


def subtract(
    x: ArrayLike, y: ArrayLike, *, residual: str | None = None, implementation: str | None = None
) -> Array:
    """``x - y`` with broadcasting. Saves nothing.

    >>> print(jaxops.subtract(5.0, 3.0))
    2.0
    """
    return apply(_SUBTRACT, {"x": x, "y": y}, residual, implementation)


_SUBTRACT = _declare_binary(
    subtract,
    jnp.subtract,
    dx=lambda g: g,
    dy=lambda g: -g,
    math=Math("out = x - y", "dx = g; dy = -g"),
)


def multiply(
    x: ArrayLike, y: ArrayLike, *, residual: str | None = None, implementation: str | None = None
) -> Array:
    """``x * y`` with broadcasting. Saves each factor only if the other is differentiated.

    >>> print(f"{jax.grad(jaxops.multiply)(2.0, 3.0):.4f}")
    3.0000
    """
    return apply(_MULTIPLY, {"x": x, "y": y}, residual, implementation)


_MULTIPLY = _declare_binary(
    multiply,
    jnp.multiply,
    dx=lambda g, y: g * y,
    dy=lambda g, x: g * x,
    math=Math("out = x * y", "dx = g * y; dy = g * x"),
)


def divide(
    x: ArrayLike, y: ArrayLike, *, residual: str | None = None, implementation: str | None = None
) -> Array:
    """``x / y`` with broadcasting. Saves ``y``, and ``x`` only if ``y`` is differentiated.

    >>> print(f"{jax.grad(jaxops.divide)(2.0, 4.0):.4f}")
    0.2500
    """
    return apply(_DIVIDE, {"x": x, "y": y}, residual, implementation)


_DIVIDE = _declare_binary(
    divide,
    jnp.divide,
    dx=lambda g, y: g / y,
    dy=lambda g, x, y: -g * (x / y / y),
    keeps_integers=False,
    math=Math("out = x / y", "dx = g / y; dy = -g * x / y**2"),
)
