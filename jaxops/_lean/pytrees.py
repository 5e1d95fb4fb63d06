"""Takes a pytree apart and puts it back as it was. JAX's own way sorts every dict."""

import collections
import contextlib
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


@contextlib.contextmanager
def restored_on_error(tree: Any, is_leaf: Callable[[Any], bool]) -> Iterator[None]:
    """Undoes changes to the dicts and lists in ``tree``, such as ``batch.pop("labels")``."""
    before = [(container, container.copy()) for container in _containers(tree, is_leaf)]
    try:
        yield
    except BaseException:
        for container, items in before:
            container.clear()
            (container.update if _is_dict(container) else container.extend)(items)
        raise


def _containers(tree: Any, is_leaf: Callable[[Any], bool]) -> Iterator[Any]:
    for node in jax.tree.leaves(tree, lambda n: _is_dict(n) or type(n) is list or is_leaf(n)):
        if _is_dict(node) or type(node) is list:
            yield node
            yield from _containers(tuple(node.values() if _is_dict(node) else node), is_leaf)


def _is_dict(node: Any) -> bool:
    return type(node) in (dict, collections.defaultdict)
