"""Turns a plan into JAX calls: the forward pass now, and the backward pass when JAX transposes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import ad

from jaxops._base import compat
from jaxops._lean.choice import Plan
from jaxops._lean.graph import Graph, Value
from jaxops.vjp.core.batch_sum import BatchSum
from jaxops.vjp.core.forward_mode import push_forward


def planned_jvp(
    plan: Plan, primals: Sequence[Array], tangents: Sequence[Any], moving: tuple[int, ...]
) -> tuple[list[Array], list[Any]]:
    joint = plan.joint
    backward_for = functools.cache(functools.partial(_backward, plan))
    saved, _ = backward_for(joint.floats)
    if plan.repeated is None:
        forward = dataclasses.replace(joint.forward, outputs=[*joint.outputs, *saved])
    else:
        forward = plan.scheduler.forward(joint.outputs, saved)
    results = forward(*primals)
    outputs, arrays = results[: len(joint.outputs)], results[len(joint.outputs) :]
    residuals, structure = jax.tree.flatten(arrays)
    # A packed mask is a pytree, so a saved value may be any number of residuals.
    owners = [v for v, array in zip(saved, arrays, strict=True) for _ in jax.tree.leaves(array)]

    def pullback(residuals: Any, cotangents: Any, *, shared: Any, forward_mode: bool) -> Any:
        given = {i: c for i, c in zip(joint.floats, cotangents, strict=True) if c is not None}
        read, backward = backward_for(tuple(given))
        if forward_mode:
            steps = [step for step in backward.steps if step.name != "barrier"]
            backward = dataclasses.replace(backward, steps=steps)
        array_of = dict(zip(saved, jax.tree.unflatten(structure, residuals), strict=True))
        gradients = backward(*(array_of[value] for value in read), *given.values())
        pairs = zip(map(str, joint.backward(tuple(given)).argnums), gradients, strict=True)
        return {name: BatchSum.of(g) if name in shared else g for name, g in pairs}

    def needs(used: Sequence[bool]) -> list[bool]:
        given = tuple(i for i, is_used in zip(joint.floats, used, strict=True) if is_used)
        read, reached = set(backward_for(given)[0]), joint.backward(given).reached
        return [owner in read for owner in owners] + [index in reached for index in moving]

    types = [jax.typeof(output).to_tangent_aval() for output in outputs]
    named = {str(index): tangents[index] for index in moving}
    pushed = push_forward(pullback, residuals, named, [types[i] for i in joint.floats], needs)
    found = dict(zip(joint.floats, pushed, strict=True))
    return outputs, [found.get(index, ad.Zero(type_)) for index, type_ in enumerate(types)]


def _backward(plan: Plan, given: tuple[int, ...]) -> tuple[list[Value], Graph]:
    """What the outputs at ``given`` need saved, and the graph from that and their cotangents."""
    graph = plan.joint.backward(given).graph
    if plan.repeated is not None:
        return plan.scheduler.backward(graph, plan.repeated)
    read = {*graph.outputs, *(value for step in graph.steps for value in step.inputs)}
    saved = [value for value in dict.fromkeys(plan.joint.residuals) if value in read]
    return saved, dataclasses.replace(graph, inputs=[*saved, *graph.inputs])


def plain_jvp(
    jaxpr: Any, primals: Sequence[Array], tangents: Sequence[Any], moving: tuple[int, ...]
) -> tuple[list[Array], list[Any]]:
    """JAX's own derivative."""
    is_moving = [index in moving for index in range(len(primals))]
    program, has_tangent = compat.jvp_jaxpr(jaxpr, is_moving, False)
    results = jaxpr_as_fun(program)(*primals, *(tangents[index] for index in moving))
    outputs, pushed = results[: len(has_tangent)], iter(results[len(has_tangent) :])
    pairs = zip(jaxpr.out_avals, has_tangent, strict=True)
    return outputs, [next(pushed) if has else ad.Zero(t.to_tangent_aval()) for t, has in pairs]
