"""The gradient step that a report is about: a function, and which of its arguments are trained."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._base.checks import as_int, reject
from jaxops._base.options import check_choice
from jaxops._lean.api import as_requested
from jaxops._lean.plan import Request
from jaxops._report.compiler import TARGETS


@dataclass(frozen=True)
class GradientStep:
    """It holds the arguments' types alone, so that a report keeps no array alive.

    Attributes:
        owner: the public function that was called, for error messages.
        leaves: of all the arguments.
        trained: the positions of the leaves that are differentiated.
        optimizer: an optax transformation, or None for the gradient alone.
    """

    owner: str
    fn: Callable[..., Any]
    structure: Any
    leaves: Sequence[Any]
    trained: Sequence[int]
    has_aux: bool
    target: str | None
    optimizer: Any

    def within(self, memory: float | None, offload: float = 0) -> "GradientStep":
        """Under ``lean``, which takes its lowest plan if none is within ``memory``."""
        request = Request(None, memory, offload, is_strict=False)
        return replace(self, fn=as_requested(self.fn, request))

    @property
    def name(self) -> str:
        inner = inspect.unwrap(self.fn, stop=lambda f: not hasattr(f, "__code__"))
        inner = inner.func if isinstance(inner, functools.partial) else inner
        return getattr(inner, "__name__", type(inner).__name__)

    def arguments(self) -> tuple[dict[int, Any], dict[int, Any]]:
        """The arrays to differentiate and the others, by position."""
        trained = {index: self.leaves[index] for index in self.trained}
        others = ((i, leaf) for i, leaf in enumerate(self.leaves) if i not in trained)
        return trained, {index: leaf for index, leaf in others if _is_array(leaf)}

    def loss(self, trained: dict[int, Any], others: dict[int, Any]) -> tuple[Any, list[Any]]:
        """The loss, and the arrays of any auxiliary result."""
        traced = trained | others
        leaves = (traced.get(*pair) for pair in enumerate(self.leaves))
        out = self.fn(*jax.tree.unflatten(self.structure, leaves))
        is_pair = isinstance(out, tuple | list) and len(out) == 2
        loss, aux = out if self.has_aux and is_pair else (out, None)
        is_scalar = _is_array(loss) and not loss.shape and jnp.issubdtype(loss.dtype, jnp.floating)
        if not is_scalar or self.has_aux != is_pair:
            got = jax.tree.map(lambda x: jax.typeof(x).str_short() if _is_array(x) else x, out)
            accepted = "a function with a floating scalar result"
            if self.has_aux or is_pair:
                accepted += ", or with has_aux=True a pair that starts with one"
            reject(self.owner, "fn", accepted, got, TypeError)
        return loss, [*filter(_is_array, jax.tree.leaves(aux))]


def gradient_step(
    owner: str,
    fn: Any,
    args: Sequence[Any],
    argnums: Any,
    has_aux: bool,
    target: Any,
    optimizer: Any,
) -> GradientStep:
    if not callable(fn):
        reject(owner, "fn", "a function", type(fn).__name__, TypeError)
    check_choice(owner, "has_aux", has_aux, (False, True))
    if optimizer is not None and not all(hasattr(optimizer, name) for name in ("init", "update")):
        accepted = "an optax transformation, such as optax.adam(1e-3)"
        reject(owner, "optimizer", accepted, type(optimizer).__name__, TypeError)
    if isinstance(target, str):
        target = next((name for name in TARGETS if _plain(name) == _plain(target)), target)
    check_choice(owner, "target", target, (*TARGETS, None))
    filters = _filters(owner, argnums, len(args))
    flags = (
        flag
        for position, argument in enumerate(args)
        for flag in _is_trained(argument, filters.get(position, ()))
    )
    if not (trained := [index for index, flag in enumerate(flags) if flag]):
        reject(owner, "argnums", "arguments with a floating array in them", argnums, TypeError)
    leaves, structure = jax.tree.flatten(list(args))
    types = [*map(_abstract, leaves)]
    return GradientStep(owner, fn, structure, types, trained, has_aux, target, optimizer)


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()


def _filters(owner: str, argnums: Any, count: int) -> dict[int, list[Any]]:
    """By position, the NNX filters of the differentiated arguments. A plain number has None."""
    nnx = sys.modules.get("flax.nnx")
    found: dict[int, list[Any]] = {}
    for entry in argnums if isinstance(argnums, Sequence) else [argnums]:
        is_filtered = nnx is not None and isinstance(entry, nnx.DiffState)
        position = as_int(owner, "argnums", entry.argnum if is_filtered else entry)
        if not -count <= position < count:
            reject(owner, "argnums", f"among the {count} arguments", argnums)
        test = nnx.filterlib.to_predicate(entry.filter) if nnx and is_filtered else None
        found.setdefault(position % count, []).append(test)
    return found


def _is_trained(argument: Any, filters: Sequence[Any]) -> list[bool]:
    """Per leaf. Without a filter, NNX's variables are trained only if they are a ``Param``."""
    nnx = sys.modules.get("flax.nnx")

    def is_variable(node: Any) -> bool:
        return nnx is not None and isinstance(node, nnx.Variable)

    paths = (
        {id(node): path for path, node in nnx.iter_graph(argument)} if nnx and any(filters) else {}
    )

    def passes(test: Any, node: Any) -> bool:
        if test is not None:
            return bool(test(paths.get(id(node), ()), node))
        return nnx is None or not is_variable(node) or isinstance(node, nnx.Param)

    return [
        _is_floating(leaf) and any(passes(test, node) for test in filters)
        for node in jax.tree.leaves(argument, is_leaf=is_variable)
        for leaf in jax.tree.leaves(node)
    ]


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _is_floating(leaf: Any) -> bool:
    return isinstance(leaf, float) or (_is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact))


def _abstract(leaf: Any) -> Any:
    if not _is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    sharding = leaf.sharding if getattr(leaf, "committed", False) else None
    weak = getattr(leaf, "weak_type", False)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding, weak_type=weak)
