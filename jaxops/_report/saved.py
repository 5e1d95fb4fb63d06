"""The arrays that a function keeps for its backward pass, found without running it."""

import collections
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxpr_as_fun, jaxprs_in_params

from jaxops._base import compat
from jaxops._base.public import public
from jaxops._base.sites import Site, site_of, sites
from jaxops._lean.emit.storage import IDLE_LOOP
from jaxops._lean.graph.rules import rule_of
from jaxops._report.hints import op_hint, shape_hints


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
    leaner: str | None  # a jaxops op that would free them


def _readers(jaxpr: Any, known: Mapping[Any, Site]) -> list[list[Site]]:
    """For each input of a backward pass, the ops whose gradients read it."""
    found: dict[Any, list[Site]] = collections.defaultdict(list)
    for equation in reversed(jaxpr.eqns):
        pairs: Any = _operand_readers(equation, known)
        if _is_barrier(equation):
            pairs = zip(equation.invars, (found[v] for v in equation.outvars), strict=False)
        for variable, readers in pairs:
            if not isinstance(variable, Literal):
                found[variable] += readers
    return [found[variable] for variable in jaxpr.invars]


def _is_barrier(equation: Any) -> bool:
    """Whether it only hands each operand on, to the ops that read it."""
    return rule_of(equation).is_barrier or equation.params.get("name") == IDLE_LOOP


def _makers(jaxpr: Any, known: Mapping[Any, Site]) -> list[Site | None]:
    """For each output of a forward pass, the op that makes it, unless it is an input."""
    found: dict[Any, Site | None] = {}
    for equation in jaxpr.eqns:
        bodies, site = [*jaxprs_in_params(equation.params)], known.get(compat.traceback(equation))
        makers = [site] * len(equation.outvars) if site or not bodies else _makers(bodies[0], known)
        found.update(zip(equation.outvars, makers, strict=False))
    return [None if isinstance(v, Literal) else found.get(v) for v in jaxpr.outvars]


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


def _grouped(arrays: list[tuple[Any, list[Site], str | None]]) -> tuple[SavedArrays, ...]:
    groups = collections.Counter((a.shape, a.dtype, frozenset(s), hint) for a, s, hint in arrays)
    rows = (
        SavedArrays(
            shape,
            str(dtype),
            count,
            count * math.prod(shape) * compat.itemsize(dtype),
            _joined(site.op for site in readers),
            _joined(site.source for site in readers),
            hint,
        )
        for (shape, dtype, readers, hint), count in groups.items()
    )
    return tuple(sorted((row for row in rows if row.bytes), key=lambda row: -row.bytes))


def saved_arrays(
    primal: Any, wanted: Any, others: Any
) -> tuple[tuple[SavedArrays, ...], tuple[SavedArrays, ...]]:
    """What the jaxpr ``primal`` computes and saves for its first result, then the saved inputs."""
    evaluate, leaves = jaxpr_as_fun(primal), jax.tree.leaves

    def forward(wanted: Any, others: Any) -> Any:
        # Evaluating the jaxpr hands each equation's traceback on to all that derives from it.
        return jax.vjp(lambda wanted: evaluate(*leaves((wanted, others)))[0], wanted)[1]

    saving, pull_back = jax.make_jaxpr(forward, return_shape=True)(wanted, others)
    backward = jax.make_jaxpr(lambda f: f(jnp.ones((), primal.out_avals[0].dtype)))(pull_back)
    saving = compat.opened(saving)[0]
    known = dict(sites(compat.opened(primal)[0]))
    readers = _readers(compat.opened(backward)[0], known)
    distinct: dict[Any, list[Site]] = {}
    for variable, found in zip(saving.outvars, readers, strict=True):
        # JAX also lists arrays that no gradient reads, and which the compiler never makes.
        if found and not isinstance(variable, Literal):
            distinct.setdefault(variable, []).extend(found)
    makers = zip(saving.outvars, _makers(saving, known), strict=True)
    made_by = {variable: site for variable, site in makers if not isinstance(variable, Literal)}
    largest: collections.Counter[Site] = collections.Counter()
    for variable, found in distinct.items():
        largest |= collections.Counter(dict.fromkeys(found, variable.aval.size))
    by_shape = shape_hints(primal)

    def hint(variable: Any) -> str | None:
        array, found = variable.aval, distinct[variable]
        name = by_shape.get((array.shape, jnp.issubdtype(array.dtype, jnp.inexact)))
        # Our ops keep a row's statistics too, so only the arrays of full size would go.
        if name is None and array.size == largest[found[0]]:
            name = op_hint(array, made_by[variable], found)
        return name and f"jaxops.{name}"

    inputs = {*saving.invars, *saving.constvars}
    return (
        _grouped([(v.aval, found, hint(v)) for v, found in distinct.items() if v not in inputs]),
        _grouped([(v.aval, found, None) for v, found in distinct.items() if v in inputs]),
    )
