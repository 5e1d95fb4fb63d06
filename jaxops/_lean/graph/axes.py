"""How an axis passes through a primitive.

A rule labels each axis of the operands and then of the results, as ``einsum`` does. Axes with one
label are the same axis, so they are sharded and tiled alike.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from jaxops._base.shapes import Shape

Labels = list[Sequence[Hashable]]
AxisRule = Callable[[Any], Labels]


def shapes(equation: Any) -> list[Shape]:
    """Of the operands, and then of the results."""
    return [getattr(atom.aval, "shape", ()) for atom in (*equation.invars, *equation.outvars)]


def by_position(equation: Any) -> Labels:
    """An axis passes where it keeps its position and its size, as in elementwise work."""
    return [[*enumerate(shape)] for shape in shapes(equation)]


def reduction(equation: Any) -> Labels:
    axes = range(len(shapes(equation)[0]))
    return [axes, [axis for axis in axes if axis not in equation.params["axes"]]]


def squeeze(equation: Any) -> Labels:
    axes = range(len(shapes(equation)[0]))
    return [axes, [axis for axis in axes if axis not in equation.params["dimensions"]]]


def stack(equation: Any) -> Labels:
    axes = range(len(shapes(equation)[-1]))
    each = [axis for axis in axes if axis != equation.params["axis"]]
    return [*(each for _ in equation.invars), axes]


def unstack(equation: Any) -> Labels:
    axes = range(len(shapes(equation)[0]))
    each = [axis for axis in axes if axis != equation.params["axis"]]
    return [axes, *(each for _ in equation.outvars)]


def transpose(equation: Any) -> Labels:
    order = equation.params["permutation"]
    return [range(len(order)), order]


def broadcast(equation: Any) -> Labels:
    before, after = shapes(equation)
    return [
        [*zip(equation.params["broadcast_dimensions"], before, strict=True)],
        [*enumerate(after)],
    ]


def reshape(equation: Any) -> Labels:
    """Two axes start alike if as many elements come before each."""

    def labels(shape: Shape) -> list[Hashable]:
        return [(math.prod(shape[:axis]), size == 1) for axis, size in enumerate(shape)]

    return [*map(labels, shapes(equation))]


def product(equation: Any) -> Labels:
    """The result has the shared axes, then the other axes of each operand."""
    summed, shared = equation.params["dimension_numbers"]
    operands: Labels = []
    result: list[Hashable] = [("shared", number) for number in range(len(shared[0]))]
    for side, shape in enumerate(shapes(equation)[:2]):
        named: dict[int, Hashable] = {a: ("summed", n) for n, a in enumerate(summed[side])}
        named |= {axis: ("shared", number) for number, axis in enumerate(shared[side])}
        operands.append([named.get(axis, (side, axis)) for axis in range(len(shape))])
        result += [(side, axis) for axis in range(len(shape)) if axis not in named]
    return [*operands, result]


def ragged_product(equation: Any) -> Labels:
    """Only the rows that the groups divide are followed. The result lacks them if it sums them."""
    numbers = equation.params["ragged_dot_dimension_numbers"]
    (summed, shared), (rows,) = numbers.dot_dimension_numbers, numbers.lhs_ragged_dimensions
    labels: list[list[Hashable]] = [
        [(position, axis) for axis in range(len(shape))]
        for position, shape in enumerate(shapes(equation))
    ]
    if not shared[0]:
        labels[0][rows] = "rows"
        if rows in summed[0]:
            labels[1][summed[1][summed[0].index(rows)]] = "rows"
        else:
            labels[-1][rows - sum(axis < rows for axis in summed[0])] = "rows"
    return [*labels]


def convolution(equation: Any) -> Labels:
    def labels(order: Sequence[int], *names: str) -> list[Hashable]:
        named = dict(zip(order, names, strict=False))
        return [named.get(axis, (names, axis)) for axis in range(len(order))]

    image, kernel, result = equation.params["dimension_numbers"]
    return [
        labels(image, "batch", "in"),
        labels(kernel, "out", "in"),
        labels(result, "batch", "out"),
    ]


def gather(equation: Any) -> Labels:
    return _indexing(equation.params["dimension_numbers"], *shapes(equation))


def scatter(equation: Any) -> Labels:
    """It is a gather with its updates in the place of the result."""
    labels = _indexing(equation.params["dimension_numbers"], *shapes(equation)[:3])
    return [*labels, labels[0]]


def _indexing(numbers: Any, table: Shape, indices: Shape, slices: Shape) -> Labels:
    window, dropped, _, table_batch, index_batch = numbers
    of_indices = [("index", axis) for axis in range(len(indices))]
    batched = dict(zip(table_batch, (of_indices[axis] for axis in index_batch), strict=True))
    of_table = [batched.get(axis, (axis, size)) for axis, size in enumerate(table)]
    kept = (axis for axis in range(len(table)) if axis not in (*dropped, *table_batch))
    positions = itertools.count()
    of_slices = [
        (next(kept), size) if axis in window else of_indices[next(positions)]
        for axis, size in enumerate(slices)
    ]
    return [of_table, of_indices, of_slices]
