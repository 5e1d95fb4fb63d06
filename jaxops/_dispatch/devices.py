"""Which devices can run the kernels."""

import importlib.util
import re
from collections.abc import Iterable
from typing import Any

import jax

from jaxops._base.compat import get_default_device

# Mosaic assumes Hopper for any GPU but the default device, and a wrong guess aborts the process.
_HOPPER = re.compile(r"NVIDIA G?H\d")


def runs_kernels(device: Any) -> bool:
    """Whether ``device``, real or abstract, is an NVIDIA GPU of compute capability 9.0 or more."""
    if not hasattr(device, "compute_capability"):
        return bool(_HOPPER.match(device.device_kind))
    return _generation(device) >= 9


def _generation(device: Any) -> int:
    major, _, _ = str(getattr(device, "compute_capability", "")).partition(".")
    return int(major) if major.isdigit() else 0


def shared_memory_bytes() -> int:
    """What a block may fill with rows: nearly all of 227 KiB, or of 99 on desktop Blackwell."""
    return 1024 * (96 if _generation(target_device([])) >= 12 else 224)


def target_device(arrays: Iterable[Any]) -> Any:
    """The device that a traced program is for, as far as its types and the default tell."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    default = jax.local_devices(backend=default)[0] if isinstance(default, str) else default
    default = default or get_default_device()
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in arrays)]
    named = next((mesh.abstract_device for mesh in meshes if mesh.abstract_device), default)
    return default if named.device_kind == default.device_kind else named


def has_mosaic() -> bool:
    return importlib.util.find_spec("absl") is not None


def available_kernel() -> str | None:
    """The implementation that runs the kernels on this machine, if one does."""
    if not has_mosaic():
        return None
    return "pallas" if runs_kernels(jax.devices()[0]) else "interpret"
