"""Splits a forward pass where little is alive, as between the blocks of a network.

A minimum cut would rebuild a residual stream from all its terms, which are then alive together.
What crosses from one segment to the next is never repeated, so repeats stay short.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from jaxops._lean.graph.graph import Step, Value


class Segments:
    """A boundary is the number of steps before it.

    Args:
        activations: the values that count as alive. Masks and weights are cheap to make again.
        saved: what is saved if nothing costly is repeated.
        link_of: the link of each of the user's steps that is in a chain.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        activations: Collection[Value],
        saved: Collection[Value],
        link_of: Mapping[Step | None, int],
    ) -> None:
        last_read = {value: index for index, step in enumerate(steps) for value in step.inputs}
        spans = [
            (index, last_read.get(value, index), value.bytes)
            for index, step in enumerate(steps)
            for value in step.outputs
            if value in activations
        ]
        self._made, self._last_read, sizes = np.array(spans, np.int64).reshape(-1, 3).T
        self._end = len(steps)
        self._alive = self._sum_over_alive(sizes)
        saved_by = [sum(value.bytes for value in step.outputs if value in saved) for step in steps]
        self._saved_before = np.cumsum([0, *saved_by])

        def narrowest(before: int, after: int) -> int:
            places = range(after, before, -1)
            return min(places, key=lambda place: (self._alive[place], not saved_by[place - 1]))

        products = [index for index, step in enumerate(steps) if step.work.flops]
        gaps = [narrowest(*pair) for pair in itertools.pairwise(products)]
        counts = self._sum_over_alive(np.ones_like(sizes))[gaps]
        places = {p for i, p in enumerate(gaps) if counts[i] == counts[max(i - 1, 0) : i + 2].min()}
        links = [link_of.get(step.origin) for step in steps]
        places.update(p for p in range(1, self._end) if links[p - 1] != links[p])
        self.narrow = tuple(sorted(places))

    def coarse(self) -> list[tuple[int, ...]]:
        """The two sets of boundaries that promise least, if each segment is repeated whole."""
        limits = self._saved_before[-1] / 1.05 ** np.arange(100)
        splits = (self._split(limit, shrinks) for limit in limits for shrinks in (False, True))
        return sorted(dict.fromkeys(splits), key=self._peak)[:2]

    def crossing(self, boundaries: Sequence[int]) -> np.ndarray:
        """The positions of the steps whose results cross a boundary."""
        made, read = (
            np.searchsorted(boundaries, i, "right") for i in (self._made, self._last_read)
        )
        return self._made[made != read]

    def _sum_over_alive(self, amounts: np.ndarray) -> np.ndarray:
        changes = np.zeros(self._end + 1, np.int64)
        np.add.at(changes, self._made + 1, amounts)
        np.add.at(changes, self._last_read + 1, -amounts)
        return changes.cumsum()

    def _split(self, limit: float, shrinks: bool) -> tuple[int, ...]:
        """Segments that save up to ``limit`` bytes. If it shrinks, earlier boundaries count."""
        boundaries, before = [0], self._saved_before
        for place, following in itertools.pairwise([*self.narrow, self._end]):
            if before[following] - before[boundaries[-1]] > limit:
                boundaries.append(place)
                limit -= shrinks * self._alive[place]
        return tuple(boundaries[1:])

    def _peak(self, boundaries: tuple[int, ...]) -> int:
        ends = [0, *boundaries, self._end]
        return max(self._alive[ends[:-1]].cumsum() + np.diff(self._saved_before[ends]))
