"""Splits a formula into passes over a row, one for each reduction.

The formula is traced once per pass. The backend answers the reductions that it already knows, and
stops the trace at the first that it does not.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._formula.fusion import Fusion, KernelBackend, XlaBackend, evaluate
from jaxops.pallas.tiles import Tile


class Reduction(NamedTuple):
    combine: Callable[[Array, Array], Array]
    reduce: Callable[..., Array]
    identity: float


SUM = Reduction(jnp.add, jnp.sum, 0.0)
_MAX = Reduction(jnp.maximum, jnp.max, -jnp.inf)


class Pending(Exception):
    """The formula has asked for a reduction that needs another pass."""

    def __init__(self, reduction: Reduction, terms: tuple[Array, ...]) -> None:
        self.reduction, self.terms = reduction, terms


@dataclass
class TileBackend(KernelBackend):
    tile: Tile
    start: Any
    known: list[list[Array]]

    @property
    def count(self) -> int:
        return self.tile.tiling.width

    @property
    def index(self) -> Array:
        return self.tile.index() + self.start

    def sum(self, *terms: Array, fusible: int = 0) -> tuple[Array, ...]:
        return self._answer(SUM, terms)

    def max(self, term: Array, at_least: float = -math.inf) -> Array:
        (peak,) = self._answer(_MAX, (term,))
        return peak if at_least == -math.inf else jnp.maximum(peak, at_least)

    def power(self, base: Array, exponent: Array) -> Array:
        """Mosaic has no ``pow``. The relative error grows with ``|exponent * log(base)|``."""
        base, exponent = (v.astype(jnp.result_type(base, exponent)) for v in (base, exponent))
        magnitude = jnp.where(exponent == 0, 1, jnp.exp(exponent * jnp.log(jnp.abs(base))))
        whole, odd = jnp.round(exponent) == exponent, jnp.round(exponent / 2) != exponent / 2
        negative = jnp.where(whole, jnp.where(odd, -magnitude, magnitude), jnp.nan)
        return jnp.where(base < 0, negative, magnitude)

    def _answer(self, reduction: Reduction, terms: tuple[Array, ...]) -> tuple[Array, ...]:
        if not self.known:
            raise Pending(reduction, terms)
        return tuple(map(self.tile.spread, self.known.pop(0)))


@dataclass(frozen=True)
class _Recorder(KernelBackend, XlaBackend):
    """Notes the reductions that a formula asks for."""

    found: list[tuple[Reduction, int]] = field(default_factory=list)

    def sum(self, *terms: Array, fusible: int = 0) -> tuple[Array, ...]:
        self.found.append((SUM, len(terms)))
        return XlaBackend.sum(self, *terms)

    def max(self, term: Array, at_least: float = -math.inf) -> Array:
        self.found.append((_MAX, 1))
        return super().max(term)


def reductions(fusion: Fusion, arrays: Mapping[str, Array]) -> list[tuple[Reduction, int]]:
    """The kind and the number of terms of each reduction in the formula."""
    found: list[tuple[Reduction, int]] = []

    def formula(backend: Any, **values: Array) -> Mapping[str, Array]:
        return fusion.formula(_Recorder(backend.shape, backend.axes, found=found), **values)

    jax.eval_shape(functools.partial(evaluate, replace(fusion, formula=formula)), arrays)
    return found
