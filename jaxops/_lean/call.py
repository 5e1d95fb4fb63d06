"""The primitive that stands for a function under ``lean``.

It is a primitive so that ``vmap`` maps the function before its residuals are chosen, and so that
nothing is planned unless it is differentiated. Every other transformation sees through it.
"""

import contextlib
import dataclasses
import gc
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun, set_current_trace
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxops._base import compat
from jaxops._base.options import preferring
from jaxops._base.sharding import mesh_of
from jaxops._lean import bodies, rewrites
from jaxops._lean.choice import Plan, Planner, Region, best
from jaxops._lean.derivative import plain_jvp, planned_jvp
from jaxops._lean.graph import Graph, from_jaxpr
from jaxops._lean.joint import Joint
from jaxops._lean.rewrites.activations import compare_outputs

# These stage the call, map it or differentiate it.
_TRACES_WITH_RULES = ("DynamicJaxprTrace", "BatchTrace", "JVPTrace", "LinearizeTrace")
# JAX itself must see a ``checkify`` check, and a ref that the function makes.
_EFFECTS_FOR_JAX = ("ErrorEffect", "InternalMutableArrayEffect")


def lean_call(jaxpr: Any, region: Region, *operands: Any) -> list[Array]:
    """Evaluate a closed jaxpr, and choose its residuals if it is differentiated."""
    if not _can_plan(jaxpr):
        return _evaluate(*operands, jaxpr=jaxpr, region=region)
    compat.register_as_call(_lean_p)
    return _lean_p.bind(*operands, jaxpr=jaxpr, region=region)


def _can_plan(jaxpr: Any) -> bool:
    """A plan needs plain arrays of known sizes."""
    types = (*jaxpr.in_avals, *jaxpr.out_avals)
    return (
        all(isinstance(each, jax.core.ShapedArray) for each in types)
        and not any(jax.export.is_symbolic_dim(size) for each in types for size in each.shape)
        and not any(type(effect).__name__ in _EFFECTS_FOR_JAX for effect in jaxpr.effects)
    )


def _evaluate(*operands: Array, jaxpr: Any, region: Region) -> list[Array]:
    return jaxpr_as_fun(jaxpr)(*operands)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A deep graph is a million objects that all stay alive, and each collection walks them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@compat.weakref_lru_cache
@_without_garbage_collection()
def _plan(jaxpr: Any, region: Region, moving: tuple[int, ...], may_be_sharded: bool) -> Plan | None:
    """None if there is no backward pass to plan."""
    graph = from_jaxpr(jaxpr)
    bodies.make_lean(graph, region, lean_call)
    replacements = [match.step for match in rewrites.matches(graph)]

    def differentiated(graph: Graph) -> Joint:
        joint = Joint(graph, jaxpr.in_avals, moving)
        compare_outputs(joint.forward)
        return joint

    try:
        joint = differentiated(rewrites.replaced(graph, [s for s in replacements if not s.flops]))
    except (ValueError, NotImplementedError):  # A while_loop, for one, has only forward mode.
        return None
    if not joint.floats:
        return None
    steps = [*joint.forward.steps, *joint.whole_backward.steps]
    budget = region.recompute * sum(step.flops for step in steps if not bodies.is_nested(step))
    plans = [*Planner(joint, region, may_be_sharded).plans(budget)]
    if 0 < (extra := sum(step.flops for step in replacements)) <= budget:
        fused = differentiated(rewrites.replaced(graph, replacements))
        more = Planner(fused, region, may_be_sharded).plans(budget - extra)
        plans += [plan._replace(flops=plan.flops + extra) for plan in more]
    is_part = region.iterations > 0 or all(joint.outputs[index].shape for index in joint.floats)
    return best(plans, is_part)


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, jaxpr: Any, region: Region) -> Any:
    moving = tuple(i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    mesh = mesh_of(primals)
    may_be_sharded = jax.device_count() > 1 if mesh.empty else mesh.size > 1
    with preferring(region.preferences):
        if (plan := _plan(jaxpr, region, moving, may_be_sharded)) is None:
            return plain_jvp(jaxpr, primals, tangents, moving)
        return planned_jvp(plan, primals, tangents, moving)


def _batch(axis: Any, operands: Sequence[Array], dims: Any, *, jaxpr: Any, region: Region) -> Any:
    mapped, out_dims = compat.batch_jaxpr2(jaxpr, axis, tuple(dims))
    return lean_call(mapped, region, *operands), out_dims


def _without_dead_code(used_outputs: list[bool], equation: Any) -> tuple[list[bool], Any]:
    jaxpr, region = equation.params["jaxpr"], equation.params["region"]
    if not any(used_outputs) and not jaxpr.effects:
        return [False] * len(equation.invars), None
    live, used = partial_eval.dce_jaxpr(compat.opened(jaxpr)[0], used_outputs)
    kept = [index for index, is_used in enumerate(used) if is_used]
    charged = frozenset(new for new, old in enumerate(kept) if old in region.charged)
    return used, equation.replace(
        invars=[*itertools.compress(equation.invars, used)],
        outvars=[*itertools.compress(equation.outvars, used_outputs)],
        params={
            "jaxpr": compat.closed(live, jaxpr.consts),
            "region": dataclasses.replace(region, charged=charged),
        },
        effects=live.effects,
    )


class _LeanPrimitive(Primitive):
    def bind_with_trace(self, trace: Any, operands: Any, types: Any, params: Any, /) -> Any:
        if type(trace).__name__ in _TRACES_WITH_RULES:
            return super().bind_with_trace(trace, operands, types, params)
        with set_current_trace(trace):
            return _evaluate(*operands, **params)

    def to_lojax(self, *operands: Any, **params: Any) -> list[Array]:
        """JAX calls this to expand the high-level primitives that the function holds."""
        return _evaluate(*operands, **params)


_lean_p = _LeanPrimitive("jaxops_lean")
_lean_p.multiple_results = True
_lean_p.def_effectful_abstract_eval(lambda *_, jaxpr, region: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(_lean_p, mlir.lower_fun(_evaluate))
ad.primitive_jvps[_lean_p] = _jvp
batching.fancy_primitive_batchers[_lean_p] = _batch
compat.register_dce_rule(_lean_p, _without_dead_code)
