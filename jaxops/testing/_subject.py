"""A function under test, with its sample arguments and the results expected of it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base.dtypes import is_float, widen

Function = Callable[..., Any]
Arguments = Sequence[Any]


class NotApplicable(Exception):
    """A check cannot run on this subject or on these devices."""


class Subject:
    def __init__(
        self,
        function: Function,
        reference: Function,
        args: Arguments,
        axes: Mapping[str, Sequence[int | None]],
        *,
        straight_through: bool = False,
        error_bounds: Mapping[str, float] | None = None,
    ) -> None:
        """``axes`` gives the position of the "batch" and "features" axes in each argument."""
        self.function, self.reference, self.axes = function, reference, axes
        self.args = as_dtype(args, jnp.float32)
        self.floats = tuple(position for position, arg in enumerate(args) if is_float(arg))
        self.error_bounds = error_bounds or {}
        self.is_true_derivative = not straight_through and not error_bounds

    def tolerance(self, dtype: Any = jnp.float32) -> float:
        rounding = max(2e-5, float(jnp.finfo(dtype).eps))
        return self.error_bounds.get(np.dtype(dtype).name, rounding)

    def expect(self, got: Any, expected: Any, what: str) -> None:
        assert_close(got, expected, what, self.tolerance())

    def loss(self, *args: Any) -> Array:
        return score(self.function(*args))

    def differentiate(self, loss: Function) -> Function:
        return jax.value_and_grad(loss, self.floats)

    @functools.cached_property
    def baseline(self) -> Function:
        """What ``differentiate(loss)`` should return."""
        return jax.jit(self.differentiate(lambda *args: score(self.reference(*args))))

    @functools.cached_property
    def has_forward_mode(self) -> bool:
        """A bare ``jax.custom_vjp`` has none, and leaves a primitive that cannot be evaluated."""
        function = self.of_floats(self.function, self.args)
        floats = [self.args[position] for position in self.floats]
        program = jax.make_jaxpr(lambda *floats: jax.jvp(function, floats, floats))(*floats)
        return "custom_lin[" not in str(program)

    def of_floats(self, function: Function, args: Arguments) -> Function:
        """``function`` of the floating arguments alone, with the others fixed at ``args``."""

        def partial(*floats: Any) -> Any:
            replaced = dict(zip(self.floats, floats, strict=True))
            return function(*(replaced.get(position, arg) for position, arg in enumerate(args)))

        return partial


def as_dtype(args: Arguments, dtype: Any) -> list[Any]:
    return [jnp.asarray(np.asarray(arg).astype(dtype)) if is_float(arg) else arg for arg in args]


def finite(out: Any) -> Any:
    """``out`` with zeros for its infinities, such as a masked log-probability. NaN stays."""
    return jax.tree.map(lambda leaf: jnp.where(jnp.isinf(leaf), 0, leaf), out)


def score(out: Any) -> Array:
    """A positive scalar of ``out`` with a gradient and a curvature that vary by element."""
    return sum(jnp.sum(2 + jnp.sin(widen(leaf) / 2 + 0.3)) for leaf in jax.tree.leaves(finite(out)))  # type: ignore[return-value]


def assert_close(got: Any, expected: Any, what: str, tolerance: float = 2e-5) -> None:
    """Compare pytrees, relative to each element and to the largest in its array."""
    leaves, _ = jax.tree.flatten_with_path(got)
    for (path, actual), wanted in zip(leaves, jax.tree.leaves(expected), strict=True):
        actual, wanted = np.asarray(actual, np.float64), np.asarray(wanted, np.float64)
        name = what + jax.tree_util.keystr(path)
        if actual.shape != wanted.shape:
            raise AssertionError(f"{name} has shape {actual.shape}, not {wanted.shape}")
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        wrong = ~np.isclose(actual, wanted, tolerance, tolerance * largest)
        if wrong.any():
            index = tuple(map(int, np.argwhere(wrong)[0]))
            raise AssertionError(
                f"{name} differs at {wrong.sum()} of {wrong.size} elements; "
                f"at {index} it is {actual[index]:.7g}, not {wanted[index]:.7g}"
            )
