"""Attention and its gradients in float64 NumPy, from the whole matrix."""

import jax
import numpy as np
import pytest

from tests.helpers import matrix_cell
from tests.support.checks import ALL_CHECKS


def visible_keys(shape, mask=None, is_causal=False, local_window_size=None, **lengths):
    queries, keys = np.arange(shape[2])[:, None], np.arange(shape[3])
    visible = np.ones(shape, bool) & (True if mask is None else np.asarray(mask))
    if is_causal:
        visible &= keys <= queries
    if local_window_size is not None:
        left, right = np.broadcast_to(local_window_size, 2)
        visible &= (queries - left <= keys) & (keys <= queries + right)
    for name, positions in (("query_seq_lengths", queries), ("key_value_seq_lengths", keys)):
        if lengths.get(name) is not None:
            visible &= positions < np.reshape(lengths[name], (-1, 1, 1, 1))
    return visible


def closed_form(query, key, value, bias, g, softcap=None, **masks):
    """The output, then the gradients of the queries, keys, values and any bias."""
    query, key, value, g = (np.asarray(array, np.float64) for array in (query, key, value, g))
    group, scale = query.shape[2] // key.shape[2], query.shape[-1] ** -0.5
    keys, values = key.repeat(group, 2), value.repeat(group, 2)
    scores, slope = scale * np.einsum("btnh,bsnh->bnts", query, keys), 1
    if softcap is not None:
        scores, slope = softcap * np.tanh(scores / softcap), np.cosh(scores / softcap) ** -2
    scores = scores + (0 if bias is None else np.asarray(bias, np.float64))
    scores = np.where(visible_keys(scores.shape, **masks), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1)
    g_weights = np.einsum("btnh,bsnh->bnts", g, values)
    g_scores = weights * (g_weights - (weights * g_weights).sum(-1, keepdims=True))

    def of_shared(left, right):
        each = np.einsum("bnts,btnh->bsnh", left, right)
        return each.reshape(*key.shape[:3], group, right.shape[-1]).sum(3)

    results = (
        np.einsum("bnts,bsnh->btnh", weights, values),
        scale * np.einsum("bnts,bsnh->btnh", g_scores * slope, keys),
        scale * of_shared(g_scores * slope, query),
        of_shared(weights, g),
    )
    if bias is None:
        return results
    return *results, g_scores.sum(tuple(np.flatnonzero(np.equal(bias.shape, 1))), keepdims=True)


def both_passes(attention, query, key, value, bias, g, **options):
    """What ``closed_form`` returns, from ``attention``."""

    @jax.jit
    def run(operands, g):
        out, pullback = jax.vjp(lambda *operands: attention(*operands, **options), *operands)
        return out, *pullback(g)

    return run((query, key, value) if bias is None else (query, key, value, bias), g)


def draw(batch=2, queries=6, keys=6, heads=4, key_heads=2, features=8, dtype=np.float32):
    """Queries, keys, values, a bias and a cotangent."""
    random = np.random.default_rng(0)
    rows, columns = (batch, queries, heads, features), (batch, keys, key_heads, features)
    shapes = rows, columns, columns, (1, heads, queries, keys), rows
    return [random.normal(size=shape).astype(dtype) for shape in shapes]


def every_check(quick):
    """Parametrises ``check`` by those that attention passes. The short suite takes ``quick``."""
    names = [name for name in ALL_CHECKS if name != "explicit_feature_sharding"]
    return pytest.mark.parametrize("check", [matrix_cell(n, id=n, quick=n in quick) for n in names])
