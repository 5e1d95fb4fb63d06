"""Makes a function's plan only once, and shows it to a report that is listening."""

import contextlib
import dataclasses
import gc
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

import jax

from jaxops._base import compat
from jaxops._lean import pipeline
from jaxops._lean.graph.joint import Joint
from jaxops._lean.plan import Plan, Request

# A user context is part of jit's cache key, so a jitted function is planned again for a listener.
_listener = jax.make_user_context(None)
_heard: dict[int, dict[Any, Plan]] = {}
_listener_numbers = itertools.count()


class Listener:
    """Gathers the ``plans`` of the functions that are differentiated in its scopes, by jaxpr."""

    def __init__(self) -> None:
        self.plans: dict[Any, Plan] = {}
        self._number = next(_listener_numbers)

    @contextlib.contextmanager
    def listening(self) -> Iterator[dict[Any, Plan]]:
        _heard[self._number] = self.plans
        try:
            with _listener(self._number):
                yield self.plans
        finally:
            del _heard[self._number]


def listening() -> contextlib.AbstractContextManager[dict[Any, Plan]]:
    return Listener().listening()


def find(jaxpr: Any, argnums: tuple[int, ...], request: Request, is_eager: bool) -> Plan | None:
    """None if there is no backward pass to plan."""
    with _without_garbage_collection():
        plan = _plan(jaxpr, argnums, request, is_eager)
    if plan is not None and _listener.value in _heard:
        _heard[_listener.value][jaxpr] = plan
    return plan


@compat.weakref_lru_cache
def _plan(jaxpr: Any, argnums: tuple[int, ...], request: Request, is_eager: bool) -> Plan | None:
    if (plain := pipeline.differentiate(jaxpr, argnums)) is None:
        return None
    if not is_eager:
        return pipeline.plan_for(plain, request)
    # Outside jit each call traces the function anew, since what it closes over may have changed.
    return _eager_plan(_Program(plain.fingerprint, plain), request)


@dataclasses.dataclass(frozen=True)
class _Program:
    key: Hashable
    plain: Joint = dataclasses.field(compare=False)


@compat.cache(max_size=8)
def _eager_plan(program: _Program, request: Request) -> Plan:
    return pipeline.plan_for(program.plain, request)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A deep graph is a million objects that all stay alive, and each collection walks them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
