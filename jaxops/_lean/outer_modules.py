"""``lean`` inside a Linen or Haiku module, whose state is not among the function's arguments.

Both accept a change from any trace, which would leak a tracer, so such a function is run again
unchanged. The first try must leave no mark. Otherwise the layers that it makes would be numbered
anew and take the parameters of others, and its random keys would be spent.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import set_current_trace, take_current_trace

Leaves = dict[tuple[Any, ...], Any]


class UpdatesModuleError(Exception):
    """The function changes the state of a module that it closes over."""


class CannotUndoError(RuntimeError):
    """The function can be neither traced nor run again."""


class OuterModules:
    """Those around a call of ``fn``, and the bound Linen modules that it takes or closes over."""

    def __init__(self, fn: Callable[..., Any], arguments: Sequence[Any]) -> None:
        running = _running_linen_modules()
        self._scopes = [module.scope for module in running + _bound_modules(fn, arguments)]
        haiku = sys.modules.get("haiku._src.base")
        self._frame: Any = haiku.current_frame() if haiku and haiku.inside_transform() else None
        self._can_undo = True
        self._names: dict[int, tuple[Any, Any]] = {}
        for module in running:
            self._note_names_of(module)
        if self._frame is not None:
            self._note_names(self._frame.counter_stack.peek(), self._frame.used_names_stack.peek())

    @property
    def are_initializing(self) -> bool:
        if self._frame is not None and not self._frame.params_frozen:
            return True
        return any(scope.get_flag("initializing", False) for scope in self._scopes)

    def guarded(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """``fn``, but it raises if it updates these modules. Make it before lean's trace."""
        with take_current_trace() as trace:
            intercept = functools.partial(self._intercept, trace)

        def call(*args: Any, **kwargs: Any) -> Any:
            before = self._arrays()
            with contextlib.ExitStack() as stack:
                if self._scopes:
                    stack.enter_context(sys.modules["flax.linen"].intercept_methods(intercept))
                result = fn(*args, **kwargs)
            if _differ(before, self._arrays()):
                raise UpdatesModuleError("it changes the state of a Linen or Haiku module")
            return result

        return call

    @contextlib.contextmanager
    def restored_on_error(self) -> Iterator[None]:
        states = [(tree, _leaves(tree)) for tree in self._states()]
        counts = [(tree, _leaves(tree)) for tree in self._key_counters()]
        keys = [(sequence, sequence.internal_state) for sequence in self._key_sequences()]
        try:
            yield
        except Exception as error:
            if not self._can_undo:
                raise CannotUndoError(
                    "jaxops.lean: fn cannot be traced inside this Linen module, nor run again "
                    "after its setup made variables or keys; wrap the loss, outside Module.apply"
                ) from error
            for tree, leaves in states:
                _restore(tree, leaves)
            for tree, leaves in counts:
                _restore(tree, dict.fromkeys(_leaves(tree), 0) | leaves)
            for table, entries in self._names.values():
                table.clear()
                table.update(entries)
            for sequence, state in keys:
                sequence.replace_internal_state(state)
            raise

    def _intercept(self, trace: Any, method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        """Linen calls this in place of each method of a module."""
        module, call = context.module, functools.partial(method, *args, **kwargs)
        roots = (scope.root._variables for scope in self._scopes)
        if module.scope is not None and any(root is module.scope.root._variables for root in roots):
            if context.method_name == "setup":
                return self._set_up(trace, call)
            if not module._state.in_setup:
                self._note_names_of(module)
        return call()

    def _set_up(self, trace: Any, setup: Callable[[], None]) -> None:
        """Linen runs ``setup`` once, on first use, so what it makes belongs to the outer trace."""
        arrays, draws = self._arrays(), self._draws()
        try:
            with set_current_trace(trace):
                setup()
        finally:
            if _differ(arrays, self._arrays()) or draws != self._draws():
                self._can_undo = False

    def _states(self) -> list[dict[Any, Any]]:
        roots = {id(scope.root._variables): scope.root._variables for scope in self._scopes}
        return [*roots.values(), *([] if self._frame is None else [self._frame.state])]

    def _key_counters(self) -> list[dict[Any, Any]]:
        return [scope.root.rng_counters for scope in self._scopes]

    def _key_sequences(self) -> list[Any]:
        sequences = [] if self._frame is None else self._frame.rng_stack
        return [sequence for sequence in sequences if sequence is not None]

    def _note_names_of(self, module: Any) -> None:
        state = module._state
        self._note_names(state.autoname_cursor, state.children, module.scope.reservations)

    def _note_names(self, *tables: Any) -> None:
        for table in tables:
            if id(table) not in self._names:
                self._names[id(table)] = table, _copied(table)

    def _arrays(self) -> list[Any]:
        keys = jax.tree.leaves([sequence.internal_state for sequence in self._key_sequences()])
        return keys + [leaf for tree in self._states() for leaf in _leaves(tree).values()]

    def _draws(self) -> int:
        return sum(sum(_leaves(tree).values()) for tree in self._key_counters())


def _running_linen_modules() -> list[Any]:
    linen = sys.modules.get("flax.linen.module")
    stack = () if linen is None else linen._context.module_stack
    return [module for module in stack if module is not None and module.scope is not None]


def _bound_modules(fn: Callable[..., Any], arguments: Sequence[Any]) -> list[Any]:
    if (linen := sys.modules.get("flax.linen.module")) is None:
        return []
    held = [*arguments]
    for cell in getattr(fn, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # Its variable has no value yet.
            held.append(cell.cell_contents)
    return [each for each in held if isinstance(each, linen.Module) and each.scope is not None]


def _differ(before: list[Any], after: list[Any]) -> bool:
    return [*map(id, before)] != [*map(id, after)]


def _copied(table: Any) -> Any:
    """Linen's reservations are sets that change in place."""
    if isinstance(table, set):
        return set(table)
    return {name: set(v) if isinstance(v, set) else v for name, v in table.items()}


def _entries(tree: dict[Any, Any], path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, Any]]:
    """The path of each leaf in nested dicts, and the dict that holds it."""
    for key, value in [*tree.items()]:
        if isinstance(value, dict):
            yield from _entries(value, (*path, key))
        else:
            yield (*path, key), tree


def _leaves(tree: dict[Any, Any]) -> Leaves:
    return {path: holder[path[-1]] for path, holder in _entries(tree)}


def _restore(tree: dict[Any, Any], leaves: Leaves) -> None:
    """The dicts themselves stay, since modules refer to them."""
    for path, holder in _entries(tree):
        if path in leaves:
            holder[path[-1]] = leaves[path]
        else:
            del holder[path[-1]]
