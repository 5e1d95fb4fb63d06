"""Splits a loop into nested ones, for the least memory.

With one level, the forward pass keeps a state for each segment. The backward pass runs a segment
again to save its residuals, and then goes back through it. Each further level splits the segments
alike. For n steps, l levels keep about (l + 1) n^(1 / (l + 1)) arrays, and take l more passes.

Binomial schedules (Griewank and Walther, 2000) keep fewer for those passes, but their lengths vary.
A GPU must then ask the host after each step whether to go on.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

# XLA would inline a loop of one step, and then merge its repeats with the forward pass.
_SHORTEST_LOOP = 2
_LENGTHS_TO_TRY = 40


class Split(NamedTuple):
    """Nested loops of these lengths, from the outermost, and then a ``tail`` of ordinary steps.

    The tail takes up the remainder, so no step is padding. It is never run again. Nor is a single
    loop, which differs from the tail only in its plan or in having its stacks on the host.
    """

    lengths: tuple[int, ...]
    tail: int

    @property
    def nested(self) -> int:
        return math.prod(self.lengths)

    @property
    def states(self) -> int:
        return sum(self.lengths[:-1])

    @property
    def stacked(self) -> int:
        """The most steps whose residuals are in memory at once."""
        return max(self.lengths[-1], self.tail)

    @property
    def repeated(self) -> int:
        """How many steps run again, over all levels."""
        return self.nested * (len(self.lengths) - 1)


class Sizes(NamedTuple):
    """The bytes of a state and of one step's residuals. Outer loops stack so many ``copies``."""

    state: int
    residuals: int
    copies: int

    def held(self, split: Split) -> int:
        """The segments reuse the tail's memory.

        A quarter of that part counts even so, as it is held while the rest of the program runs.
        """
        outermost, *middle, innermost = split.lengths
        tail = split.tail * self.residuals
        segment = sum(middle) * self.state + innermost * self.residuals
        saved = self.copies * (outermost * self.state + tail)
        return saved + max(segment - tail, 0) + min(tail, segment) // 4


@functools.lru_cache(maxsize=256)
def best_split(
    length: int, levels: int, sizes: Sizes, most_nested: int, unroll: int, has_tail: bool
) -> Split | None:
    """With ``has_tail`` even a round length gets one, unless each segment is a single step."""
    found = []
    for inner in _inner_lengths(min(length, most_nested), levels, sizes, unroll):
        span = math.prod(inner)
        most = min(length, most_nested) // span
        for outermost in range(max(most - _SHORTEST_LOOP, _SHORTEST_LOOP), most + 1):
            tail = length - outermost * span
            if tail >= _SHORTEST_LOOP or (tail == 0 and (span == 1 or not has_tail)):
                found.append(Split((outermost, *inner), tail))
    return min(found, key=lambda split: (sizes.held(split), split.repeated), default=None)


def flat_split(length: int, span: int | None, most_turns: float) -> Split | None:
    """With as many turns as are allowed. Each is a segment of ``span`` steps, or else one step."""
    turns = int(min(length // (span or 1), most_turns))
    turns -= 0 < length - turns * (span or 1) < _SHORTEST_LOOP
    lengths = (turns,) if span is None else (turns, span)
    return Split(lengths, length - math.prod(lengths)) if turns >= _SHORTEST_LOOP else None


def _inner_lengths(
    length: int, levels: int, sizes: Sizes, unroll: int
) -> Iterator[tuple[int, ...]]:
    """Those near the ideal, at which each level holds as many bytes."""
    ratio = sizes.residuals / max(sizes.state, 1)
    states = (length * sizes.copies * ratio) ** (1 / (levels + 1))
    steps = min(states / ratio, length / _SHORTEST_LOOP)
    if steps < 1:
        states = (length * sizes.copies) ** (1 / levels)
    states = min(states, length ** (1 / max(levels - 1, 1)))
    count = _LENGTHS_TO_TRY // max(levels - 1, 1)
    around = _around(states, count, _SHORTEST_LOOP)
    # JAX copies the residuals of a loop that its unrolling does not divide.
    unit = unroll if unroll <= steps else 1
    for middle in itertools.combinations_with_replacement(around, levels - 1):
        yield from ((*middle, unit * each) for each in _around(steps / unit, count, 1))


def _around(ideal: float, count: int, least: int) -> range:
    start = max(round(ideal) - count // 2 - 1, least)
    return range(start, start + count + 3)
