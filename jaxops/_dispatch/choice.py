"""The one choice of backend and launch settings. It depends on its arguments alone."""

import math
from typing import Any, Literal, NamedTuple, NoReturn

import jax
import numpy as np

from jaxops._base.options import Implementation
from jaxops._base.shapes import Shape
from jaxops._dispatch.devices import Device
from jaxops._triton.config import Config as TritonConfig
from jaxops.pallas.config import Config as PallasConfig

Stage = Literal["forward", "backward"]

# Smaller arrays stay in the L2 cache between XLA's passes, and fill too few blocks.
MIN_ELEMENTS = 2**22
WIDE_ROWS = range(128, 2**31)
# Wider than these, the partial sums for an op's parameters no longer fit in the L2 cache.
ROWS_WITH_ONE_COLUMN_SUM, ROWS_WITH_TWO_COLUMN_SUMS = range(128, 65536 + 1), range(128, 32768 + 1)


class GpuKernels(NamedTuple):
    """An op's kernels, and the row widths at which they are the default.

    A width is listed where an H100 compile moves fewer bytes with the kernel than with XLA, as
    ``python -m benchmarks.gpu`` shows. Elsewhere XLA does as well, and can fuse with neighbours.
    """

    forward_widths: range = range(0)
    backward_widths: range = range(0)
    reduces_rows: bool = False  # Triton serves the backward pass of such an op too.


class Request(NamedTuple):
    """What the caller asked for, and on which device."""

    op: str
    kernels: GpuKernels | None
    device: Device
    implementation: Implementation = Implementation()
    required: bool = False  # An argument named it. A scope's preference may fall back to XLA.
    # The interpreter's callbacks are not allowed in a forward pass under jax.checkpoint, so it
    # runs a forward kernel only for the checks that ask for one.
    interprets_forward: bool = False

    @property
    def names_kernel(self) -> bool:
        """Whether a kernel was asked for and is to be used wherever one fits."""
        backend = self.implementation.backend
        if backend not in ("pallas", "triton"):
            return False
        runs_here = self.device.runs_pallas if backend == "pallas" else self.device.is_gpu
        return runs_here or self.required or self.implementation.interpret

    def refuse(self, reason: str) -> NoReturn:
        backend = self.implementation.backend
        name = "interpret" if backend == "pallas" and self.implementation.interpret else backend
        raise ValueError(
            f"jaxops.{self.op}: implementation={name!r} {reason}. Use 'xla', "
            "which runs anywhere, or 'interpret' to run the kernel on the CPU."
        )


class Problem(NamedTuple):
    """One fusion, as the choice sees it."""

    shape: Shape
    dtype: np.dtype  # This is the dtype of its arithmetic, so float32 or wider.
    row_width: int
    has_row_axes: bool = True
    needs_copies: bool = False  # XLA would have to rearrange an operand for the kernel.
    partly_manual_axes: tuple[Any, ...] = ()  # A shard_map covers these mesh axes and not all.


class Choice(NamedTuple):
    backend: str  # It is "xla", "pallas" or "triton".
    config: Any = None  # This is the backend's own ``Config``.
    interpret: bool = False


XLA = Choice("xla")


def choose(request: Request, stage: Stage, problem: Problem) -> Choice:
    """What runs one stage of an op. Raises if a required kernel cannot serve."""
    if 0 in problem.shape or not _wants_kernel(request, stage, problem):
        return XLA
    if reason := _obstacle(request, problem):
        return request.refuse(reason) if request.required else XLA
    capability, interpret = request.device.compute_capability, request.implementation.interpret
    if request.implementation.backend == "triton":
        return Choice("triton", TritonConfig(compute_capability=capability), interpret)
    if (capability or 0) >= 120:  # A desktop Blackwell card has only 99 KiB per block.
        return Choice("pallas", PallasConfig(shared_memory_bytes=96 * 2**10), interpret)
    return Choice("pallas", PallasConfig(), interpret)


def is_static(shape: Shape) -> bool:
    return not any(map(jax.export.is_symbolic_dim, shape))


def _wants_kernel(request: Request, stage: Stage, problem: Problem) -> bool:
    kernels, implementation = request.kernels, request.implementation
    if kernels is None:
        return False
    widths = kernels.forward_widths if stage == "forward" else kernels.backward_widths
    pays = is_static(problem.shape) and problem.row_width in widths
    if implementation.backend is None:
        is_large = pays and math.prod(problem.shape) >= MIN_ELEMENTS
        return is_large and request.device.runs_pallas and not problem.needs_copies
    if stage == "backward":
        return request.names_kernel
    allowed = request.interprets_forward or not implementation.interpret
    return request.names_kernel and implementation.backend == "pallas" and pays and allowed


def _obstacle(request: Request, problem: Problem) -> str | None:
    """Why no kernel can serve, if none can."""
    implementation = request.implementation
    has_float64 = implementation.interpret and implementation.backend == "pallas"
    if not is_static(problem.shape):
        return f"needs static shapes; got {problem.shape}"
    if problem.dtype == np.float64 and not has_float64:
        return "serves float32, bfloat16 and float16; got float64"
    if problem.partly_manual_axes:
        return f"needs a shard_map over all mesh axes; got one over {problem.partly_manual_axes}"
    if request.kernels and request.kernels.reduces_rows and not problem.has_row_axes:
        return "needs an axis to reduce over; got none"
    return None
