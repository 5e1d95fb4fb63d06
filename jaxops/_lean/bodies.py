"""Gives the body of each scan, branch, ``shard_map`` and sharded ``jit`` a choice of its own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxops._base import compat
from jaxops._lean.choice import Region
from jaxops._lean.graph import Graph, Step, Value, dependents

LeanCall = Callable[..., Sequence[Any]]
_SCOPE = "lean_body"


def make_lean(graph: Graph, region: Region, lean_call: LeanCall) -> None:
    results = (v for step in graph.steps if not step.is_fusible for v in step.outputs)
    computed = dependents(graph.steps, [*(graph.inputs[i] for i in region.charged), *results])
    for step in graph.steps:
        if step.name in ("scan", "cond", "shard_map", "jit") and not _is_ours(step):
            inner = _inner_region(step, region, computed)
            step.run = functools.partial(_run, step, inner, lean_call)


def is_nested(step: Step) -> bool:
    """Whether a step of a gradient came from a body, which has spent its own share."""
    return _SCOPE in compat.scopes(step.equation)


def _is_ours(step: Step) -> bool:
    return any(scope.startswith("jaxops.") for scope in compat.scopes(step.equation))


def _inner_region(step: Step, outer: Region, computed: set[Value]) -> Region:
    operands = step.inputs[1:] if step.name == "cond" else step.inputs
    charged = {index for index, value in enumerate(operands) if value in computed}
    preferences = step.preferences.within(outer.preferences)
    if step.name != "scan":
        return Region(outer.recompute, 1, frozenset(charged), preferences)
    constants, carried = compat.scan_counts(step.equation)
    charged = charged - {*range(constants)} | {*range(constants, constants + carried)}
    return Region(outer.recompute, max(step.params["length"], 1), frozenset(charged), preferences)


def _run(step: Step, region: Region, lean_call: LeanCall, *operands: Any) -> Sequence[Any]:
    equation, params = step.equation, step.params

    def made(body: Any) -> Any:
        with equation.ctx.manager:
            return jax.make_jaxpr(functools.partial(lean_call, body, region))(*body.in_avals)

    with jax.named_scope(_SCOPE):
        if step.name == "shard_map":
            body = functools.partial(lean_call, compat.close_jaxpr(params["jaxpr"]), region)
            with equation.ctx.manager:
                return jax.shard_map(
                    lambda *shards: tuple(body(*shards)),
                    mesh=params["mesh"],
                    in_specs=tuple(params["in_specs"]),
                    out_specs=tuple(params["out_specs"]),
                    axis_names=params["newly_manual_axes"],
                    check_vma=params["check_vma"],
                )(*operands)
        if step.name == "cond":
            changed = {"branches": tuple(map(made, params["branches"]))}
        else:
            changed = {"jaxpr": made(params["jaxpr"])}
        return compat.bind(
            equation.replace(params={**params, **changed}), equation.source_info, *operands
        )
