"""Which dtype to compute in, and casts that keep weak types."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


@contextmanager
def standard_promotion() -> Iterator[None]:
    """The formulas rely on broadcasting, whatever the user's program forbids itself."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def is_float(value: Any) -> bool:
    return isinstance(value, float) or (
        hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)
    )


def float_dtype(dtype: Any) -> np.dtype:
    """The float dtype that ``jax.numpy`` gives a function such as ``sin`` of ``dtype``."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(dtype)
    return np.dtype(np.float64 if np.dtype(dtype).itemsize == 8 else np.float32)


def compute_dtype(*dtypes: Any) -> np.dtype:
    """The dtype to do arithmetic in: float32, or float64 if any of ``dtypes`` asks for it."""
    wide = any(float_dtype(dtype) == np.float64 for dtype in dtypes)
    return np.dtype(np.float64 if wide else np.float32)


def cast(value: Any, dtype: Any) -> Array:
    """``astype`` that leaves a weak type weak wherever the dtype allows it."""
    array = jnp.asarray(value)
    if jax.typeof(array).weak_type and not is_float(array) and jnp.issubdtype(dtype, jnp.floating):
        array = array * 1.0
    return array if array.dtype == dtype else array.astype(dtype)


def widen(array: Array) -> Array:
    return cast(array, compute_dtype(array.dtype))


def add_bias(out: Array, bias: Array) -> Array:
    """``out + bias``, written so that JAX's own gradient of the bias sums in float32."""
    return cast(widen(out) + widen(bias), out.dtype) if is_float(out) else out + bias
