"""Which ops are timed at which sizes, and with which backends and settings."""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from jaxops import _triton
from jaxops._dispatch.backends import XLA, Choice, runs_on, untuned
from jaxops._dispatch.devices import Device
from jaxops.vjp.core.record import OPS, Draw, Op, Sample


class Grid(NamedTuple):
    """An op with no rows takes the second width and the last size alone."""

    dtypes: tuple[str, ...]
    widths: tuple[int, ...]
    elements: tuple[int, ...]


# The smaller size fits in an H100's L2 cache, and the larger does not.
FULL = Grid(("bfloat16", "float32", "float16"), (256, 1024, 4096, 32768, 131072), (2**23, 2**26))
TINY = Grid(("bfloat16",), (128, 256), (2**11,))

# Each is tried as a change to the default settings.
_ROW_SETTINGS: dict[str, list[dict[str, int]]] = {
    "pallas": [
        {"register_values": 64, "step_bytes": 256, "persistent_blocks": 2},
        {"register_values": 16, "shared_memory_bytes": 36 * 2**10, "persistent_blocks": 8},
    ],
    "triton": [{"tile_elements": 2048, "rows_per_partial_sum": 64}],
}
_ELEMENTWISE_SETTINGS = {"pallas": [{"block_elements": 4096}]}


class Case(NamedTuple):
    op: str
    dtype: str
    rows: int
    width: int

    def __str__(self) -> str:
        return f"{self.op} {self.rows}×{self.width} {self.dtype}"

    @property
    def sample(self) -> Sample:
        return OPS[self.op].tuning_sample or OPS[self.op].samples[0]

    @property
    def draws(self) -> dict[str, Draw]:
        return {name: value for name, value in self.sample.items() if isinstance(value, Draw)}

    def shape(self, draw: Draw) -> tuple[int, ...]:
        """Where a sample has further axes, such as an image's, they count among the rows."""
        shapes = (d.shape for d in self.draws.values() if {"batch", "features"} <= {*d.shape})
        others = math.prod(size for size in next(shapes, ()) if isinstance(size, int))
        sizes: dict[Any, int] = {"batch": max(self.rows // others, 1), "features": self.width}
        return tuple(sizes.get(size) or int(size) for size in draw.shape)


def tunable_ops() -> list[str]:
    return sorted(name for name, op in OPS.items() if op.gpu_kernels is not None)


def _has_rows(op: Op) -> bool:
    kernels = op.gpu_kernels
    return kernels is not None and bool(kernels.forward_widths or kernels.backward_widths)


def cases(names: Collection[str], grid: Grid) -> list[Case]:
    """Those that matter most come first, in case time runs out."""

    def of_op(name: str) -> Iterator[Case]:
        whole = _has_rows(OPS[name])
        sizes = (grid.widths, grid.elements) if whole else (grid.widths[1:2], grid.elements[-1:])
        for dtype, width, elements in itertools.product(grid.dtypes, *sizes):
            yield Case(name, dtype, elements // width, width)

    found = [case for name in names for case in of_op(name)]
    return sorted(found, key=lambda c: (not _has_rows(OPS[c.op]), grid.dtypes.index(c.dtype)))


def kernel_backends(device: Device, interpret: bool) -> list[str]:
    if interpret:
        return (
            ["pallas", "triton"] if _triton.is_usable() and _triton.interpreting() else ["pallas"]
        )
    installed = ("pallas", "triton") if _triton.is_usable() else ("pallas",)
    return [backend for backend in installed if runs_on(backend, device)]


def candidates(op: Op, device: Device, interpret: bool) -> list[Choice]:
    """XLA comes first."""
    found, settings = [XLA], _ROW_SETTINGS if _has_rows(op) else _ELEMENTWISE_SETTINGS
    for backend in kernel_backends(device, interpret):
        if backend in op.implementations:
            default = untuned(backend, device).config
            for changes in ({}, *settings[backend]):
                found.append(Choice(backend, default._replace(**changes), interpret))
    return found
