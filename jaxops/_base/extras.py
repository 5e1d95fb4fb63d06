"""Optional dependencies."""

import importlib
from typing import Any


def import_extra(module: str, extra: str, user: str) -> Any:
    """Import ``module`` for ``user``, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"jaxops: {user} needs the module {error.name!r}; install the extra jaxops[{extra}]"
        ) from error
