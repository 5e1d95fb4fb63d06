"""The planner's stages in order: a jaxpr, its graph, the options, the candidates, one plan."""

import dataclasses
import math
from typing import Any

from jaxops._lean.bodies import body_options
from jaxops._lean.cost.target import Target
from jaxops._lean.graph.derivative import Derivatives
from jaxops._lean.graph.jaxprs import from_jaxpr
from jaxops._lean.graph.joint import Joint
from jaxops._lean.graph.sharding import laid_out, mesh_in
from jaxops._lean.graph.work import Work, total
from jaxops._lean.loops.chunks import in_chunks
from jaxops._lean.loops.options import LoopOption
from jaxops._lean.options.replacements import matches
from jaxops._lean.plan import NEARLY_WHOLE, PASSES_IN_A_STEP, Plan, Region, Request
from jaxops._lean.search.budget import Allowance, best_of, within_memory
from jaxops._lean.search.frontier import candidates, frontier, ranked
from jaxops._lean.search.tile_sizes import with_settled_tiles
from jaxops._lean.tiles.options import Tiler


def differentiate(jaxpr: Any, argnums: tuple[int, ...]) -> Joint | None:
    """Both passes as JAX would have them, or None if there is no backward pass."""
    graph = from_jaxpr(jaxpr)
    mesh = mesh_in(graph)
    try:
        plain = Joint(laid_out(graph, mesh), argnums, Derivatives(mesh))
    except (ValueError, NotImplementedError):  # A while_loop, for one, has only forward mode.
        return None
    return plain if plain.differentiable_outputs else None


def plan_for(plain: Joint, request: Request) -> Plan:
    """The least work that fits the memory, or else the lowest peak that the allowance is worth."""
    target = Target.current(plain.derivatives.mesh)
    forward = total(step.work for step in plain.graph.steps)
    whole = Work(plain.flops, PASSES_IN_A_STEP * forward.traffic)

    def plan_within(allowance: Allowance, memory: float | None) -> Plan:
        repeats, waiting, host, finer = allowance
        region = Region(
            dataclasses.replace(target, finer_tiles=finer),
            whole * repeats if repeats else None,
            whole,
            levels=max(int(PASSES_IN_A_STEP * repeats / NEARLY_WHOLE), 1),
            offload=Work(waiting=waiting * max(whole.time, 1), host=host) if host else Work(),
            # With no allowance there is no work to save, so the lowest peak is best.
            memory=memory if repeats or host else None,
        )
        (plan,) = plans_of(plain, region)
        return plan

    if request.memory is not None:
        return within_memory(request, plan_within)
    host = request.offload if target.link else 0
    return plan_within(Allowance(request.recompute or 0, math.inf, host), None)


def plans_of(plain: Joint, region: Region) -> list[Plan]:
    """A body's frontier, from JAX's own plan to the most work. A function's has only its last."""
    plans, tiler = _candidates(plain, region)
    tilers = dict.fromkeys(plans, tiler)
    # A loop over chunks makes its products smaller, so it must promise as much as wide tiles.
    lowest = min(plan.peak for plan in plans)
    wanted = region.target.worth_wide_tiles * lowest
    may_repeat = region.budget is not None and region.policy is None
    if may_repeat and (chunked := in_chunks(plain, (lowest - wanted) / 2)):
        others, tiler = _candidates(chunked, region)
        tilers |= {plan: tiler for plan in others[1:] if plan.peak <= wanted}
    plans = [*tilers]
    kept = frontier(ranked(plans))[0 if region.iterations else -1 :]
    if region.memory is not None and (fastest := best_of(plans[1:], region.memory)):
        kept = [fastest]
    return [
        dataclasses.replace(with_settled_tiles(plan, tilers[plan]), blockers=tilers[plan].blockers)
        for plan in kept
    ]


def _candidates(plain: Joint, region: Region) -> tuple[list[Plan], Tiler]:
    """The first is JAX's own."""
    options = [*matches(plain.graph, region)]
    options += body_options(plain, region, plans_of)
    tiler = Tiler(plain, region, options)
    plans = candidates(plain, tiler.around_arrays, region)
    # A scan whose rows never interact may run in tiles or in nested loops, but not in both.
    rivals = {each for each in options if isinstance(each, LoopOption)} - {*tiler.around_arrays}
    if scans := {step for option in rivals for step in option.covers}:
        plans += candidates(plain, tiler.beside(scans), region)[1:]
    # A loop around many layers slows them all, and repeats nothing inside a tile.
    wanted = region.target.worth_wide_tiles * min(plan.peak for plan in plans)
    if wide := tiler.across_layers(fewest_tiles=plans[0].peak / max(wanted, 1)):
        plans += (plan for plan in candidates(plain, wide, region) if plan.peak <= wanted)
    # With the saved values on the host, the peak is what one layer works on.
    is_wanted = region.is_offloaded or (region.offload and not best_of(plans, region.memory or 0))
    if is_wanted and (between := tiler.between_kernels()):
        plans += candidates(plain, between, region)[1:]
    return plans, tiler
