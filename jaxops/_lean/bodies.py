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
from jaxops._lean.loops.options import loop_options
from jaxops._lean.plan import Option, Plan, Region
from jaxops._lean.search.obstacles import activations

Planner = Callable[[Joint, Region], list[Plan]]


def body_options(plain: Joint, region: Region, planner: Planner) -> Iterator[Option]:
    from_data = activations(plain.graph, region)
    known: dict[Hashable, list[list[Plan]]] = {}  # Calls of one jitted block share their plans.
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
        yield from _options(step, known[key], key)
        yield from loop_options(step, known[key][0], plain, region, key)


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
) -> list[list[Plan]]:
    """One for each body. Any of them may spend the whole allowance, and the parent chooses."""
    target, count = region.target, max(iterations(step.equation), 1)
    if step.rule.is_per_shard:
        target = dataclasses.replace(target, mesh=jax.sharding.get_abstract_mesh())
    budget = None if region.budget is None else region.budget / count
    policy = region.policy
    if step.rule.is_checkpoint:
        policy = step.params["policy"] or jax.checkpoint_policies.nothing_saveable
    inner = Region(target, budget, region.plain, region.levels, count, freed, policy)
    return [planner(Joint(body, argnums, outer.derivatives), inner) for body in step.bodies]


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
