"""What makes a subclass of a stock layer, or a module of them, stand in for its namesake."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

import jax.numpy as jnp

from jaxops.vjp.core.record import OPS

Layer = TypeVar("Layer", bound=type)


def choose(layer: Any, residual: str | None, implementation: str | None) -> None:
    """Record a layer's choices for its op, whose name is in ``_op``."""
    OPS[layer._op].check_choices(residual, implementation)
    layer.residual, layer.implementation = residual, implementation


def choices(layer: Any) -> dict[str, Any]:
    return {"residual": layer.residual, "implementation": layer.implementation}


def spelled_out(cls: Layer) -> Layer:
    """Show ``help`` and ``inspect`` the stock arguments that the constructor passes on."""
    added: list[inspect.Parameter] = []
    for base in (base for base in cls.__mro__ if "__init__" in vars(base)):
        signature = inspect.signature(vars(base)["__init__"])
        parameters = list(signature.parameters.values())
        own = [p for p in parameters if p.name not in {other.name for other in added}]
        if parameters[-1].kind != inspect.Parameter.VAR_KEYWORD:
            break
        added += [p for p in own if p.kind == p.KEYWORD_ONLY]
    inherited = cls.__init__  # type: ignore[misc]

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        inherited(self, *args, **kwargs)

    __init__.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
    cls.__init__ = __init__  # type: ignore[misc]
    return cls


def forwarding(name: str, stock: ModuleType) -> Callable[[str], Any]:
    """A ``__getattr__`` that gives the module ``name`` every other public name of ``stock``."""

    def __getattr__(attribute: str) -> Any:
        if attribute.startswith("_") or not hasattr(stock, attribute):
            raise AttributeError(f"neither {name} nor {stock.__name__} has {attribute!r}")
        return getattr(stock, attribute)

    return __getattr__


def real_floats(*values: Any) -> bool:
    """Whether these arrays and dtypes, None aside, are all of the kind that the ops serve."""
    present = (value for value in values if value is not None)
    return all(jnp.issubdtype(jnp.result_type(value), jnp.floating) for value in present)
