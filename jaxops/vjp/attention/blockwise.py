"""Attention in XLA, a block of scores at a time.

The method is that of Rabe and Staats, "Self-attention Does Not Need O(n²) Memory", and of Dao et
al., "FlashAttention". In the subscripts, ``k`` counts key heads, ``g`` the query heads that share
one, ``t`` queries, ``s`` keys and ``h`` features.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.dtypes import cast, compute_dtype
from jaxops._base.shapes import Shape, sum_to_shape
from jaxops._base.sharding import vary_over, varying_axes
from jaxops._formula.stable_math import nonzero, select, soft_cap, soft_cap_slopes
from jaxops.vjp.attention.blocks import Span, fold
from jaxops.vjp.attention.operands import (
    Attended,
    Operands,
    Settings,
    visibility,
    without_empty_rows,
    without_padding,
)


class _Block(NamedTuple):
    key: Array
    value: Array
    uncapped: Array
    scores: Array  # A key that is not visible has -inf.


def forward(operands: Operands, settings: Settings) -> Attended:
    query, key, value, *_ = operands
    batch, length, heads, _ = query.shape
    wide, rows = compute_dtype(query.dtype), (batch, *_head_groups(operands), length)

    def step(carry: Attended, queries: Span, keys: Span) -> Attended:
        part = without_padding(queries.of(query, 1), operands.query_seq_lengths, queries.start)
        block = _block(operands, settings, _grouped(part, operands), queries, keys)
        out, peak, total = (queries.of(array, 3) for array in carry)
        # The peak is only a shift that cancels, so it carries no gradient.
        new_peak = jnp.maximum(peak, lax.stop_gradient(block.scores).max(-1))
        weights, decay = jnp.exp(block.scores - new_peak[..., None]), jnp.exp(peak - new_peak)
        out = out * decay[..., None] + _product("bkgts,bksh->bkgth", weights, block.value)
        parts = out, new_peak, total * decay + weights.sum(-1)
        return Attended(*(queries.replace(*pair, 3) for pair in zip(carry, parts, strict=True)))

    # The peak starts finite, so that a row of -inf gives weights of 0 and not NaN.
    lowest = zeros(operands, rows) + jnp.finfo(wide).min
    start = Attended(zeros(operands, (*rows, value.shape[-1])), lowest, zeros(operands, rows))
    lengths = length, key.shape[1]
    out, peak, total = fold(step, start, lengths, settings.window, settings.block_size)
    out = _ungrouped(cast(out / nonzero(total)[..., None], query.dtype))
    return Attended(out, peak.reshape(batch, heads, length), total.reshape(batch, heads, length))


def backward(
    operands: Operands, settings: Settings, wanted: Sequence[str], attended: Attended, g: Array
) -> dict[str, Array]:
    """The ``wanted`` gradients, each in its operand's dtype. Each block's scores are made again."""
    query, key, value, bias, *_, softcap = operands
    batch, length, *_ = query.shape
    wide, rows = compute_dtype(query.dtype), (batch, *_head_groups(operands), length)
    query, g = (_grouped(without_empty_rows(a, attended.total), operands) for a in (query, g))
    peak = attended.peak.reshape(*rows, 1)
    log_total = jnp.log(nonzero(attended.total)).reshape(*rows, 1)
    # This is each row's mean, under its weights, of the weights' cotangent.
    mean = (cast(g, wide) * _grouped(attended.out, operands)).sum(-1, keepdims=True)

    def step(sums: dict[str, Array], queries: Span, keys: Span) -> dict[str, Array]:
        query_part, g_part = queries.of(query, 3), queries.of(g, 3)
        block = _block(operands, settings, query_part, queries, keys)
        weights = jnp.exp(block.scores - queries.of(peak, 3) - queries.of(log_total, 3))
        g_weights = _product("bkgth,bksh->bkgts", g_part, block.value)
        g_scores, sums = weights * (g_weights - queries.of(mean, 3)), dict(sums)
        if "bias" in sums:
            sums["bias"] = _add_to_block(sums["bias"], _merge_heads(g_scores), queries, keys)
        if softcap is not None:
            of_scores, of_cap = soft_cap_slopes(block.uncapped, cast(softcap, wide))
            if "softcap" in sums:
                sums["softcap"] += (g_scores * of_cap).sum()
            g_scores *= of_scores
        if "query" in sums:
            term = _product("bkgts,bksh->bkgth", g_scores, block.key)
            sums["query"] = queries.add(sums["query"], term, 3)
        if "key" in sums:
            term = _product("bkgth,bkgts->bkhs", query_part, g_scores)
            sums["key"] = keys.add(sums["key"], term, 3)
        if "value" in sums:
            term = _product("bkgth,bkgts->bkhs", g_part, weights)
            sums["value"] = keys.add(sums["value"], term, 3)
        return sums

    shapes = {
        "query": query.shape,
        # With the keys last, a product transposes its small operand and not the scores.
        "key": jnp.moveaxis(key, 1, 3).shape,
        "value": jnp.moveaxis(value, 1, 3).shape,
        "bias": () if bias is None else bias.shape,
        "softcap": (),
    }
    start = {name: zeros(operands, shapes[name], g) for name in wanted}
    sums = fold(step, start, (length, key.shape[1]), settings.window, settings.block_size)
    finishes: dict[str, Any] = {
        "query": lambda total: _ungrouped(total * settings.scale),
        "key": lambda total: jnp.moveaxis(total, 3, 1) * settings.scale,
        "value": lambda total: jnp.moveaxis(total, 3, 1),
    }
    return {
        name: cast(finishes.get(name, jnp.asarray)(total), getattr(operands, name).dtype)
        for name, total in sums.items()
    }


def _block(
    operands: Operands, settings: Settings, query: Array, queries: Span, keys: Span
) -> _Block:
    key, value = (
        without_padding(keys.of(a, 1), operands.key_value_seq_lengths, keys.start).swapaxes(1, 2)
        for a in (operands.key, operands.value)
    )
    bias, mask = (
        None if array is None else _read_block(array, queries, keys)
        for array in (operands.bias, operands.mask)
    )
    # Scaling the queries saves a pass over the scores, but in 16 bits it would round them again.
    before, after = (settings.scale, 1) if query.dtype.itemsize > 2 else (1, settings.scale)
    uncapped = scores = _product("bkgth,bksh->bkgts", query * before, key) * after
    if operands.softcap is not None:
        scores = soft_cap(scores, cast(operands.softcap, scores.dtype))
    if bias is not None:
        scores += _split_heads(cast(bias, scores.dtype), operands)
    is_new_query = None if queries.is_new is None else queries.is_new[None, None, :, None]
    is_new_key = None if keys.is_new is None else keys.is_new[None, None, None, :]
    visible = visibility(
        operands, settings.window, queries.positions, keys.positions, mask, is_new_query, is_new_key
    )
    if visible is not None:
        scores = select(_split_heads(visible, operands), scores, -jnp.inf)
    return _Block(key, value, uncapped, scores)


def _corner(array: Array, queries: Span, keys: Span) -> tuple[list[Any], Shape]:
    """Where a block starts in an array that broadcasts to the scores, and its shape there."""
    spans = zip((queries, keys), array.shape[2:], strict=True)
    starts, sizes = zip(*((0, 1) if n == 1 else span[:2] for span, n in spans), strict=True)
    return [jnp.int32(start) for start in (0, 0, *starts)], (*array.shape[:2], *sizes)


def _read_block(array: Array, queries: Span, keys: Span) -> Array:
    return lax.dynamic_slice(array, *_corner(array, queries, keys), allow_negative_indices=False)


def _add_to_block(array: Array, term: Array, queries: Span, keys: Span) -> Array:
    starts, shape = _corner(array, queries, keys)
    block = _read_block(array, queries, keys) + sum_to_shape(term, shape)
    return lax.dynamic_update_slice(array, block, starts, allow_negative_indices=False)


def _product(subscripts: str, left: Array, right: Array) -> Array:
    """Of factors in the narrower of their dtypes, summed in float32 or wider."""
    narrow = min(left.dtype, right.dtype, key=lambda dtype: dtype.itemsize)
    left, right = cast(left, narrow), cast(right, narrow)
    return jnp.einsum(subscripts, left, right, preferred_element_type=compute_dtype(narrow))


def _head_groups(operands: Operands) -> tuple[int, int]:
    heads = operands.key.shape[2]
    return heads, operands.query.shape[2] // heads


def _split_heads(array: Array, operands: Operands) -> Array:
    groups = (1, 1) if array.shape[1] == 1 else _head_groups(operands)
    return array.reshape(array.shape[0], *groups, *array.shape[2:])


def _merge_heads(array: Array) -> Array:
    return lax.collapse(array, 1, 3)


def _grouped(array: Array, operands: Operands) -> Array:
    return _split_heads(array.swapaxes(1, 2), operands)


def _ungrouped(array: Array) -> Array:
    return _merge_heads(array).swapaxes(1, 2)


def zeros(operands: Operands, shape: Shape, *others: Array) -> Array:
    """They depend on the queries, or a ``scan`` around this call would store them outside it."""
    query = lax.stop_gradient(operands.query)
    zero = query[..., :0].sum(dtype=compute_dtype(query.dtype))
    varying = varying_axes(jax.tree.leaves((operands, others)))
    return jnp.broadcast_to(vary_over(zero, varying), shape)
