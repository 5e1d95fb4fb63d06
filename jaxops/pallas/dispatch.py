"""Whether a fusion runs in XLA or in a kernel."""

import functools
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops._fusion import Fusion, Values, evaluate
from jaxops.pallas.transforms import composable


@dataclass(frozen=True)
class Request:
    op: str
    implementation: str | None
    required: bool  # named by an argument; a scope's preference may fall back to XLA

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(
            f"jaxops.{self.op}: implementation={self.implementation!r} {reason}. Use 'xla', "
            "which runs anywhere, or 'interpret' to run the kernel on the CPU."
        )


def run(fusion: Fusion, arrays: Values, request: Request) -> dict[str, Array]:
    interpret = request.implementation == "interpret"
    if request.implementation not in ("pallas", "interpret") or 0 in fusion.shape(arrays):
        return evaluate(fusion, arrays)
    if reason := _obstacle(fusion, arrays, interpret):
        if request.required:
            request.refuse(reason)
        return evaluate(fusion, arrays)
    kernel = functools.partial(composable, fusion, interpret=interpret)
    if interpret or request.required:
        return kernel(arrays)
    return lax.platform_dependent(arrays, cuda=kernel, default=functools.partial(evaluate, fusion))


def _obstacle(fusion: Fusion, arrays: Values, interpret: bool) -> str | None:
    shape = fusion.shape(arrays)
    if any(map(jax.export.is_symbolic_dim, shape)):
        return f"needs static shapes; got {shape}"
    if not interpret and fusion.dtype(arrays) == np.float64:
        return "serves float32, bfloat16 and float16; got float64"
    return None


# Only lowering knows the platform: a machine without a GPU may well be compiling for one.
_require_gpu_p = Primitive("jaxops_require_gpu")
_require_gpu_p.def_abstract_eval(lambda x, request: x)
_require_gpu_p.def_impl(lambda x, request: jax.jit(lambda x: require_gpu(x, request))(x))
ad.deflinear2(_require_gpu_p, lambda g, x, request: [g])
batching.defvectorized(_require_gpu_p)
mlir.register_lowering(_require_gpu_p, lambda ctx, x, request: [x], platform="cuda")
mlir.register_lowering(
    _require_gpu_p,
    lambda ctx, x, request: request.refuse(
        f"needs an NVIDIA GPU; this program runs on {', '.join(ctx.module_context.platforms)}"
    ),
)


def require_gpu(arrays: Any, request: Request) -> Any:
    """The identity, which fails off a GPU if ``request`` insists on a compiled kernel."""
    if request.required and request.implementation == "pallas":
        return jax.tree.map(functools.partial(_require_gpu_p.bind, request=request), arrays)
    return arrays
