"""Offers a scan in nested loops to the search, for each plan of its body and each depth."""

import functools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import jax

from jaxops._base import compat
from jaxops._lean.graph.graph import Operation, Step, Value, readers
from jaxops._lean.graph.jaxprs import evaluate
from jaxops._lean.graph.joint import Joint
from jaxops._lean.graph.rules import Kind, Rule, iterations, product_flops
from jaxops._lean.graph.work import Work, total
from jaxops._lean.loops.derivative import NestedScan
from jaxops._lean.loops.iteration import Iteration
from jaxops._lean.loops.nest import unrolling
from jaxops._lean.loops.split import Sizes, Split, best_split
from jaxops._lean.plan import NEARLY_WHOLE, PASSES_IN_A_STEP, Option, Plan, Region

NAME = "nested loops"
# With fewer steps it is more likely a model's layers, and nesting divides its memory by under 4.
_LONG = 64


@dataclass(frozen=True, eq=False, kw_only=True)
class LoopOption(Option):
    """``state`` is what it keeps. It spends ``uncharged_flops`` beyond its ``work``."""

    split: Split
    state: Sequence[Value]
    uncharged_flops: float


def loop_options(
    loop: Step, plans: Sequence[Plan], outer: Joint, region: Region, alike: Hashable
) -> Iterator[LoopOption]:
    """``plans`` are the frontier of its body."""
    if region.budget is None or not _can_run_again(loop, plans[0].joint, region):
        return
    length, source = iterations(loop.equation), loop.operation.source
    differentiable = [i for i, value in enumerate(loop.outputs) if value in outer.with_tangents]
    wanted = {*outer.graph.outputs, *readers(outer.graph.steps)}
    read = tuple(i for i, value in enumerate(loop.outputs) if value in wanted)
    highest_price = _highest_price(loop, outer)
    for plan in plans:
        iteration = Iteration(loop, plan)
        state, stacked = iteration.whole.state, iteration.whole.stacked
        sizes = Sizes(_bytes(state), _bytes(stacked), max(region.iterations, 1))
        if not sizes.residuals:
            continue
        real, left = _work_of_a_step(iteration), region.budget - plan.work * length
        charged = real.at_most(highest_price)
        for split in _splits(loop, sizes, left.pays_for(charged), region.levels):
            again = (charged * split.repeated).at_most(left)
            freed = length * sizes.residuals - sizes.held(split) / sizes.copies
            if freed <= 0:
                continue
            signature = plan, split, read, *differentiable
            operation = Operation(NAME, Rule(), Kind.OPAQUE, signature=signature, source=source)
            yield LoopOption(
                Step(operation, loop.inputs, loop.outputs),
                NestedScan(iteration, split, differentiable, read).function,
                NAME,
                plan.work * length + again,
                plans[0].score - plan.score + freed,
                alike,
                frozenset([loop]),
                (plan,),
                split=split,
                state=state,
                uncharged_flops=real.flops * split.repeated - again.flops,
            )


def _splits(loop: Step, sizes: Sizes, affordable: float, deepest: int) -> Iterator[Split]:
    """The best for each depth. Only so many steps may run again, so the rest are the tail."""
    length, unroll = iterations(loop.equation), unrolling(loop.params)
    # A long loop always has a tail, so that the program is the same for every length.
    is_long = length >= _LONG
    for levels in range(1, min(deepest, length.bit_length() // 2) + 1):
        is_whole = affordable >= (NEARLY_WHOLE if is_long else 1) * levels * length
        most = length if is_whole else int(affordable // levels)
        if split := best_split(length, levels, sizes, most, unroll, has_tail=is_long):
            yield split


def _can_run_again(loop: Step, body: Joint, region: Region) -> bool:
    if loop.name != "scan" or region.is_saved_by_policy(loop):
        return False
    # Layers would communicate again for a small gain, so they need more than one pass's allowance.
    if region.target.mesh.size > 1 and _steps_in(loop) < _LONG and region.levels < 2:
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


def _steps_in(step: Step) -> int:
    """The length of a loop, times that of the longest inside it."""
    inner = (_steps_in(each) for body in step.bodies for each in body.steps)
    return iterations(step.equation) * max(inner, default=1)


def _work_of_a_step(iteration: Iteration) -> Work:
    """A loop over tiles may also form gradients, which are dead code unless it saves them."""
    forward = iteration.forward
    types = (value.aval for value in forward.inputs)
    program = jax.make_jaxpr(functools.partial(evaluate, forward))(*types)
    traffic = total(step.work for step in iteration.loop.bodies[0].steps).traffic
    return Work(product_flops(compat.without_dead_code(program)), traffic)


def _highest_price(loop: Step, outer: Joint) -> Work:
    """A long loop's step costs at most a third of both passes' FLOPs, even with frozen weights.

    Otherwise a part of it could not run again, and that part's memory would grow with the length.
    """
    if _steps_in(loop) < _LONG:
        return Work(math.inf, math.inf)
    both = (s for s in (*outer.forward.steps, *outer.whole_backward.steps) if s.origin is loop)
    third = sum(each.flops for each in both) // (PASSES_IN_A_STEP * iterations(loop.equation))
    return Work(third, math.inf)


def _bytes(values: Sequence[Value]) -> int:
    return sum(value.bytes for value in values)
