"""A formula that XLA and the GPU kernels can both run, and its XLA evaluation."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.checks import is_number
from jaxops._base.dtypes import cast, compute_dtype, is_float
from jaxops._base.packing import Packed
from jaxops._base.shapes import Shape, sum_to_shape
from jaxops._base.sharding import explicit_spec, is_explicitly_sharded, shard_alike
from jaxops._formula.cpu_reductions import fused_sum, largest, padded_sum, weighted_sum
from jaxops._formula.stable_math import with_slope

# Arrays by name, for the code that handles every formula alike.
Values = Mapping[str, Any]
Pair = tuple[Array, Array]


class Unservable(ValueError):
    """No kernel fits; the message says what one would need."""


def negligible(dtype: Any) -> float:
    """Small enough to vanish beside 1, with a square that does not underflow."""
    return math.sqrt(jnp.finfo(dtype).tiny)


class Backend(Protocol):
    """What a formula cannot write in plain elementwise ``jax.numpy``.

    A row is the set of elements that differ only along the fusion's ``axes``. A kernel takes
    all reductions that do not depend on each other in one pass over the row.
    """

    @property
    def count(self) -> Any:
        """The number of elements in a row."""

    @property
    def index(self) -> Array:
        """Each element's position along the last axis."""

    def sum(self, *terms: Array, fusible: int = 0) -> tuple[Array, ...]:
        """The first ``fusible`` terms have no select, and no part that anything else reads."""

    def partial_sums(self, terms: Pair, axes: tuple[int, ...]) -> Pair:
        """``terms`` with these of the row's axes summed, or as they are if that gains nothing."""

    def estimate_mean(self, term: Array) -> Array | None:
        """A number within 8 standard deviations of the row's mean, from a small part of the row.

        None if the mean itself costs no more.
        """

    def nonzero_sum(self, term: Array) -> Array:
        """The sum of a term that is not negative, plus a ``negligible`` amount."""

    def weighted_sum(self, term: Array, weights: Array) -> Array:
        """The sum of ``term * weights``, in which a weight of 0 hides even a NaN."""

    def max(self, term: Array, at_least: float = -math.inf) -> Array:
        """A kernel sums ``exp(x - shift)`` in the same pass, if ``shift`` follows from this alone.

        Such a shift must be finite for any maximum.
        """

    def pick(self, term: Array, index: Array) -> Array | None:
        """Each row's element at ``index``, or None where a masked sum is the better way to it."""

    def power(self, base: Array, exponent: Array) -> Array: ...

    def with_slope(self, value: Array, x: Array, slope: Any) -> Array:
        """``value``, which a second derivative takes for a function of ``x`` with this slope."""


@dataclass(frozen=True, eq=False)
class Fusion:
    """Elementwise arithmetic and row reductions over arrays that broadcast together.

    The formula takes a ``Backend``, then its operands by name: floats in float32 or wider, and
    codes unpacked. It returns results by name. Each is summed down to the shape of its output,
    then rounded once to that output's dtype.
    """

    formula: Callable[..., Mapping[str, Array]]
    outputs: Mapping[str, jax.ShapeDtypeStruct]
    axes: tuple[int, ...] = ()  # They are negative, so that a new batch axis does not move them.
    constants: Mapping[str, float] = field(default_factory=dict)
    axis_names: tuple[Any, ...] = ()  # Each row continues across these mapped axes.
    row_values: tuple[str, ...] = ()  # These outputs are constant along a row, and not summed.
    group_size: int = 1  # A row also spans this many neighbours on the last axis; XLA alone can.
    recomputes_from: tuple[str, ...] = ()  # The forward pass did part of the same work on these.
    joins_sums: bool = False  # XLA takes each two partial sums as one reduction.
    # A formula that is not elementwise along ``axes`` brings a Pallas kernel of its own, which is
    # called as ``own_kernel(fusion, arrays, config, interpret)``. Those axes are never sharded.
    own_kernel: Callable[..., dict[str, Array]] | None = None

    def shape(self, arrays: Values) -> Shape:
        parts = (*arrays.values(), *self.outputs.values())
        return jnp.broadcast_shapes(*(part.shape for part in parts))

    def dtype(self, arrays: Values) -> np.dtype:
        parts = (*arrays.values(), *self.outputs.values())
        return compute_dtype(*(part.dtype for part in parts if is_float(part)))


@dataclass(frozen=True)
class XlaBackend:
    """Whole arrays. With ``axis_names``, a row continues across those mapped axes."""

    shape: Shape
    axes: tuple[int, ...]
    axis_names: tuple[Any, ...] = ()
    group_size: int = 1
    # Each operand as the formula receives it, and as it lies in memory.
    operands: tuple[tuple[Any, Any], ...] = ()
    joins_sums: bool = False

    @property
    def count(self) -> Any:
        local = self.group_size * math.prod(self.shape[axis] for axis in self.axes)
        return local * math.prod(lax.axis_size(name) for name in self.axis_names)

    @property
    def index(self) -> Array:
        local = lax.iota(jnp.int32, self.shape[-1])
        return local + lax.axis_index(self.axis_names) * local.size if self.axis_names else local

    def sum(self, *terms: Array, fusible: int = 0) -> tuple[Array, ...]:
        sums = tuple(self.sum_over(term, self.axes, i < fusible) for i, term in enumerate(terms))
        sums = tuple(map(self._sum_within_groups, sums))
        return lax.psum(sums, self.axis_names) if self.axis_names else sums

    def _sum_within_groups(self, sums: Array) -> Array:
        """Only the small sums are reshaped: a reshape of the term would end XLA's fusion."""
        if self.group_size == 1:
            return sums
        groups = sums.reshape(*sums.shape[:-1], sums.shape[-1] // self.group_size, self.group_size)
        return groups.sum(-1).repeat(self.group_size, -1)

    def sum_over(self, term: Array, axes: tuple[int, ...], fusible: bool = False) -> Array:
        return fused_sum(term, axes, fusible or self._stored(term) is not None)

    def _stored(self, term: Array) -> Array | None:
        return next((stored for operand, stored in self.operands if operand is term), None)

    def partial_sums(self, terms: Pair, axes: tuple[int, ...]) -> Pair:
        if not axes:
            return terms
        # Without a barrier XLA merges these with each later sum, and reads the term for each.
        if not self.joins_sums:
            first, second = (lax.optimization_barrier(self.sum_over(term, axes)) for term in terms)
            return first, second
        # For two sums, a GPU's compiler counts the work that feeds them twice, and so will not
        # fuse a costly activation in. As the parts of a complex number they are one sum.
        both = lax.optimization_barrier(lax.complex(*terms).sum(axes, keepdims=True))
        return both.real, both.imag

    def estimate_mean(self, term: Array) -> Array | None:
        # The mean of one part in n is within sqrt(n) standard deviations, whatever the outliers.
        stored, parts, spec = self._stored(term), 64, explicit_spec(term)
        sample = term if stored is None else stored
        for axis in sorted(axis % term.ndim for axis in self.axes):
            size = term.shape[axis]
            # The first axis stays whole, as devices may share it.
            if axis and not spec[axis] and not jax.export.is_symbolic_dim(size) and size:
                kept = -(-size // parts)
                sample, parts = lax.slice_in_dim(sample, 0, kept, axis=axis), parts * kept // size
        if sample.shape == term.shape:
            return None
        local = lax.stop_gradient(sample).mean(self.axes, term.dtype, keepdims=True)
        local = self._sum_within_groups(local) / self.group_size
        return lax.pmean(local, self.axis_names) if self.axis_names else local

    def nonzero_sum(self, term: Array) -> Array:
        local = padded_sum(term, self.axes, negligible(term.dtype))
        return lax.psum(local, self.axis_names) if self.axis_names else local

    def weighted_sum(self, term: Array, weights: Array) -> Array:
        local = weighted_sum(term, weights, self.axes)
        return lax.psum(local, self.axis_names) if self.axis_names else local

    def max(self, term: Array, at_least: float = -math.inf) -> Array:
        # Formulas use a maximum only as a shift that cancels, so it carries no gradient.
        local = largest(lax.stop_gradient(term), self.axes, at_least)
        return lax.pmax(local, self.axis_names) if self.axis_names else local

    def pick(self, term: Array, index: Array) -> Array | None:
        if self.axis_names or is_explicitly_sharded(term):
            return None
        return jnp.take_along_axis(term, index, -1, mode="clip")

    def power(self, base: Array, exponent: Array) -> Array:
        return jnp.power(base, exponent)

    def with_slope(self, value: Array, x: Array, slope: Any) -> Array:
        return with_slope(value, x, slope)


def evaluate(fusion: Fusion, arrays: Values) -> dict[str, Array]:
    """Run ``fusion`` as ordinary JAX operations."""
    dtype = fusion.dtype(arrays)
    unpacked = {name: a.unpack() if isinstance(a, Packed) else a for name, a in arrays.items()}
    stored = shard_alike({**fusion.constants, **unpacked})
    values = {
        n: cast(v, dtype) if n in fusion.constants or is_float(v) else v for n, v in stored.items()
    }
    operands = tuple(zip(values.values(), stored.values(), strict=True))
    row = fusion.shape(arrays), fusion.axes, fusion.axis_names, fusion.group_size
    backend = XlaBackend(*row, operands, fusion.joins_sums)
    results = fusion.formula(backend, **values)
    return {
        name: cast(sum_to_shape(results[name], output.shape, backend.sum_over), output.dtype)
        for name, output in fusion.outputs.items()
    }


def evaluate_on_gpu(fusion: Fusion, arrays: Values) -> dict[str, Array]:
    """Keeps a GPU from storing more than a recomputation needs, without ending any fusion.

    XLA would store forward work for reuse here, and would skip the rounding of a 16-bit result to
    store it in float32. A factor of 1 that it cannot see through prevents both.
    """
    sources = {name: arrays[name] for name in fusion.recomputes_from if is_float(arrays.get(name))}
    if not sources:
        return evaluate(fusion, arrays)
    one = lax.optimization_barrier(jnp.ones((), jnp.float32))
    hidden = {name: source * one.astype(source.dtype) for name, source in sources.items()}
    results = evaluate(fusion, {**arrays, **hidden})
    return {n: r * one.astype(r.dtype) if r.dtype.itemsize < 4 else r for n, r in results.items()}


Runner = Callable[[Fusion, Values], dict[str, Array]]


def fuse(
    run: Runner,
    formula: Callable[..., Mapping[str, Array]],
    operands: Values,
    outputs: Mapping[str, jax.ShapeDtypeStruct],
    **structure: Any,
) -> dict[str, Array]:
    """Have ``run`` evaluate a formula. ``structure`` holds further fields of the ``Fusion``.

    An operand that is a Python number becomes a constant, and one that is None is passed as it is.
    """
    absent = {name: None for name, value in operands.items() if value is None}
    constants = {name: value for name, value in operands.items() if is_number(value)}
    arrays = {n: v for n, v in operands.items() if n not in absent and n not in constants}
    complete = functools.partial(formula, **absent)
    return run(Fusion(complete, outputs, constants=constants, **structure), arrays)
