"""Runs a scan, a branch, a ``shard_map`` or a sharded ``jit``, with a plan for each body."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxops._base import compat
from jaxops._lean.emit.derivative import planned_call
from jaxops._lean.graph.graph import Step
from jaxops._lean.graph.rules import bodies_of
from jaxops._lean.plan import Plan


def with_plans(step: Step, plans: Sequence[Plan], *operands: Any) -> Sequence[Any]:
    equation, jaxprs = step.equation, [*map(compat.as_closed, bodies_of(step.equation))]
    calls = [functools.partial(planned_call, *pair) for pair in zip(plans, jaxprs, strict=True)]
    with equation.ctx.manager:
        if step.rule.is_per_shard:
            specs = (tuple(step.params[name]) for name in ("in_specs", "out_specs"))
            return _per_shard(step, calls[0], *specs)(*operands)
        bodies = [jax.make_jaxpr(c)(*j.in_avals) for c, j in zip(calls, jaxprs, strict=True)]
    (name,) = step.rule.bodies
    if step.rule.is_checkpoint:
        bodies = [compat.opened(bodies[0])[0]]
    changed = tuple(bodies) if isinstance(step.params[name], tuple) else bodies[0]
    planned = equation.replace(params={**step.params, name: changed})
    return compat.bind(planned, compat.no_source(), *operands)


def as_if_inside(step: Step, compute: Callable[[], Any]) -> Any:
    """``compute()``, with the mesh and the named axes that the body of ``step`` sees."""
    found = []

    def body() -> tuple[()]:
        found.append(compute())
        return ()

    with step.equation.ctx.manager:
        if not step.rule.is_per_shard:
            return compute()
        jax.eval_shape(_per_shard(step, body, (), ()))
    return found[0]


def _per_shard(step: Step, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
    return jax.shard_map(
        lambda *shards: tuple(function(*shards)),
        mesh=step.params["mesh"],
        in_specs=in_specs,
        out_specs=out_specs,
        axis_names=step.params["newly_manual_axes"],
        check_vma=step.params["check_vma"],
    )
