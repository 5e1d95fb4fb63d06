"""Checks of values and gradients, in each precision."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.test_util import check_grads

from jaxops._dispatch.run import force_forward
from jaxops.testing._subject import (
    Arguments,
    Function,
    NotApplicable,
    Subject,
    as_dtype,
    assert_close,
    finite,
)

_SEED = 7411  # unlike the seed of a sample, or the cotangent would repeat that sample


def _pull_back(subject: Subject, function: Function, args: Arguments, cotangent: Any) -> Any:
    def run(args: Arguments, cotangent: Any) -> Any:
        floats = [args[position] for position in subject.floats]
        out, pullback = jax.vjp(subject.of_floats(function, args), *floats)
        cotangent = jax.tree.map(lambda g, leaf: g.astype(leaf.dtype), cotangent, out)
        return {
            "value": out,
            "gradient": dict(zip(subject.floats, pullback(cotangent), strict=True)),
        }

    return jax.jit(run)(args, cotangent)


def compare(subject: Subject, dtype: Any) -> None:
    """Run in ``dtype``, against the reference in float32 on the same rounded arguments."""
    args, random = as_dtype(subject.args, dtype), np.random.default_rng(_SEED)
    cotangent = jax.tree.map(
        lambda leaf: random.uniform(-1, 1, leaf.shape).astype(dtype),
        jax.eval_shape(subject.function, *args),
    )
    with force_forward(True):
        got = _pull_back(subject, subject.function, args, cotangent)
    for position, gradient in got["gradient"].items():
        if gradient.dtype != dtype:
            raise AssertionError(f"gradient {position} of a {np.dtype(dtype)} is {gradient.dtype}")
    expected = _pull_back(subject, subject.reference, as_dtype(args, jnp.float32), cotangent)
    assert_close(got, expected, np.dtype(dtype).name, subject.tolerance(dtype))


def values(subject: Subject) -> None:
    compare(subject, jnp.float32)


def half_precision(subject: Subject) -> None:
    compare(subject, jnp.bfloat16)
    compare(subject, jnp.float16)


def x64(subject: Subject) -> None:
    """With 64-bit types allowed, float32 stays float32."""
    narrow = jax.eval_shape(subject.function, *subject.args)
    with jax.enable_x64():
        wide = jax.eval_shape(subject.function, *subject.args)
        if [a.dtype for a in jax.tree.leaves(wide)] != [a.dtype for a in jax.tree.leaves(narrow)]:
            raise AssertionError(f"the result is {wide} under x64, and {narrow} without")
        compare(subject, jnp.float32)


def finite_differences(subject: Subject) -> None:
    if not subject.is_true_derivative:
        raise NotApplicable("the gradient is not the derivative of the value")
    with jax.enable_x64():
        args = as_dtype(subject.args, jnp.float64)
        function = subject.of_floats(lambda *args: finite(subject.function(*args)), args)
        floats = tuple(args[position] for position in subject.floats)
        modes = ["fwd", "rev"] if subject.has_forward_mode else ["rev"]
        check_grads(jax.jit(function), floats, order=2, modes=modes, eps=1e-6, atol=1e-6, rtol=1e-6)
