"""Offers each plan on a body's frontier to the graph around it, as an option for that step."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence

import jax

from jaxops._base.options import preferences, preferring
from jaxops._lean.emit.bodies import as_if_inside, with_plans
from jaxops._lean.graph.graph import Operation, Step, Value
from jaxops._lean.graph.jaxprs import carries
from jaxops._lean.graph.joint import Joint
from jaxops._lean.graph.rules import Kind, Rule, iterations
from jaxops._lean.graph.work import Work, total
from jaxops._lean.loops.options import loop_options
from jaxops._lean.plan import Option, Plan, Region
from jaxops._lean.search.obstacles import activations

Planner = Callable[[Joint, Region], list[Plan]]


def body_options(plain: Joint, region: Region, planner: Planner) -> Iterator[Option]:
    from_data = activations(plain.graph, region)
    # Calls of one jitted block share their plans.
    known: dict[Hashable, tuple[list[list[Plan]], list[Plan]]] = {}
    for step in plain.graph.steps:
        if not step.rule.plans_bodies or step.is_in_our_op:
            continue
        if plain.with_tangents.isdisjoint(step.outputs):
            continue
        argnums, freed = _argnums(step, plain.with_tangents), _freed(step, from_data)
        chosen = step.operation.preferences.within(preferences())
        key = step.operation.signature, argnums, freed, chosen
        if key not in known:
            find = functools.partial(_frontiers, step, plain, region, argnums, freed, planner)
            with preferring(chosen):
                known[key] = as_if_inside(step, find)
        frontiers, for_the_host = known[key]
        yield from _options(step, frontiers, key)
        yield from loop_options(step, [*frontiers[0], *for_the_host], plain, region, key)


def _argnums(step: Step, with_tangents: set[Value]) -> tuple[int, ...]:
    """A carry has a tangent if any iteration gives it one."""
    found = {i for i, v in enumerate(step.operands_of(step.bodies[0])) if v in with_tangents}
    found |= {i for i, v in zip(carries(step), step.outputs, strict=False) if v in with_tangents}
    return tuple(sorted(found))


def _freed(step: Step, from_data: set[Value]) -> frozenset[int]:
    """The body's inputs that stay in memory only if it saves them."""
    operands, carried = step.operands_of(step.bodies[0]), carries(step)
    computed = (i for i, value in enumerate(operands) if value in from_data and i >= carried.stop)
    return frozenset([*carried, *computed])


def _frontiers(
    step: Step,
    outer: Joint,
    region: Region,
    argnums: tuple[int, ...],
    freed: frozenset[int],
    planner: Planner,
) -> tuple[list[list[Plan]], list[Plan]]:
    """One for each body. Any of them may spend the whole allowance, and the parent chooses.

    A loop whose stacks may be on the host also gets the plans that need least while a step runs.
    """
    target, count = region.target, max(iterations(step.equation), 1)
    if step.rule.is_per_shard:
        target = target.per_shard(jax.sharding.get_abstract_mesh())
    budget = None if region.budget is None else region.budget / count
    if budget is not None and region.has_goal and step.name == "scan":
        # A few of the steps may take a plan that is too costly for all.
        budget = max(budget, total(each.work for each in step.bodies[0].steps))
    policy = region.policy
    if step.rule.is_checkpoint:
        policy = step.params["policy"] or jax.checkpoint_policies.nothing_saveable
    # XLA has failed to compile copies in loops within loops, so only the outermost has any.
    offload = region.offload if step.rule.is_call and policy is None else Work()
    inner = Region(target, budget, region.plain, region.levels, count, freed, policy, offload)
    joints = [Joint(body, argnums, outer.derivatives) for body in step.bodies]
    frontiers = [planner(joint, inner) for joint in joints]
    if not (step.rule.is_loop and region.offload):
        return frontiers, []
    return frontiers, planner(joints[0], dataclasses.replace(inner, is_offloaded=True))[1:]


def _options(step: Step, frontiers: Sequence[list[Plan]], alike: Hashable) -> Iterator[Option]:
    """For each amount of work, every branch takes its best plan within that."""
    amounts = dict.fromkeys(plan.work for plans in frontiers for plan in plans)
    for work in sorted(amounts, key=lambda each: each.time):
        chosen = tuple([p for p in plans if p.work.is_within(work)][-1] for plans in frontiers)
        if all(plan.changes_nothing for plan in chosen):
            continue
        gains = (plans[0].score - plan.score for plans, plan in zip(frontiers, chosen, strict=True))
        source = step.operation.source
        operation = Operation(step.name, Rule(), Kind.OPAQUE, signature=chosen, source=source)
        yield Option(
            Step(operation, step.inputs, step.outputs),
            functools.partial(with_plans, step, chosen),
            step.name,
            work * chosen[0].region.iterations,
            max(sum(gains), 1),
            alike,
            frozenset([step]),
            chosen,
        )
