"""Public names for pickle and ``help``, wherever their code lives."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

Named = TypeVar("Named", bound=Callable[..., Any])

# Pickles of format 1 name these modules, which no longer exist. All that they held is in jaxops.
_OLD_PATHS = (
    "_options",
    "vjp.arithmetic",
    "vjp.conv",
    "vjp.cross_entropy",
    "vjp.custom",
    "vjp.from_input",
    "vjp.from_output",
    "vjp.fused",
    "vjp.linear_cross_entropy",
    "vjp.masking",
    "vjp.norms",
    "vjp.piecewise",
    "vjp.pool",
    "vjp.quantize",
)


def install_old_paths(package: str) -> None:
    sys.modules.update({f"{package}.{path}": sys.modules[package] for path in _OLD_PATHS})


def public(named: Named) -> Named:
    """Mark a function or class as one that users reach as ``jaxops.<name>``."""
    named.__module__ = "jaxops"
    return named
