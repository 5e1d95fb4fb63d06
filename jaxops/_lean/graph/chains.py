"""Finds long chains of steps with no product, as in an unrolled simulation, and cuts them up.

A link ends where little is alive, as between two steps of time. To make that state again is to run
the link again, which takes an allowance as a product does.
"""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from jaxops._lean.graph.graph import Graph, Step, Value
from jaxops._lean.graph.rules import Kind

Link = Sequence[Step]

# A chain saves so many times its largest residual. A norm, an activation and dropout do not.
_LONG = 12
# No narrower place is near a link's end: within residuals of so many times what is alive there.
_NEAR = 4
# What each step records stays alive, so a place may be this much wider than an earlier one.
_AS_NARROW = 1.25


def links(graph: Graph, residuals: Sequence[Value]) -> list[Link]:
    """``residuals`` are the values that JAX would save. Each comes from a step of ``graph``."""
    sizes: dict[Step | None, list[int]] = collections.defaultdict(list)
    for value in residuals:
        sizes[value.step and value.step.origin].append(value.bytes)
    found: list[Link] = []
    for steps in _between_products(graph.steps):
        saved = [sum(sizes[step]) for step in steps]
        largest = max((size for step in steps for size in sizes[step]), default=0)
        if sum(saved) >= _LONG * max(largest, 1):
            ends = [0, *_narrow_places(steps, saved), len(steps)]
            found += (steps[start:stop] for start, stop in itertools.pairwise(ends))
    return found


def _between_products(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """A loop, one of our ops or an unknown primitive ends a chain too."""
    runs = itertools.groupby(steps, lambda step: step.work.flops > 0 or step.kind is Kind.OPAQUE)
    return ([*run] for is_end, run in runs if not is_end)


def _narrow_places(steps: Sequence[Step], saved: Sequence[int]) -> Iterator[int]:
    """A place is the number of steps before it. Some residual is made between any two."""
    alive, saved_before = _alive_at_each_place(steps), np.cumsum([0, *saved])
    for _, alike in itertools.groupby(range(1, len(steps)), saved_before.__getitem__):
        place = min(alike, key=alive.__getitem__)
        reach = saved_before[place] + _NEAR * alive[place] * np.array([-1, 1])
        start, stop = np.searchsorted(saved_before, reach)
        # Hardly anything that the chain makes is alive at its two ends, so those are no rivals.
        near = alive[start : stop + 1]
        rivals = near[near > alive[place] / 16]
        if alive[place] <= _AS_NARROW * rivals.min(initial=alive[place]):
            yield place


def _alive_at_each_place(steps: Sequence[Step]) -> np.ndarray:
    """The bytes of the floats that these steps make before it and read after it."""
    last_read = {value: index for index, step in enumerate(steps) for value in step.inputs}
    changes = np.zeros(len(steps) + 1, np.int64)
    for index, step in enumerate(steps):
        for value in step.outputs:
            if value.has_dtype(jnp.inexact) and not is_view_of_input(value):
                changes[index + 1] += value.bytes
                changes[last_read.get(value, index) + 1] -= value.bytes
    return changes.cumsum()


def leaving(steps: Sequence[Step], link_of: Mapping[Step | None, int]) -> set[Value]:
    """The values that one link hands to a step outside it, in either pass."""
    return {
        value
        for step in steps
        for value in step.inputs
        if value.step is not None
        and link_of.get(value.step.origin) not in (None, link_of.get(step.origin))
        and not is_view_of_input(value)
    }


def is_view_of_input(value: Value) -> bool:
    """It takes no memory, as with the rows that a Python loop over an argument gives."""
    while (step := value.step) and step.kind is Kind.VIEW and len(step.inputs) == 1:
        value = step.inputs[0]
    return value.step is None
