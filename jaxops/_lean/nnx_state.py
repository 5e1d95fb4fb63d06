"""Lends NNX objects to a trace, since only the trace that owns an object may update it.

The function gets the user's own objects. With copies, one that it also closes over would go stale.
"""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from jaxops._lean import pytrees


def is_object(node: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and issubclass(type(node), nnx.Pytree | nnx.Variable)


def attributes(node: Any) -> dict[str, Any]:
    return node.__getstate__() if _is_variable(node) else vars(node)


def set_attribute(node: Any, name: str, value: Any) -> None:
    """Without the checks and hooks of an assignment, which have already run."""
    object.__setattr__(node, name, value)


def contents(tree: Any) -> list[Any]:
    """The leaves and the NNX objects in ``tree``, and all that those objects hold."""
    found: dict[int, Any] = {}
    pending = [tree]
    while pending:
        for leaf in pytrees.flatten(pending.pop(), is_object)[0]:
            if is_object(leaf) and id(leaf) not in found:
                pending.append([*attributes(leaf).values()])
            found[id(leaf)] = leaf
    return [*found.values()]


def owned(nodes: Iterable[Any]) -> list[Any]:
    """The NNX objects that the present trace may update."""
    return [node for node in nodes if is_object(node) and _holder(node)._trace_state.is_valid()]


def claim(objects: Iterable[Any]) -> None:
    """Make the present trace their owner."""
    for holder in map(_holder, objects):
        set_attribute(holder, "_trace_state", type(holder._trace_state)())


@contextlib.contextmanager
def restored_on_error(objects: list[Any]) -> Iterator[None]:
    before = [dict(attributes(node)) for node in objects]
    held = tuple(value for values in before for value in values.values())
    try:
        with pytrees.restored_on_error(held, is_object):
            yield
    except BaseException:
        for node, values in zip(objects, before, strict=True):
            for name in attributes(node).keys() - values.keys():
                object.__delattr__(node, name)
            for name, value in values.items():
                set_attribute(node, name, value)
        claim(objects)
        raise


def _is_variable(node: Any) -> bool:
    return isinstance(node, sys.modules["flax.nnx"].Variable)


def _holder(node: Any) -> Any:
    """What records the owner of ``node``."""
    return node if _is_variable(node) else node._pytree__state
