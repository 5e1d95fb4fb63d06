"""Sums and maxima, in the forms that XLA's CPU compiler runs fastest.

There a reduction goes to a library, which fuses plain arithmetic around it but no select, and no
value that has a second reader. Anything else is written out in full and read back.
"""

import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.sharding import explicit_spec

Axes = tuple[int, ...]

LARGE = 2**16  # Smaller arrays stay in the cache, and are not worth the longer compile.
_PARTS = 8  # With more, XLA stops fusing a term into each of its slices.


def _has_cpu_form(term: Array, axes: Axes) -> bool:
    static = not any(map(jax.export.is_symbolic_dim, term.shape))
    return static and bool(axes) and term.size >= LARGE and not any(explicit_spec(term))


def _linear_on_cpu(
    term: Array, on_cpu: Callable[[Array], Array], plain: Callable[[Array], Array], axes: Axes
) -> Array:
    """One of two ways to the same sum, differentiated as a plain one."""

    @jax.custom_jvp
    def either(term: Array) -> Array:
        return lax.platform_dependent(term, cpu=on_cpu, default=plain)

    either.defjvp(lambda terms, tangents: (either(*terms), tangents[0].sum(axes, keepdims=True)))
    return either(term)


def _starting_from(start: float, combine: Callable[..., Array], term: Array, axes: Axes) -> Array:
    """A start value costs nothing, where an operation on the result would split the fusion."""
    positive = [axis % term.ndim for axis in axes]
    return jnp.expand_dims(
        lax.reduce(term, np.array(start, term.dtype), combine, positive), positive
    )


def largest(term: Array, axes: Axes, at_least: float) -> Array:
    def plain(term: Array) -> Array:
        peak = term.max(axes, keepdims=True, initial=-jnp.inf)
        return peak if at_least == -math.inf else jnp.maximum(peak, at_least)

    if at_least == -math.inf or not _has_cpu_form(term, axes):
        return plain(term)
    on_cpu = functools.partial(_starting_from, at_least, lax.max, axes=axes)
    return lax.platform_dependent(term, cpu=on_cpu, default=plain)


def padded_sum(term: Array, axes: Axes, tiny: float) -> Array:
    """The sum, plus at least one ``tiny``."""

    def plain(term: Array) -> Array:
        return term.sum(axes, keepdims=True) + tiny

    if not _has_cpu_form(term, axes):
        return plain(term)
    on_cpu = functools.partial(_starting_from, tiny, lax.add, axes=axes)
    return _linear_on_cpu(term, on_cpu, plain, axes)


def fused_sum(term: Array, axes: Axes, fusible: bool = False) -> Array:
    """A sum that stores an eighth of its term on a CPU, or none if the library can fuse it."""

    def plain(term: Array) -> Array:
        return term.sum(axes, keepdims=True)

    if not _has_cpu_form(term, axes):
        return plain(term)
    # The first axis comes last, and must stay divisible among the devices that may share it.
    candidates = sorted((axis % term.ndim for axis in axes), key=lambda axis: (axis == 0, axis))
    axis = next((a for a in candidates if term.shape[a] % (_PARTS if a else 64) == 0), None)

    def on_cpu(term: Array) -> Array:
        return _opaque(plain(term if fusible or axis is None else _folded(term, axis)))

    return _linear_on_cpu(term, on_cpu, plain, axes)


def _folded(term: Array, axis: int) -> Array:
    """Adds slices elementwise, which XLA fuses with whatever computes them."""
    if axis:
        parts = jnp.split(term, _PARTS, axis)
    else:
        grouped = term.reshape(-1, _PARTS, *term.shape[1:])
        parts = [grouped[:, part] for part in range(_PARTS)]
    return _opaque(functools.reduce(operator.add, parts))


def _opaque(array: Array) -> Array:
    """The identity, as a select, at which the library's fusion ends."""
    return jnp.where(array != array, jnp.nan, array)
