"""Finds the steps around a scan that could run beside it, on a few of its iterations at a time.

A scan's stacked operands and results are whole, however it is nested. But the projection before
a recurrent layer, the next such layer and the loss after it each read one time step at a time.
"""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxops._lean.graph.graph import Graph, Step, Value, operands_from_outside, readers
from jaxops._lean.graph.jaxprs import carries
from jaxops._lean.graph.rules import Kind, Total, iterations
from jaxops._lean.loops.custom_rules import way_with_rules
from jaxops._lean.tiles.spread import Spread, made_parts
from jaxops._lean.tiles.ways import Part, Place, Way, Ways

_LARGE = 1 / 8  # A step before the scan joins if it makes this share of the largest stack.


class Stream(NamedTuple):
    """A part of a graph with the time axis of the scan ``seed`` running through it.

    Attributes:
        hidden: the bytes of the stacks that are no longer whole, less those of its results.
    """

    seed: Step
    graph: Graph
    ways: Ways
    hidden: int


def stacks_of(scan: Step) -> list[Value]:
    carried = carries(scan)
    return [*scan.inputs[carried.stop :], *scan.outputs[len(carried) :]]


def stream_around(seed: Step, graph: Graph) -> Stream | None:
    """With the steps before the scan, unless one of those needs a total over all times."""
    ways = _follow_time(seed, graph)
    for steps in (graph.steps, graph.steps[graph.steps.index(seed) :]):
        if seed in (members := _in_one_loop(steps, ways)):
            members = _up_to_the_narrowest(members, graph)
            outputs = _leaving(members, graph)
            area = Graph(operands_from_outside(members), members, outputs)
            stacks = {value for step in members if step.name == "scan" for value in stacks_of(step)}
            inside = sum(value.bytes for value in stacks - {*area.inputs} if value.step)
            hidden = inside - sum(value.bytes for value in outputs)
            return Stream(seed, area, {step: ways[step] for step in members}, hidden)
    return None


def _follow_time(seed: Step, graph: Graph) -> Ways:
    def through(step: Step, value: Value, place: Place, length: int) -> Way | None:
        if step.name == "scan":
            runs_alike = step.params["reverse"] == seed.params["reverse"]
            is_along = runs_alike and iterations(step.equation) == length and place == Place(0)
            return _way_of_scan(step) if is_along and value in stacks_of(step) else None
        if step.kind is Kind.OPAQUE:
            return None
        if _picks_one_time(step, value, place, length):
            return Way((place,), (Total.SUM,))
        way = way_with_rules(step, value, place, length)
        # Any other total could be as large as a weight for each chunk, or split a tie differently.
        has_total = way is not None and not all(isinstance(p, Place) for p in way.outputs)
        return None if has_total and step.name != "reduce_sum" else way

    least = _LARGE * max(value.bytes for value in stacks_of(seed))
    length = iterations(seed.equation)
    spread = Spread(graph.steps, length, lambda value: value.bytes >= least, through=through)
    for value in stacks_of(seed):
        spread.follow(value, Place(0))
    return spread.ways


def _way_of_scan(scan: Step) -> Way | None:
    if scan.has_effects:  # Its effects would be interleaved with another scan's.
        return None

    def parts(values: Sequence[Value], whole: int) -> tuple[Part, ...]:
        return (None,) * whole + (Place(0),) * (len(values) - whole)

    return Way(parts(scan.inputs, carries(scan).stop), parts(scan.outputs, len(carries(scan))))


def _picks_one_time(step: Step, value: Value, place: Place, length: int) -> bool:
    """As ``outputs[:, -1]`` does. That is a sum in which all other times count as 0."""
    if step.name != "slice" or value is not step.inputs[0] or not value.has_dtype(jnp.floating):
        return False
    return value.shape[place.axis] == length and step.outputs[0].shape[place.axis] == 1


def _in_one_loop(steps: Sequence[Step], ways: Ways) -> list[Step]:
    """Those that wait for nothing that is known only after the loop."""
    members: list[Step] = []
    inside: dict[Value, Part] = {}
    after: set[Value] = set()
    for step in steps:
        way = ways.get(step)
        pairs = zip(step.inputs, way.inputs, strict=True) if way else ()
        agrees = all(inside.get(value, part) == part for value, part in pairs)
        if way and agrees and after.isdisjoint(step.inputs):
            members.append(step)
            made = made_parts({step: way})
            inside |= made
            after.update(value for value, part in made.items() if not isinstance(part, Place))
        elif any(value in inside or value in after for value in step.inputs):
            after.update(step.outputs)
    return members


def _up_to_the_narrowest(members: list[Step], graph: Graph) -> list[Step]:
    """After the last scan, it ends where the fewest bytes leave it."""
    unread = collections.Counter(graph.outputs)
    unread.update({value: len(steps) for value, steps in readers(graph.steps).items()})
    made: set[Value] = set()
    leaving, least, count = 0, math.inf, 0
    for position, step in enumerate(members, 1):
        read = made.intersection(step.inputs)
        unread.subtract(read)
        leaving -= sum(value.bytes for value in read if not unread[value])
        leaving += sum(value.bytes for value in step.outputs if unread[value])
        made.update(step.outputs)
        if step.name == "scan" or leaving < least:
            least, count = leaving, position
    return members[:count]


def _leaving(members: Sequence[Step], graph: Graph) -> list[Value]:
    inside = set(members)
    read = {value for step in graph.steps if step not in inside for value in step.inputs}
    read.update(graph.outputs)
    return [value for step in members for value in step.outputs if value in read]
