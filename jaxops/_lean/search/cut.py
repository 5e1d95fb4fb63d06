"""The cheapest way to give the backward pass what it reads, as a minimum cut.

Saving a value costs its bytes, and repeating a step costs the bytes that its work is worth. The
idea is that of Horace He and Shangdi Yu's min-cut rematerialisation in PyTorch (MLSys 2023).
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from jaxops._lean.graph.graph import Step, Value

_SOURCE, _SINK = 0, 1
# SciPy takes 32-bit capacities, so all the values together are scaled to a quarter of this.
_INFINITE = 2**30


class Network:
    """On the sink's side of the cut, a step is repeated and a value is needed.

    Args:
        prices: of saving each value. One that is absent is free.
        read: the values that the backward pass reads.
    """

    def __init__(
        self, steps: Sequence[Step], prices: Mapping[Value, float], read: Sequence[Value]
    ) -> None:
        self._steps = steps
        self._unit = max(4 * sum(prices.values()) / _INFINITE, 2**-10)
        nodes = {node: number for number, node in enumerate([*steps, *prices], 2)}
        edges = {(nodes.get(v.step, _SOURCE), nodes[v]): price for v, price in prices.items()}
        edges |= {(nodes[v], nodes[s]): np.inf for s in steps for v in s.inputs if v in prices}
        edges |= {(nodes[value], _SINK): np.inf for value in read if value in prices}
        ends = [*edges, *((_SOURCE, nodes[step]) for step in steps)]
        self._ends = tuple(np.array(ends, np.int32).reshape(-1, 2).T)
        self._prices, self._count = [*edges.values()], len(nodes) + 2

    def repeated(self, costs: np.ndarray) -> frozenset[Step]:
        """The steps to repeat, given the cost of repeating each."""
        capacities = np.ceil(np.concatenate([self._prices, costs]) / self._unit).clip(1, _INFINITE)
        network = csr_array((capacities.astype(np.int32), self._ends), (self._count,) * 2)
        slack = network - maximum_flow(network, _SOURCE, _SINK).flow
        slack.eliminate_zeros()
        reached = breadth_first_order(slack.T.tocsr(), _SINK, return_predecessors=False)
        return frozenset(self._steps[n - 2] for n in reached if 2 <= n < len(self._steps) + 2)
