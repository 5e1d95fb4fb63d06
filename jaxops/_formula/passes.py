"""Schedules a formula's graph as passes over a row."""

from collections.abc import Mapping
from typing import NamedTuple

from jaxops._formula.graph import REDUCTIONS, Node, ancestors


class Exponential(NamedTuple):
    """The term ``exp(exponent - shift)``, where ``shift`` follows from the maximum ``peak``."""

    exponent: Node
    shift: Node
    peak: Node


class Pass(NamedTuple):
    """One trip along a row.

    Attributes:
        reductions: the sums and maxima that it takes.
        online: the sums that it takes together with their maximum, rescaling them whenever that
            rises. This is from Milakov and Gimelshein, "Online normalizer calculation for softmax".
        writes: by output, the terms that it stores or adds to a column's sum.
    """

    reductions: tuple[Node, ...]
    online: Mapping[Node, Exponential]
    writes: Mapping[str, Node]

    def loads(self) -> list[Node]:
        """The inputs that it reads along the row."""
        terms = [
            *(node.operands[0] for node in (*self.reductions, *self.online)),
            *self.writes.values(),
        ]
        needed = ancestors(terms, stop=lambda node: not node.varies)
        return [node for node in needed if node.kind == "load" and node.varies]


def schedule(per_row: list[Node], writes: Mapping[str, Node], online: bool) -> list[Pass]:
    """The fewest passes that give the values ``per_row`` and do the ``writes``.

    Without ``online``, a sum waits for its maximum, which costs less for a row in registers.
    """
    nodes = ancestors([*per_row, *writes.values()])
    merged = {node: found for node in nodes if online and (found := _exponential(node))}
    known_after: dict[Node, int] = {}
    for node in nodes:
        passes = max((known_after[operand] for operand in node.operands), default=0)
        known_after[node] = passes + (node.kind in REDUCTIONS and node not in merged)
    writing = 1 + max((known_after[node] for node in writes.values()), default=-1)
    result = []
    for number in range(1, max([writing, *known_after.values()]) + 1):
        taken = [n for n in nodes if n.kind in REDUCTIONS and known_after[n] == number]
        result.append(
            Pass(
                tuple(node for node in taken if node not in merged),
                {node: merged[node] for node in taken if node in merged},
                writes if number == writing else {},
            )
        )
    return result


def _exponential(node: Node) -> Exponential | None:
    match node:
        case Node("row_sum", operands=[Node("exp", operands=[Node("sub", operands=[x, shift])])]):
            sources = [n for n in ancestors([shift]) if n.kind in REDUCTIONS]
            if not shift.varies and x.round == 0 and [n.kind for n in sources] == ["row_max"]:
                return Exponential(x, shift, sources[0])
    return None
