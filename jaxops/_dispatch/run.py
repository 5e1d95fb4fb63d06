"""Gathers what the choice of backend depends on, and carries that choice out."""

import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops import _triton
from jaxops._base.dtypes import is_float
from jaxops._base.options import Implementation
from jaxops._dispatch import rows
from jaxops._dispatch.choice import XLA, GpuKernels, Problem, Request, Stage, choose, is_static
from jaxops._dispatch.devices import target_device
from jaxops._dispatch.require_gpu import check_gpu
from jaxops._formula.fusion import Fusion, Values, evaluate

# The checks set this to have forward kernels interpreted too.
interpret_forward = jax.make_user_context(False)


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
    request = Request(op, kernels, device, implementation, required, interpret_forward.value)
    if required and device.is_gpu:
        check_gpu(request, device)
    if uses_triton and request.names_kernel:
        _triton.check_install(op)
    return request


def run(request: Request, stage: Stage, fusion: Fusion, arrays: Values) -> dict[str, Array]:
    """``evaluate(fusion, arrays)``, on the backend that ``choose`` picks."""
    choice = choose(request, stage, _problem(fusion, arrays))
    if choice == XLA:
        return (
            _evaluate_on_gpu(fusion, arrays) if request.device.is_gpu else evaluate(fusion, arrays)
        )
    # These are imported here, so that a program without kernels does not wait for their code.
    from jaxops._dispatch.transforms import composable
    from jaxops.pallas.tiling import Unservable

    kernel = functools.partial(composable, fusion, choice=choice)
    try:
        if choice.interpret or request.required:
            return kernel(arrays)
        # On a machine with a GPU, arrays can still be committed to the CPU.
        gpus = dict.fromkeys(("cuda", "rocm") if choice.backend == "triton" else ("cuda",), kernel)
        return lax.platform_dependent(arrays, **gpus, default=functools.partial(evaluate, fusion))
    except Unservable as too_large:  # Only vmap and sharding settle the size of a launch.
        reason = str(too_large)
    return request.refuse(reason) if request.required else evaluate(fusion, arrays)


def _evaluate_on_gpu(fusion: Fusion, arrays: Values) -> dict[str, Array]:
    """Keeps a GPU from storing more than a recomputation needs, without ending any fusion.

    XLA would store forward work for reuse here, and would skip the rounding of a 16-bit result to
    store it in float32. A factor of 1 that it cannot see through prevents both.
    """
    sources = {name: arrays[name] for name in fusion.recomputes_from if is_float(arrays.get(name))}
    if not sources:
        return evaluate(fusion, arrays)
    one = lax.optimization_barrier(jnp.ones((), jnp.float32))
    results = evaluate(
        fusion, {**arrays, **{n: a * one.astype(a.dtype) for n, a in sources.items()}}
    )
    return {n: r * one.astype(r.dtype) if r.dtype.itemsize < 4 else r for n, r in results.items()}


def _problem(fusion: Fusion, arrays: Values) -> Problem:
    shape, mesh = fusion.shape(arrays), jax.sharding.get_abstract_mesh()
    has_rows = is_static(shape) and 0 not in shape
    return Problem(
        shape,
        fusion.dtype(arrays),
        rows.row_width(fusion, shape) if has_rows else 0,
        has_row_axes=bool(fusion.axes),
        needs_copies=has_rows and rows.needs_copies(fusion, arrays),
        partly_manual_axes=() if mesh.are_all_axes_manual else mesh.manual_axes,
    )
