"""Offers a scan to the search in loops of our own, for each plan of its body and each way."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import jax

from jaxops._base import compat
from jaxops._lean.graph.graph import Operation, Step, readers
from jaxops._lean.graph.joint import Joint
from jaxops._lean.graph.rules import Kind, Rule, iterations
from jaxops._lean.graph.work import Work, total
from jaxops._lean.loops.derivative import NestedScan
from jaxops._lean.loops.iteration import Iteration
from jaxops._lean.loops.prices import LONG, Prices, highest_price, steps_in
from jaxops._lean.loops.split import Split
from jaxops._lean.loops.ways import OnTheHost, Way, nested, sizes_of, with_two_plans
from jaxops._lean.plan import Option, Plan, Region

NAME = "nested loops"


@dataclass(frozen=True, eq=False, kw_only=True)
class LoopOption(Option):
    """It spends ``uncharged_flops`` beyond its ``work``."""

    way: Way
    uncharged_flops: float

    @property
    def split(self) -> Split:
        return self.way.split


def loop_options(
    loop: Step, plans: Sequence[Plan], outer: Joint, region: Region, alike: Hashable
) -> Iterator[LoopOption]:
    """``plans`` are the frontier of its body."""
    if not (_may_repeat(loop, region) or region.offload or region.has_goal):
        return
    if not _can_be_rebuilt(loop, plans[0].joint, region):
        return
    length, source = iterations(loop.equation), loop.operation.source
    differentiable = [i for i, value in enumerate(loop.outputs) if value in outer.with_tangents]
    wanted = {*outer.graph.outputs, *readers(outer.graph.steps)}
    read = tuple(i for i, value in enumerate(loop.outputs) if value in wanted)
    highest = highest_price(loop, outer)
    prices = {each: Prices(each, highest) for each in (Iteration(loop, plan) for plan in plans)}
    for way in _ways(prices, region):
        split, children = way.split, tuple(each.plan for each in way.iterations)
        sizes, price = sizes_of(way.iteration, region), prices[way.iteration]
        freed = length * sizes.residuals - way.held / sizes.copies
        if freed <= 0 and len(children) == 1:  # With two plans, the gain is in the first itself.
            continue
        work = total(plan.work * runs for plan, runs in zip(children, way.runs, strict=True))
        alone = split.lengths[1:] == (1,)
        again = (price.charged(alone) * split.repeated).at_most(region.allowance - work)
        signature = children, split, way.offload, read, *differentiable
        operation = Operation(NAME, Rule(), Kind.OPAQUE, signature=signature, source=source)
        yield LoopOption(
            Step(operation, loop.inputs, loop.outputs),
            NestedScan(way, differentiable, read).function,
            NAME,
            work + again + way.copies,
            plans[0].score - replace(children[0], region=plans[0].region).score + freed,
            alike,
            frozenset([loop]),
            children,
            way=way,
            uncharged_flops=price.real(alone).flops * split.repeated - again.flops,
        )


def _ways(prices: Mapping[Iteration, Prices], region: Region) -> Iterator[Way]:
    for iteration, price in prices.items():
        left = region.allowance - iteration.plan.work * iterations(iteration.loop.equation)
        if not (sizes := sizes_of(iteration, region)).residuals or not Work().is_within(left):
            continue
        if may_repeat := _may_repeat(iteration.loop, region):
            yield from nested(iteration, sizes, price, left, region.levels)
        if region.offload:
            host = OnTheHost(iteration, sizes, left)
            yield from host.residuals()
            yield from host.states(price) if may_repeat else ()
    if region.has_goal:
        yield from with_two_plans([i for i in prices if not i.plan.region.is_offloaded], region)


def _may_repeat(loop: Step, region: Region) -> bool:
    # Layers would communicate again for a small gain, so they need more than one pass's allowance.
    is_too_costly = region.target.mesh.size > 1 and steps_in(loop) < LONG and region.levels < 2
    return region.budget is not None and not is_too_costly


def _can_be_rebuilt(loop: Step, body: Joint, region: Region) -> bool:
    if loop.name != "scan" or region.is_saved_by_policy(loop):
        return False
    is_plain = all(isinstance(value.aval, jax.core.ShapedArray) for value in loop.inputs)
    return is_plain and all(map(_is_pure, [*body.forward.steps, *body.whole_backward.steps]))


def _is_pure(step: Step) -> bool:
    """To name a mesh axis is an effect to JAX, but a collective gives the same each time."""
    if any(type(effect).__name__ != "NamedAxisEffect" for effect in step.equation.effects):
        return False
    # JAX's checker would take a repeated draw for a second use of its key.
    if step.rule.is_stateful or (step.rule.is_draw and compat.checks_key_reuse()):
        return False
    return all(_is_pure(inner) for body in step.bodies for inner in body.steps)
