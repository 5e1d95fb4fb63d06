"""Whether a jax-triton that works with this JAX is installed."""

import functools
import importlib.metadata
import os

import jax

# jax-triton 0.4.1 needs JAX 0.11, and fails to lower on 0.12.
_NEEDED = "jax-triton 0.4.1 with jax 0.11.2 and triton 3.9, on Python 3.12 or later"


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "missing"


@functools.cache
def is_usable() -> bool:
    return (
        _version("jax-triton") == "0.4.1"
        and _version("triton").startswith("3.9.")
        and (0, 11, 2) <= jax.__version_info__ < (0, 12)
    )


def check_install(op: str) -> None:
    if not is_usable():
        found = ", ".join(f"{name} {_version(name)}" for name in ("jax-triton", "jax", "triton"))
        raise ImportError(
            f"jaxops.{op}: implementation='triton' needs {_NEEDED}, which the extra jaxops[triton] "
            f"installs; got {found}"
        )


def interpreting() -> bool:
    """Triton's own switch, which it reads when it is imported."""
    return os.environ.get("TRITON_INTERPRET") == "1"
