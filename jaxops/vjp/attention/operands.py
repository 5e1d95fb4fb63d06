"""What attention is given, and which keys each query may see."""

import functools
import operator
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops._formula.stable_math import keep_where, zero_where


class Operands(NamedTuple):
    """``query``, ``key`` and ``value`` are ``(batch, length, heads, features)``.

    ``bias`` and ``mask`` have four axes, and broadcast to ``(batch, heads, queries, keys)``.
    """

    query: Array
    key: Array
    value: Array
    bias: Array | None = None
    mask: Array | None = None
    query_seq_lengths: Array | None = None
    key_value_seq_lengths: Array | None = None
    softcap: Array | float | None = None


class Window(NamedTuple):
    """Query ``i`` sees the keys from ``i - left`` to ``i + right``. None is no bound."""

    left: int | None = None
    right: int | None = None


class Settings(NamedTuple):
    scale: float
    window: Window
    block_size: int
    block_scores: int | None = None  # If set, heads go in parts that fill a block of this size.
    uses_cudnn: bool = False
    cudnn_is_named: bool = False  # The user asked for it, so it does not give way when sharded.
    averages_empty_rows: bool = False  # A row that sees no key gives the values' mean, as in Flax.
    returns_log_sum_exp: bool = False


class Attended(NamedTuple):
    """A weight is ``exp(score - peak) / total``. Those two are ``(batch, heads, queries)``.

    They stay apart, as a bias of -1e9 would round the total's logarithm away. A row that sees no
    key has a total of 0.
    """

    out: Array
    peak: Array
    total: Array

    @property
    def is_empty(self) -> Array:
        """Which queries see no key. It broadcasts against the queries."""
        return _is_empty(self.total)


def visibility(
    operands: Operands, window: Window, queries: Array, keys: Array, *others: Array | None
) -> Array | None:
    """Whether the query at each of these positions sees each of these keys, or None if all do.

    The result also meets the conditions in ``others``, and broadcasts like ``mask``.
    """
    queries, keys = queries[None, None, :, None], keys[None, None, None, :]
    conditions = [condition for condition in others if condition is not None]
    if window.left is not None:
        conditions.append(keys >= queries - window.left)
    if window.right is not None:
        conditions.append(keys <= queries + window.right)
    if operands.query_seq_lengths is not None:
        conditions.append(queries < operands.query_seq_lengths[:, None, None, None])
    if operands.key_value_seq_lengths is not None:
        conditions.append(keys < operands.key_value_seq_lengths[:, None, None, None])
    return functools.reduce(operator.and_, conditions) if conditions else None


def without_padding(array: Array, lengths: Array | None, start: Array | int = 0) -> Array:
    """Zeros past each example's length. A weight of 0 would not stop a NaN there."""
    if lengths is None:
        return array
    is_real = start + jnp.arange(array.shape[1], dtype=jnp.int32) < lengths[:, None]
    return keep_where(is_real[:, :, None, None], array)


def without_empty_rows(array: Array, total: Array) -> Array:
    """Zeros for each query that sees no key, in an array that is shaped like the queries."""
    return zero_where(_is_empty(total), array)


def _is_empty(total: Array) -> Array:
    return (total == 0).swapaxes(1, 2)[..., None]
