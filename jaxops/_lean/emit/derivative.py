"""Turns a plan into JAX calls: the forward pass now, and the backward pass when JAX transposes."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun, set_current_trace
from jax.interpreters import ad

from jaxops._base import compat
from jaxops._lean.emit import storage
from jaxops._lean.graph.graph import Graph
from jaxops._lean.graph.jaxprs import evaluate
from jaxops._lean.plan import Plan
from jaxops._lean.schedule.order import Scheduler
from jaxops._lean.schedule.steps import BARRIER
from jaxops.vjp.core.batch_sum import BatchSum
from jaxops.vjp.core.forward_mode import push_forward


def planned_call(plan: Plan, jaxpr: Any, *operands: Any) -> list[Array]:
    """Evaluate a closed jaxpr that is about to be differentiated, by the plan made for it."""
    if plan.changes_nothing:
        return jaxpr_as_fun(jaxpr)(*operands)
    return _planned_p.bind(*operands, jaxpr=jaxpr, plan=plan)


class _PlannedPrimitive(Primitive):
    def bind_with_trace(self, trace: Any, operands: Any, types: Any, params: Any, /) -> Any:
        # On its way to the carries that have a tangent, a scan tries its body with fewer.
        argnums = compat.differentiated(trace, operands)
        if compat.is_staging(trace) or argnums == params["plan"].joint.argnums:
            return super().bind_with_trace(trace, operands, types, params)
        with set_current_trace(trace):
            return jaxpr_as_fun(params["jaxpr"])(*operands)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Any], *, jaxpr: Any, plan: Plan
) -> tuple[list[Array], list[Any]]:
    joint, scheduler = plan.joint, Scheduler(plan.joint, plan.region)
    differentiable = joint.differentiable_outputs
    run = functools.partial(storage.run, plan.region.target)
    schedule = functools.cache(
        lambda given: scheduler.backward(joint.backward(given).graph, plan.fates)
    )
    whole = schedule(differentiable)
    saved = whole.saved
    results = evaluate(scheduler.forward(whole, plan.fates), *primals, run=run)
    outputs, arrays = results[: len(joint.outputs)], results[len(joint.outputs) :]
    residuals, structure = jax.tree.flatten(arrays)
    # A packed mask is a pytree, so a saved value may be any number of residuals.
    owners = [v for v, array in zip(saved, arrays, strict=True) for _ in jax.tree.leaves(array)]

    def pullback(residuals: Any, cotangents: Any, *, shared: Any, forward_mode: bool) -> Any:
        given = {i: c for i, c in zip(differentiable, cotangents, strict=True) if c is not None}
        backward, read, _ = schedule(tuple(given))
        if forward_mode:
            steps = [step for step in backward.steps if step.operation is not BARRIER]
            backward = Graph(backward.inputs, steps, backward.outputs)
        array_of = dict(zip(saved, jax.tree.unflatten(structure, residuals), strict=True))
        gradients = evaluate(backward, *(array_of[v] for v in read), *given.values(), run=run)
        pairs = zip(map(str, joint.backward(tuple(given)).argnums), gradients, strict=True)
        return {name: BatchSum.of(g) if name in shared else g for name, g in pairs}

    def needs(used: Sequence[bool]) -> list[bool]:
        given = tuple(i for i, is_used in zip(differentiable, used, strict=True) if is_used)
        read, reached = set(schedule(given).saved), joint.reached(given)
        return [owner in read for owner in owners] + [index in reached for index in joint.argnums]

    types = [jax.typeof(output).to_tangent_aval() for output in outputs]
    named = {str(index): tangents[index] for index in joint.argnums}
    pushed = push_forward(pullback, residuals, named, [types[i] for i in differentiable], needs)
    found = dict(zip(differentiable, pushed, strict=True))
    return outputs, [found.get(index, ad.Zero(type_)) for index, type_ in enumerate(types)]


_planned_p = _PlannedPrimitive("jaxops_planned")
_planned_p.multiple_results = True
_planned_p.def_effectful_abstract_eval(lambda *_, jaxpr, plan: (jaxpr.out_avals, jaxpr.effects))
ad.primitive_jvps[_planned_p] = _jvp
