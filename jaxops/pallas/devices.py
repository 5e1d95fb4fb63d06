"""Which devices can run the kernels."""

import importlib.util
from typing import Any

import jax


def runs_kernels(device: Any) -> bool:
    """Whether ``device`` is an NVIDIA GPU of compute capability 9.0 or more."""
    major, _, _ = str(getattr(device, "compute_capability", "")).partition(".")
    return major.isdigit() and int(major) >= 9


def has_mosaic() -> bool:
    return importlib.util.find_spec("absl") is not None


def available_kernel() -> str | None:
    """The implementation that runs the kernels on this machine, if one does."""
    if not has_mosaic():
        return None
    return "pallas" if runs_kernels(jax.devices()[0]) else "interpret"
