"""Runs a ``jax.custom_jvp``, such as ``relu``, on a chunk of time.

Its function and its rule were traced for whole arrays. If neither mixes times, each is run on
the chunk as any other steps are, and together they make a new ``custom_jvp``.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxops._base.compat import SCAN_KEEPS_CUSTOM_JVP
from jaxops._lean.graph.graph import Graph, Step, Value
from jaxops._lean.graph.jaxprs import bind, traced
from jaxops._lean.tiles.spread import body_ways
from jaxops._lean.tiles.steps import Held, read, run_step, run_steps
from jaxops._lean.tiles.tile import Tile
from jaxops._lean.tiles.ways import Part, Place, Way, Ways, way_through

# A rule usually calls its own function, so there is no last derivative to check.
_ORDERS_CHECKED = 2


def way_with_rules(
    step: Step, value: Value, place: Place, length: int, orders: int = _ORDERS_CHECKED
) -> Way | None:
    """As ``way_through``, and through a rule whose first ``orders`` derivatives go that way too."""
    if step.name != "custom_jvp_call":
        return way_through(step, value, place, length)
    if not SCAN_KEEPS_CUSTOM_JVP:
        return None
    values, count = (*step.inputs, *step.outputs), len(step.inputs)
    through = functools.partial(way_with_rules, orders=0)  # The rule stands for those inside.
    found = body_ways(step.bodies[0], {values.index(value): place}, length, through)
    if found is None or step.has_effects:
        return None
    parts = tuple(found[1].get(position) for position in range(len(values)))
    way = Way(parts[:count], parts[count:])
    are_rows = all(isinstance(part, Place) for part in way.outputs)
    if not are_rows or not all(each.has_dtype(jnp.inexact) for each in step.outputs):
        return None
    return way if not orders or _rule_goes_the_same_way(step, way, length, orders) else None


def _rule_goes_the_same_way(step: Step, way: Way, length: int, orders: int) -> bool:
    try:
        rule = _rule(step, way, _float_positions(step))
    except Exception:  # A user's rule may refuse a derivative that their program never takes.
        return False
    return _ways_within(*rule, length, orders - 1) is not None


def _float_positions(step: Step) -> list[int]:
    return [index for index, each in enumerate(step.inputs) if each.has_dtype(jnp.inexact)]


def _rule(step: Step, way: Way, argnums: Sequence[int]) -> tuple[Graph, Way]:
    """It takes the operands and then some tangents, and gives the results and then theirs."""
    count = len(step.inputs)

    def with_tangents(*arrays: Any) -> list[Any]:
        def function(*differentiated: Any) -> list[Any]:
            given = dict(zip(argnums, differentiated, strict=True))
            return [*bind(step, *(given.get(*pair) for pair in enumerate(arrays[:count])))]

        results, tangents = jax.jvp(function, tuple(arrays[i] for i in argnums), arrays[count:])
        return [*results, *tangents]

    tangents = (Value.of(step.inputs[index].aval.to_tangent_aval()) for index in argnums)
    parts = *way.inputs, *(way.inputs[index] for index in argnums)
    return traced(with_tangents, [*step.inputs, *tangents]), Way(parts, way.outputs * 2)


def _ways_within(graph: Graph, way: Way, length: int, orders: int) -> Ways | None:
    """Those of its steps, if it reads and makes just these parts."""
    ends: dict[int, Part] = {i: p for i, p in enumerate((*way.inputs, *way.outputs)) if p}
    found = body_ways(graph, ends, length, functools.partial(way_with_rules, orders=orders))
    has_effects = any(step.has_effects for step in graph.steps)
    return found[0] if found and found[1] == ends and not has_effects else None


def run_with_rules(step: Step, way: Way, tile: Tile, operands: Sequence[Any]) -> Sequence[Any]:
    """As ``run_step``, for a way from ``way_with_rules``."""
    if step.name != "custom_jvp_call" or not any(way.outputs):
        return run_step(step, way, tile, operands)
    length, size = tile.length, tile.size

    # The rule is traced later, so the chunk's start must be an operand and not a closed-over value.
    def run(graph: Graph, ends: Way, start: Any, *arrays: Any) -> list[Any]:
        if (ways := _ways_within(graph, ends, length, 0)) is None:
            raise NotImplementedError(
                "jaxops.lean: this derivative of a jax.custom_jvp mixes the steps of a long scan, "
                "which runs in chunks. Use recompute=0."
            )
        chunk = Tile(length, start, size)
        held: Held = dict(zip(zip(graph.inputs, ends.inputs, strict=True), arrays, strict=True))
        run_steps(graph.steps, ways, chunk, held, run_with_rules)
        return [read(held, *pair, chunk) for pair in zip(graph.outputs, ends.outputs, strict=True)]

    @jax.custom_jvp
    def on_a_chunk(start: Any, arrays: Any) -> list[Any]:
        return run(step.bodies[0], way, start, *arrays)

    def derivative(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        (start, arrays), (_, given) = primals, tangents
        argnums = [i for i in _float_positions(step) if not isinstance(given[i], SymbolicZero)]
        results = run(*_rule(step, way, argnums), start, *arrays, *(given[i] for i in argnums))
        return results[: len(step.outputs)], results[len(step.outputs) :]

    on_a_chunk.defjvp(derivative, symbolic_zeros=True)
    return on_a_chunk(tile.start, [*operands])
