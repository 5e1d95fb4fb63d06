"""Convolutions for which XLA's CPU routine is slow, as slices, products and sums.

The arrays are ``(N, ..., C)`` and the kernels ``(..., C / groups, F)``.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.dtypes import cast, compute_dtype, widen
from jaxops._base.windows import Geometry, WindowAxis, tap_count
from jaxops._formula.cpu_reductions import fused_sum
from jaxops.vjp.dense import products
from jaxops.vjp.spatial.argmax import digits, within_windows

_MOST_TAPS = 64  # A depthwise forward pass is unrolled over them.
_MOST_PATCH_ELEMENTS = 32  # With more, XLA's own form is as fast.


def _padded(x: Array, geometry: Geometry) -> Array:
    widths = [(0, 0, 0), *((side.before, side.after, 0) for side in geometry), (0, 0, 0)]
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


def _tap(padded: Array, geometry: Geometry, number: Any) -> Array:
    return within_windows(padded, geometry, digits(number, [side.window for side in geometry]))


def _taps(x: Array, geometry: Geometry) -> list[Array]:
    padded = _padded(x, geometry)
    return [_tap(padded, geometry, number) for number in range(tap_count(geometry))]


def _spread(g: Array, geometry: Geometry) -> tuple[Array, Geometry]:
    """``g`` with zeros in its gaps, and the windows that correlate it into the input's gradient."""
    widths, back = [(0, 0, 0)] * g.ndim, []
    for side in geometry:
        before, size = side.span - 1 - side.before, side.size + side.span - 1
        after = size - before - (side.outputs - 1) * side.stride - 1
        widths[side.axis] = (before, after, side.stride - 1)
        back.append(WindowAxis(side.axis, size, side.window, 1, side.dilation))
    return lax.pad(g, jnp.zeros((), g.dtype), widths), back


def _depthwise(geometry: Geometry, x: Array, kernel: Array) -> Array:
    weights = widen(kernel).reshape(-1, kernel.shape[-1])
    taps = (_per_feature(tap, kernel.shape[-1]) for tap in _taps(x, geometry))
    terms = (widen(tap) * weights[number] for number, tap in enumerate(taps))
    return cast(functools.reduce(operator.add, terms), x.dtype)


def _per_feature(x: Array, features: int) -> Array:
    return x if x.shape[-1] == features else jnp.repeat(x, features // x.shape[-1], -1)


def _depthwise_input_gradient(geometry: Geometry, g: Array, kernel: Array) -> Array:
    spread, back = _spread(widen(g), geometry)
    return cast(_depthwise(back, spread, jnp.flip(kernel, range(len(geometry)))), g.dtype)


def _depthwise_kernel_gradient(geometry: Geometry, g: Array, x: Array) -> Array:
    padded = _padded(x, geometry)

    def of_tap(number: Array) -> Array:
        product = widen(_per_feature(_tap(padded, geometry, number), g.shape[-1])) * widen(g)
        return fused_sum(product, tuple(range(g.ndim - 1)))

    # A loop, or XLA would hold every tap's products at once.
    sums = lax.map(of_tap, jnp.arange(tap_count(geometry)))
    return cast(sums.reshape(*(side.window for side in geometry), 1, -1), g.dtype)


def _pointwise(geometry: Geometry, x: Array, kernel: Array) -> Array:
    (tap,) = _taps(x, geometry)
    return products.project(tap, kernel.reshape(kernel.shape[-2:]))


def _pointwise_input_gradient(geometry: Geometry, g: Array, kernel: Array) -> Array:
    return _spread(products.input_gradient(g, kernel.reshape(kernel.shape[-2:])), geometry)[0]


def _patch_kernel_gradient(geometry: Geometry, g: Array, x: Array) -> Array:
    """XLA's own form first transposes ``g``, which costs more than the product."""
    pixels, wide = math.prod(g.shape[1:-1]), compute_dtype(g.dtype)
    patches = jnp.concatenate(_taps(x, geometry), -1)
    # One product per example runs in parallel, if their results are small beside the operands.
    leading = (g.shape[0], pixels) if pixels >= 4 * g.shape[-1] else (1, g.shape[0] * pixels)
    operands = (array.reshape(*leading, array.shape[-1]) for array in (patches, g))
    total = jnp.einsum("npc,npf->ncf", *operands, preferred_element_type=wide).sum(0)
    return cast(total.reshape(*(s.window for s in geometry), x.shape[-1], -1), g.dtype)


def forms(
    geometry: Geometry, groups: int, channels: int, features: int
) -> dict[str, Callable[[Geometry, Array, Array], Array]]:
    """Any better ways to the result ``"out"`` and the gradients of ``"x"`` and ``"kernel"``."""
    taps = tap_count(geometry)
    if 1 < groups == channels and taps <= _MOST_TAPS:
        # With several features for each channel, the spread cotangent would be far larger than x.
        dx = {"x": _depthwise_input_gradient} if features == channels else {}
        return {"out": _depthwise, "kernel": _depthwise_kernel_gradient, **dx}
    if groups == 1 and taps == 1:
        return {"out": _pointwise, "x": _pointwise_input_gradient, "kernel": _patch_kernel_gradient}
    # XLA's form copies both operands. Patches nearly as large are no faster, and need more.
    if groups == 1 and taps * channels <= min((channels + features) // 2, _MOST_PATCH_ELEMENTS):
        return {"kernel": _patch_kernel_gradient}
    return {}
