"""Scoped preferences for residuals and implementations."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import jax

from jaxops._base.public import public

RESIDUALS = ("input", "output", "mask", "indices", "key", "inverted", "exponentials")


class Implementation(NamedTuple):
    """The three separate things that an ``implementation`` string stands for."""

    autodiff: bool = False  # JAX differentiates the plain definition, so no rule of ours runs.
    backend: str | None = None  # It is None to have one chosen.
    interpret: bool = False  # The backend's kernel runs in its interpreter.


IMPLEMENTATIONS = {
    "xla": Implementation(backend="xla"),
    "pallas": Implementation(backend="pallas"),
    "interpret": Implementation(backend="pallas", interpret=True),
    "triton": Implementation(backend="triton"),
    "cudnn": Implementation(backend="cudnn"),
    "autodiff": Implementation(autodiff=True),
}


class Preferences(NamedTuple):
    residual: str | None = None
    implementation: str | None = None

    def within(self, outer: "Preferences") -> "Preferences":
        return Preferences(*(own or other for own, other in zip(self, outer, strict=True)))


# A user context is part of jit's cache key; with a ContextVar, cached traces would go stale.
_scope = jax.make_user_context(Preferences())
# A scope also leaves its name on each equation, for ``lean`` to read after the scope has closed.
_NAME_PREFIX = "jaxops_options:"


def preferences() -> Preferences:
    return _scope.value


def preferring(chosen: Preferences) -> AbstractContextManager[None]:
    """A context with just these preferences, whatever is around it."""
    return _scope(chosen)


def recorded_preferences(names: Iterable[str]) -> Preferences:
    """Those of the ``options`` among an equation's named scopes, given the outermost first."""
    found = Preferences()
    for name in names:
        if name.startswith(_NAME_PREFIX):
            choices = name.removeprefix(_NAME_PREFIX).split(":")
            found = Preferences(*(choice or None for choice in choices)).within(found)
    return found


def parse_implementation(name: str | None) -> Implementation:
    return Implementation() if name is None else IMPLEMENTATIONS[name]


def wants_autodiff(implementation: str | None) -> bool:
    """Whether an op's argument, or else the scope, asks for the plain definition."""
    return parse_implementation(implementation or preferences().implementation).autodiff


def check_choice(owner: str, argument: str, value: object, accepted: Sequence[object]) -> None:
    if value not in accepted:
        listed = ", ".join(map(repr, accepted))
        raise ValueError(f"jaxops.{owner}: {argument} must be one of {listed}; got {value!r}")


@public
@contextmanager
def options(*, residual: str | None = None, implementation: str | None = None) -> Iterator[None]:
    """Prefer a residual or an implementation for every op called or traced in this scope.

    An op that lacks the preferred choice keeps its default, and an op's own argument wins over
    the scope. A choice left at ``None`` is inherited from the enclosing scope. It also holds for
    the ops that ``lean`` puts in the place of code that was traced here.

    >>> with jaxops.options(residual="input"):
    ...     print(f"{jax.grad(jaxops.sigmoid)(20.0):.2e}")
    2.06e-09
    """
    check_choice("options", "residual", residual, (*RESIDUALS, None))
    check_choice("options", "implementation", implementation, (*IMPLEMENTATIONS, None))
    name = f"{_NAME_PREFIX}{residual or ''}:{implementation or ''}"
    with _scope(Preferences(residual, implementation).within(preferences())), jax.named_scope(name):
        yield
