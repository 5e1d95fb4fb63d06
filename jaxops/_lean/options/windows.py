"""Recognises a causal or a sliding mask, however it is spelled, without making it.

Such a mask depends only on the distance from the query to the key. So each array on the way to it
is worked out for each distance: it is ``slope * query + by_distance[key - query]``.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops._lean.graph.constants import ARITHMETIC, number
from jaxops._lean.graph.graph import Step, Value
from jaxops._lean.graph.rules import Kind
from jaxops.vjp.attention.operands import Window

QUERIES, KEYS = "queries", "keys"
Roles = Sequence[Hashable]  # For each axis, one of those two or anything else.
_DEPTH = 24
_LONGEST = 2**24  # A position is exact in float32 up to this.


class _Diagonals(NamedTuple):
    slope: int
    by_distance: np.ndarray


def window_of(
    mask: Value, roles: Roles, lengths: tuple[int, int], shows: Callable[[np.ndarray], Any]
) -> Window | None:
    """The keys that each query sees. ``shows`` tells which entries do, or gives None if unsure."""
    queries, keys = lengths
    if queries > keys or keys > _LONGEST:  # Each query must see its own position.
        return None
    distances = np.arange(1 - queries, keys)
    with np.errstate(all="ignore"):
        found = _diagonals(mask, roles, distances, _DEPTH)
    if found is None or found.slope or (visible := shows(found.by_distance)) is None:
        return None
    seen = distances[np.broadcast_to(visible, distances.shape)]
    if 0 not in seen or len(seen) != seen[-1] - seen[0] + 1:
        return None
    left, right = int(-seen[0]), int(seen[-1])
    return Window(None if left == queries - 1 else left, None if right == keys - 1 else right)


def _diagonals(value: Value, roles: Roles, distances: np.ndarray, depth: int) -> _Diagonals | None:
    if (constant := number(value)) is not None:
        return _Diagonals(0, np.asarray(constant).astype(value.aval.dtype))
    if (step := value.step) is None or not depth:
        return None
    if step.name == "iota":
        axis = step.params["dimension"]
        if value.shape[axis] == 1 or roles[axis] not in (QUERIES, KEYS) or not _is_wide(value):
            return None
        return _Diagonals(1, distances * (roles[axis] == KEYS))
    if step.kind > Kind.POINTWISE or not (step.name in ARITHMETIC or _only_moves(step)):
        return None
    *labels, own = step.rule.labels(step.equation)
    role_of = dict(zip(own, roles, strict=True))
    operands = []
    for operand, each in zip(step.inputs, labels, strict=True):
        found = _diagonals(operand, [*map(role_of.get, each)], distances, depth - 1)
        if found is None:
            return None
        operands.append(found)
    return operands[0] if _only_moves(step) else _applied(step, operands)


def _only_moves(step: Step) -> bool:
    if step.name == "reshape":
        before, after = ([n for n in v.shape if n > 1] for v in (*step.inputs, *step.outputs))
        return before == after and step.params["dimensions"] is None
    return step.name in ("broadcast_in_dim", "squeeze", "transpose")


def _applied(step: Step, operands: Sequence[_Diagonals]) -> _Diagonals | None:
    slopes, (result,) = [each.slope for each in operands], step.outputs
    table = ARITHMETIC[step.name](*(each.by_distance for each in operands))
    if not any(slopes):
        return _Diagonals(0, np.asarray(table).astype(result.aval.dtype))
    if step.rule.is_ordering or step.rule.is_exact:
        return _Diagonals(0, table) if slopes[0] == slopes[1] else None
    is_whole = all((each.by_distance % 1 == 0).all() for each in operands)
    if step.name in ("add", "sub", "neg", "convert_element_type") and _is_wide(result):
        is_small = is_whole and np.abs(table).max() < _LONGEST
        return _Diagonals(int(ARITHMETIC[step.name](*slopes)), table) if is_small else None
    return None


def _is_wide(value: Value) -> bool:
    """Whether it holds any position or distance exactly."""
    return value.aval.dtype.itemsize >= 4 and not value.has_dtype(jnp.unsignedinteger)
