"""Whether a fusion runs in XLA or in a kernel."""

import functools
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, batching, mlir

from jaxops import _triton as triton
from jaxops._base import compat
from jaxops._dispatch.devices import has_mosaic, runs_kernels, target_device
from jaxops._formula.fusion import Fusion, Values, evaluate
from jaxops.pallas.passes import reductions
from jaxops.pallas.tiling import Unservable


@dataclass(frozen=True)
class Request:
    op: str
    implementation: str | None
    required: bool  # named by an argument; a scope's preference may fall back to XLA
    on_gpu: bool  # as far as tracing can tell
    capable: bool  # and on one that runs the kernels

    @classmethod
    def resolve(
        cls, op: str, implementation: str | None, required: bool, arrays: Values
    ) -> "Request":
        device = target_device(arrays.values())
        on_gpu = device.platform == "gpu"
        request = cls(op, implementation, required, on_gpu, runs_kernels(device) and has_mosaic())
        if required and implementation == "pallas" and on_gpu:
            request.check_gpu(device)
        if implementation == "triton" and request.names_kernel:
            triton.check_install(op)
        return request

    @property
    def interprets(self) -> bool:
        of_triton = self.implementation == "triton" and triton.interpreting()
        return of_triton or self.implementation == "interpret"

    @property
    def names_kernel(self) -> bool:
        served = {"pallas": self.capable, "triton": self.on_gpu}
        compiled = self.implementation in served and (self.required or served[self.implementation])
        return compiled or self.interprets

    def check_gpu(self, device: Any) -> None:
        if self.implementation == "pallas" and not runs_kernels(device):
            self.refuse(f"needs compute capability 9.0 or more; got {device.device_kind}")

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(
            f"jaxops.{self.op}: implementation={self.implementation!r} {reason}. Use 'xla', "
            "which runs anywhere, or 'interpret' to run the kernel on the CPU."
        )


def run(fusion: Fusion, arrays: Values, request: Request, pays: bool) -> dict[str, Array]:
    """``pays`` says whether a kernel should be chosen where no implementation is named."""
    chosen = pays and request.capable and request.implementation is None
    if not (chosen or request.names_kernel) or 0 in fusion.shape(arrays):
        return evaluate(fusion, arrays)
    # Imported here, so that a program without kernels does not wait for their code.
    from jaxops._dispatch.transforms import composable
    from jaxops._dispatch.views import Runner, needs_copies

    if chosen and needs_copies(fusion, arrays):
        return evaluate(fusion, arrays)
    runner = Runner(request.implementation == "triton", request.interprets)
    kernel = functools.partial(composable, fusion, runner=runner)
    try:
        _check_servable(fusion, arrays, request.implementation == "interpret")
        if runner.interpret or request.required:
            return kernel(arrays)
        # On a machine with a GPU, arrays can still be committed to the CPU.
        gpus = dict.fromkeys(("cuda", "rocm") if runner.triton else ("cuda",), kernel)
        return lax.platform_dependent(arrays, **gpus, default=functools.partial(evaluate, fusion))
    except Unservable as obstacle:
        reason = str(obstacle)
    return request.refuse(reason) if request.required else evaluate(fusion, arrays)


def _check_servable(fusion: Fusion, arrays: Values, has_float64: bool) -> None:
    shape, mesh = fusion.shape(arrays), jax.sharding.get_abstract_mesh()
    if any(map(jax.export.is_symbolic_dim, shape)):
        raise Unservable(f"needs static shapes; got {shape}")
    if not has_float64 and fusion.dtype(arrays) == np.float64:
        raise Unservable("serves float32, bfloat16 and float16; got float64")
    if mesh.manual_axes and not mesh.are_all_axes_manual:
        raise Unservable(f"needs a shard_map over all mesh axes; got one over {mesh.manual_axes}")
    if not fusion.axes and reductions(fusion, arrays):
        raise Unservable("needs an axis to reduce over; got none")


def _lower_check(context: Any, x: Any, request: Request) -> list[Any]:
    platforms, pallas = context.module_context.platforms, request.implementation == "pallas"
    if not set(context.platforms or platforms) <= ({"cuda"} if pallas else {"cuda", "rocm"}):
        kind = "an NVIDIA GPU" if pallas else "a GPU, or TRITON_INTERPRET=1"
        request.refuse(f"needs {kind}; this program runs on {', '.join(platforms)}")
    for device in compat.lowering_devices(context)[:1]:
        request.check_gpu(device)
    return [x]


# Only lowering knows the platform: a machine without a GPU may well be compiling for one.
_require_gpu_p = compat.Primitive("jaxops_require_gpu")
_require_gpu_p.def_abstract_eval(lambda x, request: x)
_require_gpu_p.def_impl(lambda x, request: jax.jit(lambda x: require_gpu(x, request))(x))
ad.deflinear2(_require_gpu_p, lambda g, x, request: [g])
batching.defvectorized(_require_gpu_p)
mlir.register_lowering(_require_gpu_p, _lower_check)


def require_gpu(arrays: Any, request: Request) -> Any:
    """The identity, which fails off a GPU if ``request`` insists on a compiled kernel."""
    if request.required and request.names_kernel and not request.interprets:
        return jax.tree.map(functools.partial(_require_gpu_p.bind, request=request), arrays)
    return arrays
