"""The planner's stages in order: a jaxpr, its graph, the options, the candidates, one plan."""

from typing import Any

from jaxops._lean.bodies import body_options
from jaxops._lean.cost.target import Target
from jaxops._lean.graph.derivative import Derivatives
from jaxops._lean.graph.jaxprs import from_jaxpr
from jaxops._lean.graph.joint import Joint
from jaxops._lean.graph.sharding import laid_out, mesh_in
from jaxops._lean.options.replacements import matches
from jaxops._lean.plan import Plan, Region
from jaxops._lean.search.frontier import candidates, frontier


def differentiate(jaxpr: Any, argnums: tuple[int, ...]) -> Joint | None:
    """Both passes as JAX would have them, or None if there is no backward pass."""
    graph = from_jaxpr(jaxpr)
    mesh = mesh_in(graph)
    try:
        plain = Joint(laid_out(graph, mesh), argnums, Derivatives(mesh))
    except (ValueError, NotImplementedError):  # A while_loop, for one, has only forward mode.
        return None
    return plain if plain.differentiable_outputs else None


def plan_for(plain: Joint, recompute: float) -> Plan:
    """The lowest peak that the allowance is worth."""
    budget = recompute * plain.flops if recompute else None
    region = Region(Target.current(plain.derivatives.mesh), budget, plain.flops)
    return plans_of(plain, region)[-1]


def plans_of(plain: Joint, region: Region) -> list[Plan]:
    """The frontier of a function or of a body: from JAX's own plan to the one with most work."""
    options = [match.option for match in matches(plain.graph, region.target)]
    options += body_options(plain, region, plans_of)
    return frontier(candidates(plain, options, region))
