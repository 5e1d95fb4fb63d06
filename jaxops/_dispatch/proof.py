"""Before a kernel first runs on a real card, it must agree there with XLA on a small input."""

import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base.dtypes import standard_promotion
from jaxops._dispatch.backends import Choice
from jaxops._dispatch.choice import Request
from jaxops._dispatch.devices import present_card

FLOAT32_NOISE = 1e-4  # A float32 sum over millions of terms needs this.


class Trial(NamedTuple):
    """``kernel`` and ``reference`` are functions of ``arrays`` that should be equal.

    ``noise`` is the error allowed in each element, as a share of the largest in its array.
    """

    kernel: Callable[[Any], Any]
    reference: Callable[[Any], Any]
    arrays: Any
    noise: float


# Both are by op, dtype, backend and config. Each form of such a kernel passes by itself, and the
# failure of one rules out the rest.
_passed: set[Hashable] = set()
_failures: dict[Hashable, str] = {}


def passes(
    request: Request, choice: Choice, dtype: Any, form: Hashable, trial: Callable[[], Trial]
) -> bool:
    """Whether the kernel may run. If not, this warns once, or raises if an argument named it.

    ``form`` stands for all else that the kernel's code depends on, such as the width of a row.
    """
    if (card := present_card(request.device, choice.interpret)) is None:
        return True
    kernel = request.op, np.dtype(dtype), choice.backend, choice.config
    if (kernel, form) in _passed:
        return True
    is_first_try = kernel not in _failures
    if is_first_try:
        if (failure := failure_of(trial, card, dtype)) is None:
            _passed.add((kernel, form))
            return True
        _failures[kernel] = failure
    if request.required:
        request.refuse(_explanation(request.op, card, dtype, _failures[kernel]))
    if is_first_try:
        warnings.warn(
            f"jaxops.{request.op}: XLA takes the place of the {choice.backend} kernel, which "
            f"{_explanation(request.op, card, dtype, _failures[kernel])}.",
            stacklevel=1,
        )
    return False


def count_wrong(got: Any, expected: Any, dtype: Any, noise: float) -> Array:
    """Of the elements that are off by more than two roundings to ``dtype``, and ``noise``."""
    info = jnp.finfo(dtype)
    tolerance = max(2 * float(info.eps), FLOAT32_NOISE)

    def count(got: Array, expected: Array) -> Array:
        got, expected = got.astype(jnp.float32), expected.astype(jnp.float32)
        largest = jnp.abs(jnp.where(jnp.isfinite(expected), expected, 0)).max()
        margin = noise * largest + 4 * float(info.smallest_subnormal)
        return (~jnp.isclose(got, expected, tolerance, margin, equal_nan=True)).sum()

    return jax.tree.reduce(jnp.add, jax.tree.map(count, got, expected))


def failure_of(trial: Callable[[], Trial], card: Any, dtype: Any) -> str | None:
    """What went wrong in a run on ``card``, if anything did."""
    # JAX keeps the caller's trace, mesh and scopes by thread, so a new thread is free of them.
    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(_run, trial, card, dtype, jax.enable_x64.value)
    if (error := outcome.exception()) is not None:
        return f"{type(error).__name__}: {str(error).strip():.300}"
    return f"{wrong:,} elements differ from XLA's" if (wrong := outcome.result()) else None


def _run(trial: Callable[[], Trial], card: Any, dtype: Any, has_x64: bool) -> int:
    # The user may have set these for the whole process.
    with (
        jax.default_device(card),
        jax.default_matmul_precision("highest"),
        jax.enable_x64(has_x64),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        standard_promotion(),
    ):
        kernel, reference, arrays, noise = trial()
        arrays = jax.device_put(arrays, card)
        got, expected = jax.jit(kernel)(arrays), jax.jit(reference)(arrays)
        return int(jax.jit(count_wrong, static_argnums=(2, 3))(got, expected, dtype, noise))


def _explanation(op: str, card: Any, dtype: Any, failure: str) -> str:
    return (
        f"failed its check in {np.dtype(dtype).name} on {card.device_kind} ({failure}). Please "
        f"report this in jaxops's issue tracker, with the output of `python -m jaxops check {op}`"
    )
