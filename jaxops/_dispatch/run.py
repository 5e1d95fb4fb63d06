"""Gathers what the choice of backend depends on, and carries that choice out."""

import functools
from collections.abc import Iterable

import jax
from jax import Array, lax

from jaxops import _triton
from jaxops._base.options import Implementation
from jaxops._dispatch.backends import PLATFORMS, XLA
from jaxops._dispatch.choice import GpuKernels, Request, choose, was_tuned
from jaxops._dispatch.devices import target_device
from jaxops._dispatch.problem import Stage, problem_of
from jaxops._dispatch.require_gpu import check_gpu
from jaxops._dispatch.tuning import tuning_for
from jaxops._formula.fusion import Fusion, Unservable, Values, evaluate, evaluate_on_gpu

# The checks set this to reach the forward kernels.
force_forward = jax.make_user_context(False)


def make_request(
    op: str,
    kernels: GpuKernels | None,
    implementation: Implementation,
    required: bool,
    arrays: Iterable[Array],
) -> Request:
    """Read the device and the environment once, as the rules may be traced after they change."""
    uses_triton, device = implementation.backend == "triton", target_device(arrays)
    if uses_triton:
        implementation = implementation._replace(interpret=_triton.interpreting())
    tuning = tuning_for(device) if kernels and implementation.backend != "xla" else None
    request = Request(op, kernels, device, implementation, required, force_forward.value, tuning)
    if required and device.is_gpu:
        check_gpu(request, device)
    if uses_triton and request.names_kernel:
        _triton.check_install(op)
    return request


def run(request: Request, stage: Stage, fusion: Fusion, arrays: Values) -> dict[str, Array]:
    """``evaluate(fusion, arrays)``, on the backend that ``choose`` picks."""
    in_xla = functools.partial(evaluate_on_gpu if request.device.is_gpu else evaluate, fusion)
    if request.kernels is None:
        return in_xla(arrays)
    problem = problem_of(fusion, arrays)
    if (choice := choose(request, stage, problem)) == XLA:
        return in_xla(arrays)
    if choice.backend == "triton":
        _triton.check_install(request.op)
    # These are imported here, so that a program without kernels does not wait for their code.
    from jaxops._dispatch.transforms import composable
    from jaxops._dispatch.trial import is_proved

    if not (
        was_tuned(request, stage, problem, choice) or is_proved(request, choice, fusion, arrays)
    ):
        return in_xla(arrays)
    kernel = functools.partial(composable, fusion, choice=choice)
    try:
        if choice.interpret or request.required or not choice.is_named:
            return kernel(arrays)
        # On a machine with a GPU, arrays can still be committed to the CPU.
        on_gpus = dict.fromkeys(PLATFORMS[choice.backend], kernel)
        return lax.platform_dependent(arrays, **on_gpus, default=in_xla)
    except Unservable as too_large:  # Only vmap and sharding settle the size of a launch.
        reason = str(too_large)
    return request.refuse(reason) if request.required else in_xla(arrays)
