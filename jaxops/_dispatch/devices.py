"""What dispatch needs to know about the device that a program is traced for."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax

# Mosaic assumes Hopper for any GPU but the default device, and a wrong guess aborts the process.
_HOPPER = re.compile(r"NVIDIA G?H\d")

# It is set while tracing for a GPU that is not there. cuDNN compiles only with a driver.
deviceless = jax.make_user_context(False)
# It is set while tracing a report, in which a stand-in will take the place of cuDNN.
estimating = jax.make_user_context(False)


class Device(NamedTuple):
    kind: str
    is_gpu: bool = False
    compute_capability: int | None = None  # It is 90 for 9.0, and None if unknown or not NVIDIA's.
    cores: int | None = None  # This is the number of SMs, where JAX tells it.
    compiles_mosaic: bool = True

    @property
    def runs_pallas(self) -> bool:
        return self.compiles_mosaic and (self.compute_capability or 0) >= 90


def describe(device: Any) -> Device:
    """Of a real device, or of the abstract one of a mesh, which has only a name."""
    guess = "90" if _HOPPER.match(device.device_kind) else ""
    digits = str(getattr(device, "compute_capability", guess)).replace(".", "")
    return Device(
        device.device_kind,
        device.platform == "gpu",
        int(digits) if digits.isdigit() else None,
        getattr(device, "core_count", None),
        # Mosaic keeps to one architecture in a process, so all estimates leave it to Hopper.
        compiles_mosaic=digits == "90" or not estimating.value,
    )


def target_device(arrays: Iterable[Any]) -> Device:
    """The device that a traced program is for, as far as its types and the default tell."""
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    default = jax.local_devices(backend=default)[0] if isinstance(default, str) else default
    default = default or jax.local_devices()[0]
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in arrays)]
    named = next((mesh.abstract_device for mesh in meshes if mesh.abstract_device), default)
    return describe(default if named.device_kind == default.device_kind else named)


def present_card(device: Device, interpret: bool) -> Any | None:
    """A GPU of this process on which a kernel that is traced for ``device`` would really run."""
    if interpret or deviceless.value or estimating.value:
        return None
    try:
        cards = jax.local_devices(backend="gpu")
    except RuntimeError:  # There is none.
        return None
    # A program that is traced for a CPU goes to a GPU if its arguments are there.
    alike = [card for card in cards if card.device_kind == device.kind or not device.is_gpu]
    default = jax.config.jax_default_device  # type: ignore[attr-defined]
    return default if default in alike else next(iter(alike), None)


def available_kernel() -> str:
    """The implementation that runs the Pallas kernels on this machine."""
    return "pallas" if describe(jax.devices()[0]).runs_pallas else "interpret"
