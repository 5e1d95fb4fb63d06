"""A dense layer's three matrix products, over any number of leading axes."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.checks import reject


def project(x: Array, kernel: Array, dtype: Any = None) -> Array:
    return lax.dot_general(
        x, kernel, (((x.ndim - 1,), (0,)), ((), ())), preferred_element_type=dtype
    )


def input_gradient(g: Array, kernel: Array, dtype: Any = None) -> Array:
    return lax.dot_general(
        g, kernel, (((g.ndim - 1,), (1,)), ((), ())), preferred_element_type=dtype
    )


def kernel_gradient(g: Array, x: Array, dtype: Any = None) -> Array:
    leading = tuple(range(x.ndim - 1))
    return lax.dot_general(x, g, ((leading, leading), ((), ())), preferred_element_type=dtype)


def check_kernel(op: str, argument: str, shape: tuple[int, ...], kernel: Any) -> None:
    if not shape:
        reject(op, argument, "an array with a feature axis", "shape ()")
    if jnp.ndim(kernel) != 2 or kernel.shape[0] != shape[-1]:
        accepted = f"a matrix with {shape[-1]} rows, as {argument} has shape {shape}"
        reject(op, "kernel", accepted, f"shape {jnp.shape(kernel)}")
