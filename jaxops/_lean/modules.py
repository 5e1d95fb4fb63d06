"""``lean`` inside a Linen or Haiku module, whose state is not among the function's arguments.

A function that cannot be traced is run again, so the first try must leave no mark. Otherwise the
layers that it makes would be numbered anew, and take the parameters of others.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax


class UpdatesModuleError(Exception):
    """The function changes the state of the module around it."""


def is_in_linen() -> bool:
    return bool(_linen_stack())


def _linen_stack() -> list[Any]:
    linen = sys.modules.get("flax.linen.module")
    stack = () if linen is None else linen._context.module_stack
    return [module for module in stack if module is not None and module.scope is not None]


@contextlib.contextmanager
def linen_names_restored_on_error() -> Iterator[None]:
    """Linen refuses a change from another trace, but only once it has given out a name."""
    tables = [(m._state.autoname_cursor, m._state.children) for m in _linen_stack()]
    before = [(table, dict(table)) for pair in tables for table in pair]
    for module in _linen_stack():
        reserved = module.scope.reservations
        before.append((reserved, {name: set(kinds) for name, kinds in reserved.items()}))
    try:
        yield
    except Exception:
        for table, entries in before:
            table.clear()
            table.update(entries)
        raise


def check_leaves_haiku_alone(call: Callable[[], Any]) -> None:
    """Haiku takes a change from any trace, so the call is first tried on a copy of its state."""
    haiku: Any = sys.modules.get("haiku")
    if haiku is None or not _is_in_haiku(haiku):
        return

    def state() -> list[Any]:
        parts = haiku.get_params(), haiku.get_current_state(), haiku.maybe_get_rng_sequence_state()
        return jax.tree.leaves(parts)

    def rehearse() -> None:
        before = state()
        call()
        if [*map(id, state())] != [*map(id, before)]:
            raise UpdatesModuleError("it changes Haiku's parameters, state or random keys")

    haiku.eval_shape(rehearse)


def _is_in_haiku(haiku: Any) -> bool:
    try:
        haiku.running_init()
    except ValueError:
        return False
    return True
