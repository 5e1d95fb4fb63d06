"""The arrays that a function keeps for its backward pass, found without running it."""

import collections
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxpr_as_fun, jaxprs_in_params

from jaxops._base import compat
from jaxops._base.public import public
from jaxops._report.sites import LEANER, Site, site_of, sites


@public
@dataclass(frozen=True)
class SavedArrays:
    """``count`` arrays of one type that the same lines save, as in a model's repeated layers."""

    shape: tuple[int, ...]
    dtype: str
    count: int
    bytes: int  # of them all
    op: str  # whose gradient reads them; several are joined by commas, and so are their sources
    source: str
    leaner: str | None  # a jaxops op that would save less


def _readers(jaxpr: Any, known: Mapping[Any, Site]) -> list[list[Site]]:
    """For each input of a backward pass, the ops whose gradients read it."""
    found: dict[Any, list[Site]] = collections.defaultdict(list)
    for equation in jaxpr.eqns:
        for variable, readers in _operand_readers(equation, known):
            if not isinstance(variable, Literal):
                found[variable] += readers
    return [found[variable] for variable in jaxpr.invars]


def _operand_readers(equation: Any, known: Mapping[Any, Site]) -> Iterator[tuple[Any, list[Site]]]:
    bodies, site = list(jaxprs_in_params(equation.params)), known.get(compat.traceback(equation))
    if site or not bodies:
        site = site or site_of(equation)
        yield from ((variable, [site]) for variable in equation.invars)
        return
    for body in bodies:
        # A body takes the last operands: those of a cond come after its index.
        yield from zip(equation.invars[::-1], _readers(body, known)[::-1], strict=False)


def _joined(names: Iterator[str]) -> str:
    return ", ".join(sorted(set(names) - {""}))


def _grouped(arrays: list[tuple[Any, list[Site]]]) -> tuple[SavedArrays, ...]:
    groups = collections.Counter((a.shape, a.dtype, frozenset(readers)) for a, readers in arrays)
    rows = (
        SavedArrays(
            shape,
            str(dtype),
            count,
            count * math.prod(shape) * dtype.itemsize,
            _joined(site.op for site in readers),
            _joined(site.source for site in readers),
            _joined(f"jaxops.{LEANER[s.op]}" for s in readers if s.op in LEANER) or None,
        )
        for (shape, dtype, readers), count in groups.items()
    )
    return tuple(sorted((row for row in rows if row.bytes), key=lambda row: -row.bytes))


def saved_arrays(
    function: Callable[..., Any], wanted: Sequence[Any], others: Sequence[Any]
) -> tuple[tuple[SavedArrays, ...], tuple[SavedArrays, ...]]:
    """What ``function(wanted, others)`` computes and saves, then the inputs that it saves."""
    primal = jax.make_jaxpr(function)(wanted, others)

    def forward(wanted: Sequence[Any], others: Sequence[Any]) -> Any:
        # Evaluating the jaxpr hands each equation's traceback on to all that derives from it.
        return jax.vjp(lambda wanted: jaxpr_as_fun(primal)(*wanted, *others)[0], wanted)[1]

    saving, pull_back = jax.make_jaxpr(forward, return_shape=True)(wanted, others)
    backward = jax.make_jaxpr(lambda f: f(jnp.ones((), primal.out_avals[0].dtype)))(pull_back)
    readers = _readers(backward.jaxpr, dict(sites(primal.jaxpr)))
    distinct: dict[Any, list[Site]] = {}
    for variable, found in zip(saving.jaxpr.outvars, readers, strict=True):
        # JAX also lists arrays that no gradient reads, and which the compiler never makes.
        if found and not isinstance(variable, Literal):
            distinct.setdefault(variable, []).extend(found)
    inputs = {*saving.jaxpr.invars, *saving.jaxpr.constvars}
    return (
        _grouped([(v.aval, found) for v, found in distinct.items() if v not in inputs]),
        _grouped([(v.aval, found) for v, found in distinct.items() if v in inputs]),
    )
