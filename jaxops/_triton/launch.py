"""Runs a generated kernel through jax-triton, or in Triton's interpreter."""

import functools
import hashlib
import linecache
import threading
from typing import Any

import jax
import jax.numpy as jnp
import jax_triton
import numpy as np
import triton
import triton.language as tl
from jax import Array

from jaxops._base.dtypes import cast
from jaxops._base.shapes import sum_to_shape
from jaxops._formula.fusion import Fusion, Values
from jaxops._triton.config import Config
from jaxops._triton.source import Kernel, generate

POINTEES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "int32": "i32", "int8": "i8"}
_interpreter_lock = threading.Lock()  # it keeps its state in globals, and devices are threads


@functools.lru_cache(maxsize=256)
def jitted(source: str) -> Any:
    # Triton reads a kernel's source back by its file name.
    file = f"<jaxops triton {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    scope = {"tl": tl, "__name__": __name__}
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope["kernel"])


def _interpret(kernel: Kernel, *operands: Any) -> list[np.ndarray]:
    from triton.runtime.interpreter import TensorHandle

    def pointer(array: np.ndarray) -> Any:
        kind = tl.str_to_ty("*" + POINTEES[array.dtype.name], None)
        return tl.tensor(TensorHandle(np.array([array.ctypes.data], np.uint64), kind), kind)

    # The interpreter truncates to bfloat16 where a GPU rounds, so it is left to write float32.
    results = [np.full(output.shape, np.nan, np.float32) for output in kernel.outputs.values()]
    arrays = [*map(np.ascontiguousarray, operands), *results]
    with _interpreter_lock, np.errstate(all="ignore"):
        jitted(kernel.source)[(kernel.programs,)](*map(pointer, arrays))
        return [r.astype(o.dtype) for r, o in zip(results, kernel.outputs.values(), strict=True)]


def launch(fusion: Fusion, arrays: Values, config: Config, interpret: bool) -> dict[str, Array]:
    """``evaluate(fusion, arrays)`` for matrices whose rows are reduced."""
    kernel = generate(fusion, arrays, config)
    operands = [cast(a, jnp.int8) if a.dtype == jnp.bool_ else a for a in arrays.values()]
    types = list(kernel.outputs.values())
    if interpret:
        results = jax.pure_callback(functools.partial(_interpret, kernel), types, *operands)
    else:
        capability = config.compute_capability
        results = jax_triton.triton_call(
            *operands,
            kernel=jitted(kernel.source),
            out_type=types,
            grid=(kernel.programs,),
            num_warps=kernel.warps,
            compute_capability=capability,
            # JAX's ptxas may be older than Triton's, and these cards need no newer PTX.
            backend_options={"ptx_version": 80} if capability and capability <= 90 else {},
            name="jaxops_rows",
        )
    return {
        name: cast(sum_to_shape(result, output.shape), output.dtype)
        for (name, output), result in zip(fusion.outputs.items(), results, strict=True)
    }
