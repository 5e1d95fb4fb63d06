"""Takes a pytree apart and puts it back as it was. JAX's own way sorts every dict."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import jax

Rebuild = Callable[[Iterator[Any]], Any]


def flatten(tree: Any, is_leaf: Callable[[Any], bool]) -> tuple[list[Any], Rebuild]:
    """The leaves, and a function that makes a like tree from an iterator of new ones."""
    if _is_dict(tree):
        keys, empty = [*tree], tree.copy()
        empty.clear()
        leaves, rebuild = flatten([*tree.values()], is_leaf)
        return leaves, lambda new: empty | dict(zip(keys, rebuild(new), strict=True))
    parts, structure = jax.tree.flatten(tree, lambda node: _is_dict(node) or is_leaf(node))
    flattened = [flatten(part, is_leaf) if _is_dict(part) else ([part], next) for part in parts]
    rebuilds = [rebuild for _, rebuild in flattened]
    leaves = [leaf for leaves, _ in flattened for leaf in leaves]
    return leaves, lambda new: jax.tree.unflatten(structure, [each(new) for each in rebuilds])


def _is_dict(node: Any) -> bool:
    return type(node) in (dict, collections.defaultdict)
