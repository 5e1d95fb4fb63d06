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

from jaxops._base.sharding import explicit_spec, mesh_of
from jaxops._formula.stable_math import zero_where

Axes = tuple[int, ...]

LARGE = 2**14  # Smaller arrays stay in the cache, and are not worth the longer compile.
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


def weighted_sum(term: Array, weights: Array, axes: Axes) -> Array:
    """The sum of ``term * weights``, in which a weight of 0 hides even a NaN.

    That takes a select, so a CPU first tries without it. A finite sum shows that none was needed.
    """

    def careful(term: Array, weights: Array) -> Array:
        return fused_sum(zero_where(weights == 0, term * weights), axes)

    def on_cpu(term: Array, weights: Array) -> Array:
        quick = (term * weights).sum(axes, keepdims=True)
        return lax.cond(_all(jnp.isfinite(quick)), lambda: quick, lambda: careful(term, weights))

    @jax.custom_jvp
    def either(term: Array, weights: Array) -> Array:
        return lax.platform_dependent(term, weights, cpu=on_cpu, default=careful)

    either.defjvp(functools.partial(jax.jvp, careful))
    # On a mesh the devices would have to agree on the branch.
    has_cpu_form = _has_cpu_form(term, axes) and mesh_of([term, weights]).size <= 1
    return (either if has_cpu_form else careful)(term, weights)


@jax.custom_batching.custom_vmap
def _all(flags: Array) -> Array:
    """Under ``vmap`` it is one answer for all examples, or a ``cond`` would run both branches."""
    return flags.all()


_all.def_vmap(lambda size, is_mapped, flags: (_all(flags), False))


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
