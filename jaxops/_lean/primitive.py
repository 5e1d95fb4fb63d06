"""The primitive that stands for a function under ``lean``.

It is a primitive so that ``vmap`` maps the function before its residuals are chosen, and so that
nothing is planned unless it is differentiated. Every other transformation sees through it.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun, set_current_trace
from jax.interpreters import batching, mlir, partial_eval

from jaxops._base import compat
from jaxops._base.options import preferring
from jaxops._lean import guards, plans
from jaxops._lean.emit.derivative import planned_call
from jaxops._lean.plan import Request

# JAX itself must see a ``checkify`` check, and a ref that the function makes.
_EFFECTS_FOR_JAX = ("ErrorEffect", "InternalMutableArrayEffect")


def lean_call(jaxpr: Any, request: Request, *operands: Any) -> list[Array]:
    """Evaluate a closed jaxpr, and choose its residuals if it is differentiated."""
    if not _can_plan(jaxpr):
        return _evaluate(*operands, jaxpr=jaxpr, request=request)
    compat.register_as_call(_lean_p)
    return _lean_p.bind(*operands, jaxpr=jaxpr, request=request)


def _can_plan(jaxpr: Any) -> bool:
    """A plan needs plain arrays of known sizes."""
    types = (*jaxpr.in_avals, *jaxpr.out_avals)
    return (
        all(isinstance(each, jax.core.ShapedArray) for each in types)
        and not any(jax.export.is_symbolic_dim(size) for each in types for size in each.shape)
        and not any(type(effect).__name__ in _EFFECTS_FOR_JAX for effect in jaxpr.effects)
    )


def _evaluate(*operands: Array, jaxpr: Any, request: Request) -> list[Array]:
    return jaxpr_as_fun(jaxpr)(*operands)


def _differentiate(trace: Any, operands: Sequence[Array], jaxpr: Any, request: Request) -> Any:
    argnums = compat.differentiated(trace, operands)
    assert argnums is not None
    is_eager = not any(isinstance(compat.primal_of(trace, x), jax.core.Tracer) for x in operands)
    with preferring(request.preferences):
        with set_current_trace(trace.parent_trace):
            plan = plans.find(jaxpr, argnums, request, is_eager)
            if plan is not None:
                guards.check(plan, request)
        with set_current_trace(trace):
            if plan is None:
                return jaxpr_as_fun(jaxpr)(*operands)
            return planned_call(plan, jaxpr, *operands)


def _batch(axis: Any, operands: Sequence[Array], dims: Any, *, jaxpr: Any, request: Request) -> Any:
    mapped, out_dims = compat.batch_jaxpr2(jaxpr, axis, tuple(dims))
    return lean_call(mapped, request, *operands), out_dims


def _without_dead_code(used_outputs: list[bool], equation: Any) -> tuple[list[bool], Any]:
    jaxpr = equation.params["jaxpr"]
    if not any(used_outputs) and not jaxpr.effects:
        return [False] * len(equation.invars), None
    live, used = partial_eval.dce_jaxpr(compat.opened(jaxpr)[0], used_outputs)
    return used, equation.replace(
        invars=[*itertools.compress(equation.invars, used)],
        outvars=[*itertools.compress(equation.outvars, used_outputs)],
        params={**equation.params, "jaxpr": compat.closed(live, jaxpr.consts)},
        effects=live.effects,
    )


class _LeanPrimitive(Primitive):
    def bind_with_trace(self, trace: Any, operands: Any, types: Any, params: Any, /) -> Any:
        argnums = compat.differentiated(trace, operands)
        if argnums:
            return _differentiate(trace, operands, **params)
        if argnums is not None:  # A derivative further out may still want it.
            primals = [compat.primal_of(trace, operand) for operand in operands]
            return self.bind_with_trace(trace.parent_trace, primals, types, params)
        if compat.is_staging(trace) or compat.is_mapping(trace):
            return super().bind_with_trace(trace, operands, types, params)
        with set_current_trace(trace):
            return _evaluate(*operands, **params)

    def to_lojax(self, *operands: Any, **params: Any) -> list[Array]:
        """JAX calls this to expand the high-level primitives that the function holds."""
        return _evaluate(*operands, **params)


_lean_p = _LeanPrimitive("jaxops_lean")
_lean_p.multiple_results = True
_lean_p.def_effectful_abstract_eval(lambda *_, jaxpr, request: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_lean_p, mlir.lower_fun(_evaluate))
batching.fancy_primitive_batchers[_lean_p] = _batch
compat.register_dce_rule(_lean_p, _without_dead_code)
