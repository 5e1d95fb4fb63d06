"""A formula as a graph of operations on one element. Every kernel is made from this."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base import compat
from jaxops._base.dtypes import is_float
from jaxops._formula.fusion import Fusion, Pair, Unservable, Values, negligible
from jaxops._formula.stable_math import zero_where

REDUCTIONS = ("row_sum", "row_max")
# A kernel is never differentiated, so these are replaced by their bodies.
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_IDENTITIES = ("broadcast_in_dim", "copy", "reshape", "stop_gradient")


@dataclass(frozen=True, eq=False)
class Node:
    """One value of a formula.

    Attributes:
        kind: "load", "index", "constant", "row_sum", "row_max", or the name of a JAX primitive.
        value: a load's array name, a constant's number, or a primitive's function of its operands.
        varies: whether it differs between the columns of a row.
        round: how many reductions must follow one another before it is known.
    """

    kind: str
    dtype: np.dtype
    value: Any = None
    operands: tuple["Node", ...] = ()
    varies: bool = False
    round: int = 0


def derived(kind: str, dtype: np.dtype, operands: Iterable[Node], function: Any = None) -> Node:
    operands, reduces = tuple(operands), kind in REDUCTIONS
    varies = not reduces and any(operand.varies for operand in operands)
    rounds = max((operand.round for operand in operands), default=0) + reduces
    return Node(kind, dtype, function, operands, varies, rounds)


def ancestors(nodes: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """``nodes`` and all that they read, operands first. It does not look behind a ``stop``."""
    found: dict[Node, None] = {}
    pending = [(node, False) for node in reversed([*nodes])]
    while pending:
        node, is_expanded = pending.pop()
        if is_expanded or node in found or stop(node):
            found[node] = None
        else:
            pending += [(node, True), *((operand, False) for operand in reversed(node.operands))]
    return [*found]


def trace(fusion: Fusion, arrays: Values) -> dict[str, Node]:
    """Each output's term for one element, for a fusion over the rows of a matrix."""
    dtype, shape = fusion.dtype(arrays), fusion.shape(arrays)

    def formula(index: Array, *elements: Array) -> list[Array]:
        values = {name: jnp.asarray(value, dtype) for name, value in fusion.constants.items()}
        values |= dict(zip(arrays, elements, strict=True))
        results = fusion.formula(_ElementBackend(shape[-1], index), **values)
        return [jnp.asarray(results[name], dtype) for name in fusion.outputs]

    def varies(array: Array) -> bool:
        return array.shape == shape or array.shape[-1] > 1

    inputs = [Node("index", np.dtype("int32"), varies=True)] + [
        Node("load", dtype if is_float(a) else a.dtype, name, varies=varies(a))
        for name, a in arrays.items()
    ]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        closed = jax.make_jaxpr(formula)(*(jax.ShapeDtypeStruct((), node.dtype) for node in inputs))
    return dict(zip(fusion.outputs, _translate(closed, inputs), strict=True))


# This marks a reduction in the trace, and is never evaluated.
_reduce_p = compat.Primitive("jaxops_reduce")
_reduce_p.def_abstract_eval(lambda term, kind: term.update(weak_type=False))


@dataclass(frozen=True)
class _ElementBackend:
    """A kernel holds its row on the chip, so XLA's shortcuts gain nothing here."""

    count: int
    index: Array

    def sum(self, *terms: Array, fusible: int = 0) -> tuple[Array, ...]:
        return tuple(_reduce_p.bind(term, kind="row_sum") for term in terms)

    def partial_sums(self, terms: Pair, axes: tuple[int, ...]) -> Pair:
        return terms

    def estimate_mean(self, term: Array) -> Array | None:
        return None

    def nonzero_sum(self, term: Array) -> Array:
        return self.sum(term)[0] + negligible(term.dtype)

    def weighted_sum(self, term: Array, weights: Array) -> Array:
        return self.sum(zero_where(weights == 0, term * weights))[0]

    def max(self, term: Array, at_least: float = -math.inf) -> Array:
        peak = _reduce_p.bind(term, kind="row_max")
        return peak if at_least == -math.inf else jnp.maximum(peak, at_least)

    def pick(self, term: Array, index: Array) -> Array | None:
        return self.sum(jnp.where(self.index == index, term, 0))[0]

    def power(self, base: Array, exponent: Array) -> Array:
        """Mosaic has no ``pow``. The relative error grows with ``|exponent * log(base)|``."""
        dtype = jnp.result_type(base, exponent)
        base, exponent = jnp.asarray(base, dtype), jnp.asarray(exponent, dtype)
        magnitude = jnp.where(exponent == 0, 1, jnp.exp(exponent * jnp.log(jnp.abs(base))))
        whole, odd = jnp.round(exponent) == exponent, jnp.round(exponent / 2) != exponent / 2
        negative = jnp.where(whole, jnp.where(odd, -magnitude, magnitude), jnp.nan)
        return jnp.where(base < 0, negative, magnitude)

    def with_slope(self, value: Array, x: Array, slope: Any) -> Array:
        return value  # A kernel is differentiated through its formula in XLA.


def _translate(closed: Any, inputs: list[Node]) -> list[Node]:
    jaxpr, constants = compat.opened(closed)
    nodes = {v: _constant(c, v.aval) for v, c in zip(jaxpr.constvars, constants, strict=True)}
    nodes.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atom: Any) -> Node:
        return _constant(atom.val, atom.aval) if isinstance(atom, compat.Literal) else nodes[atom]

    for equation in jaxpr.eqns:
        results = _equation(equation, [*map(read, equation.invars)])
        nodes.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _equation(equation: Any, operands: list[Node]) -> list[Node]:
    name, params = equation.primitive.name, equation.params
    dtypes = [_scalar_dtype(result.aval) for result in equation.outvars]
    if equation.primitive is _reduce_p:
        return [derived(params["kind"], dtypes[0], operands)]
    if name in _CALLS:
        return _translate(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], operands)
    if name in _IDENTITIES:
        return operands[:1]
    if not equation.primitive.multiple_results:
        bind = functools.partial(equation.primitive.bind, **params)
        return [derived(name, dtypes[0], operands, bind)]

    # A loop in a user's formula was traced on scalars, and must be mapped to take a tile.
    def result(position: int) -> Callable[..., Array]:
        return jnp.vectorize(lambda *args: equation.primitive.bind(*args, **params)[position])

    return [derived(name, dtype, operands, result(i)) for i, dtype in enumerate(dtypes)]


def _constant(value: Any, aval: Any) -> Node:
    dtype = _scalar_dtype(aval)
    return Node("constant", dtype, np.asarray(value, dtype).item())


def _scalar_dtype(aval: Any) -> np.dtype:
    if aval.shape:
        raise Unservable(f"needs a formula of single elements; got a step of shape {aval.shape}")
    return aval.dtype
