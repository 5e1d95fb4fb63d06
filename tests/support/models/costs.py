"""What a model's training step costs, from a compile alone."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from jaxops._report.compiler import peak_bytes, tracing_for
from tests.support.models.style import Model, Style
from tests.support.models.transformers import opaque_attention
from tests.support.traffic import traffic


class Cost(NamedTuple):
    peak_bytes: int
    product_flops: int
    moved_bytes: int  # These are outside matrix products and convolutions, and 0 for a CPU.


def cost(model: Model, style: Style, target: str) -> Cost:
    on_gpu = target != "cpu"
    style = dataclasses.replace(style, fused_attention=opaque_attention if on_gpu else None)
    with tracing_for(target, *model.argument_types(style)) as types:
        traced = jax.jit(model.step(style)).trace(*types)
        # Products go to cuBLAS, so that no other work hides in them from the count of bytes.
        compiled = traced.lower().compile({"xla_gpu_enable_triton_gemm": False} if on_gpu else None)
    live, _ = dce_jaxpr(traced.jaxpr.jaxpr, [True] * len(traced.jaxpr.out_avals))
    moved = traffic(compiled.as_text() or "", with_products=False).bytes if on_gpu else 0
    return Cost(peak_bytes(compiled), product_flops(live), moved)


def product_flops(jaxpr: Any) -> int:
    """Of matrix products and convolutions, with a loop's body counted once per iteration."""
    return sum(map(_equation_flops, jaxpr.eqns))


def _equation_flops(equation: Any) -> int:
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        summed = (equation.invars[0].aval.shape[axis] for axis in params["dimension_numbers"][0][0])
        return 2 * equation.outvars[0].aval.size * math.prod(summed)
    if name == "conv_general_dilated":
        kernel = equation.invars[1].aval
        per_output = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
        # The zeros that spread out the input of a strided convolution's gradient are skipped.
        return 2 * equation.outvars[0].aval.size * per_output // math.prod(params["lhs_dilation"])
    bodies = [product_flops(body) for body in jaxprs_in_params(params)]
    return max(bodies, default=0) * params.get("length", 1)
