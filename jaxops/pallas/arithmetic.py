"""Evaluates a formula's graph on the chunks of a tile, and reduces them along the rows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._formula.graph import Node, ancestors
from jaxops._formula.passes import Pass
from jaxops.pallas.tiles import Tile

Known = dict[Node, Array]
_KINDS: dict[str, Any] = {
    "row_sum": (jnp.add, jnp.sum, 0.0),
    "row_max": (jnp.maximum, jnp.max, -math.inf),
}


def can_approximate(nodes: Iterable[Node]) -> bool:
    """Whether the GPU's one-instruction functions are good to about 1e-6 for all ``nodes``.

    Mosaic has one switch for them all. Its tanh, sine and cosine are far coarser, and a logarithm
    near 1 has only an absolute bound, which is enough for that of a sum of exponentials. A
    quotient that is rounded to a whole number must be exact.
    """
    return not any(
        node.kind in ("tanh", "sin", "cos", "round") or (node.kind == "log" and not node.round)
        for node in nodes
    )


class Chunk(NamedTuple):
    known: Known  # This starts as the loads, and gains every value that is computed.
    overlap: int  # This many of its first columns belong to the chunk before.


@dataclass(frozen=True)
class Arithmetic:
    tile: Tile
    approximate: bool

    def evaluate(self, node: Node, known: Known) -> Array:
        """``node``, as a chunk or a value per row. Every step is added to ``known``."""
        for step in ancestors([node], stop=known.__contains__):
            if step not in known:
                known[step] = self._apply(step, [known[operand] for operand in step.operands])
        return known[node]

    def _apply(self, node: Node, operands: list[Array]) -> Array:
        tile = self.tile
        if node.kind == "constant":
            return jnp.full((), node.value, node.dtype)
        if (
            node.kind == "div"
            and node.varies
            and not node.operands[1].varies
            and node.operands[1].round
        ):
            return operands[0] * tile.spread(1 / operands[1])  # A row divides only once.
        rank = max((operand.ndim for operand in operands), default=0)
        if rank:
            operands = [*map(tile.spread if rank == len(tile.shape) else tile.per_row, operands)]
        return self._exp(*operands) if node.kind == "exp" else node.value(*operands)

    def _exp(self, x: Array) -> Array:
        return jnp.exp2(x * math.log2(math.e)) if self.approximate else jnp.exp(x)

    def term(self, node: Node, chunk: Chunk, identity: float) -> Array:
        """``node`` on a chunk, with ``identity`` where another chunk has counted it."""
        value = self.tile.spread(self.evaluate(node, chunk.known))
        if not chunk.overlap:
            return value
        return jnp.where(self.tile.index() < chunk.overlap, identity, value)

    def start(self, trip: Pass) -> Known:
        """A running total for each lane of a chunk, so that threads meet only once per pass."""
        return {
            node: self.tile.spread(jnp.full((), _KINDS[node.kind][2], node.dtype))
            for node in (*trip.reductions, *trip.online)
        }

    def accumulate(self, trip: Pass, totals: Known, chunks: Sequence[Chunk], rows: Known) -> Known:
        """``totals`` after ``chunks``. ``rows`` has the values per row that are known so far."""
        updated = dict(totals)
        for node in trip.reductions:
            combine, _, identity = _KINDS[node.kind]
            for chunk in chunks:
                updated[node] = combine(updated[node], self.term(node.operands[0], chunk, identity))
        for node, (exponent, shift, peak) in trip.online.items():
            before, now = (self.evaluate(shift, rows | {peak: t[peak]}) for t in (totals, updated))
            updated[node] *= self._exp(before - now)
            for chunk in chunks:
                updated[node] += self._exp(self.term(exponent, chunk, -math.inf) - now)
        return updated

    def finish(self, trip: Pass, totals: Known, rows: Known) -> Known:
        """The reductions of a pass, from the totals of its lanes."""
        found = {node: _KINDS[node.kind][1](totals[node], axis=-1) for node in trip.reductions}
        for node, (_, shift, peak) in trip.online.items():
            own, common = (self.evaluate(shift, rows | {peak: t[peak]}) for t in (totals, found))
            found[node] = (totals[node] * self._exp(own - self.tile.spread(common))).sum(-1)
        return found
