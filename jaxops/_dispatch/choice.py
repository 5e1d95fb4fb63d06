"""The one choice of backend and launch settings. It depends on its arguments alone."""

from typing import NamedTuple, NoReturn

import numpy as np

from jaxops._base.options import Implementation
from jaxops._dispatch.backends import XLA, Choice, runs_on, untuned
from jaxops._dispatch.devices import Device
from jaxops._dispatch.problem import Problem, Stage, is_static
from jaxops._dispatch.tuning import Point, Tuning
from jaxops.pallas.tiling import keeps_memory_busy

# Smaller arrays stay in the L2 cache between XLA's passes, and fill too few blocks.
MIN_ELEMENTS = 2**22
WIDE_ROWS = range(128, 2**31)


class GpuKernels(NamedTuple):
    """An op's kernels, and the row widths at which they are the default on a card with no table.

    A width is listed where an H100 compile moves fewer bytes with the kernel than with XLA, as
    ``python -m benchmarks.gpu`` shows. Elsewhere XLA does as well, and can fuse with neighbours.
    """

    forward_widths: range = range(0)
    backward_widths: range = range(0)
    has_triton: bool = False  # Triton serves its backward pass, which reduces rows.

    def widths(self, stage: Stage) -> range:
        return self.forward_widths if stage == "forward" else self.backward_widths

    def has(self, backend: str, stage: Stage) -> bool:
        return backend != "triton" or (self.has_triton and stage == "backward")


class Request(NamedTuple):
    """What the caller asked for, and on which device."""

    op: str
    kernels: GpuKernels | None
    device: Device
    implementation: Implementation = Implementation()
    required: bool = False  # An argument named it. A scope's preference may fall back to XLA.
    forces_forward: bool = False  # A named kernel takes the forward pass at any width too.
    tuning: Tuning | None = None

    @property
    def names_kernel(self) -> bool:
        """Whether a kernel was asked for and is to be used wherever one fits."""
        backend = self.implementation.backend
        if backend in (None, "xla"):
            return False
        return runs_on(backend, self.device) or self.required or self.implementation.interpret

    def refuse(self, reason: str) -> NoReturn:
        backend = self.implementation.backend
        name = "interpret" if backend == "pallas" and self.implementation.interpret else backend
        also = "" if backend == "cudnn" else ", or 'interpret' to run the kernel on the CPU"
        raise ValueError(
            f"jaxops.{self.op}: implementation={name!r} {reason}. Use 'xla', "
            f"which runs anywhere{also}."
        )


def choose(request: Request, stage: Stage, problem: Problem) -> Choice:
    """What runs one stage of an op. Raises if a required kernel cannot serve."""
    kernels = request.kernels
    if kernels is None or 0 in problem.shape:
        return XLA
    decide = _by_default if request.implementation.backend is None else _as_named
    choice = decide(request, kernels, stage, problem)
    if choice == XLA or not kernels.has(choice.backend, stage):
        return XLA
    if reason := _obstacle(kernels, choice, problem):
        return request.refuse(reason) if request.required else XLA
    return choice


def was_tuned(request: Request, stage: Stage, problem: Problem, choice: Choice) -> bool:
    """Whether a tuning run has already compared this kernel with XLA."""
    point = _point(request, stage, problem)
    return bool(request.tuning and point and request.tuning.has_passed(point, choice))


def _by_default(request: Request, kernels: GpuKernels, stage: Stage, problem: Problem) -> Choice:
    choice = _tuned(request, stage, problem) or _by_rule(request.device, kernels, stage, problem)
    has_failed = request.tuning is not None and request.tuning.has_failed(
        request.op, choice.backend
    )
    can_run = choice.interpret or runs_on(choice.backend, request.device)
    return choice if can_run and not has_failed else XLA


def _tuned(request: Request, stage: Stage, problem: Problem) -> Choice | None:
    point = _point(request, stage, problem)
    return request.tuning.lookup(point) if request.tuning and point else None


def _point(request: Request, stage: Stage, problem: Problem) -> Point | None:
    if (largest := problem.largest) is None:
        return None
    size = problem.row_width, largest.dtype.name, largest.size
    return Point(request.op, stage, problem.needs_copies, *size)


def _by_rule(device: Device, kernels: GpuKernels, stage: Stage, problem: Problem) -> Choice:
    work, kernel = problem.work, untuned("pallas", device)
    if work is None or problem.row_width not in kernels.widths(stage):
        return XLA
    is_large = work.rows * work.width >= MIN_ELEMENTS
    return kernel if is_large and keeps_memory_busy(work, kernel.config) else XLA


def _as_named(request: Request, kernels: GpuKernels, stage: Stage, problem: Problem) -> Choice:
    """The backward pass gets the named kernel at any size, and the forward pass where it pays."""
    _, backend, interpret = request.implementation
    if backend is None or not request.names_kernel:
        return XLA
    # The interpreter's callbacks are not allowed in a forward pass under jax.checkpoint.
    pays = problem.row_width in kernels.forward_widths and not interpret
    if stage == "forward" and not (pays or request.forces_forward):
        return XLA
    tuned = _tuned(request, stage, problem)
    choice = tuned if tuned and tuned.backend == backend else untuned(backend, request.device)
    return choice._replace(interpret=interpret, is_named=True)


def _obstacle(kernels: GpuKernels, choice: Choice, problem: Problem) -> str | None:
    """Why no kernel can serve, if none can."""
    has_float64 = choice.interpret and choice.backend == "pallas"
    if not is_static(problem.shape):
        return f"needs static shapes; got {problem.shape}"
    if problem.dtype == np.float64 and not has_float64:
        return "serves float32, bfloat16 and float16; got float64"
    if problem.partly_manual_axes:
        return f"needs a shard_map over all mesh axes; got one over {problem.partly_manual_axes}"
    if kernels.has_triton and not problem.has_row_axes:
        return "needs an axis to reduce over; got none"
    return None
