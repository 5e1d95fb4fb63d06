"""Attention that saves its operands, its output and two numbers per row."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops._base.checks import as_operand, check_known, check_real, reject
from jaxops._base.dtypes import cast, widen
from jaxops._base.options import parse_implementation, preferences
from jaxops._dispatch.backends import runs_on
from jaxops._dispatch.choice import Request
from jaxops._dispatch.devices import target_device
from jaxops._formula.fusion import Values
from jaxops.vjp.attention import blockwise, cudnn
from jaxops.vjp.attention.arguments import NAME, as_operands, as_window
from jaxops.vjp.attention.operands import Attended, Operands, Settings, Window
from jaxops.vjp.attention.shards import on_each_shard
from jaxops.vjp.core.apply import apply
from jaxops.vjp.core.call import Call
from jaxops.vjp.core.record import Draw, Math, Op, Residual, Saved, register
from jaxops.vjp.core.rule_context import standard_promotion

# A CPU's blocks should stay in its cache, and a GPU's should outweigh their launches.
_CPU_BLOCK, _GPU_BLOCK = 256, 512


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    softcap: ArrayLike | None = None,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``softmax(scale * query @ key.T + bias) @ value``, as ``jax.nn.dot_product_attention``.

    It holds one block of scores at a time, and skips the blocks that ``is_causal`` or a window
    hides. A query that sees no key gives zeros and a zero gradient.

    Residual: ``"input"``, which is the operands, the output and two numbers per query and head.

    Args:
        query: ``(batch, queries, heads, features)``. The batch axis may be left out.
        key: ``(batch, keys, key_heads, features)``, where ``key_heads`` divides ``heads``.
        value: like ``key``, with any number of features.
        bias: broadcasts to ``(batch, heads, queries, keys)``.
        mask: boolean, and broadcasts like ``bias``. True lets the query see the key.
        scale: ``features ** -0.5`` by default.
        is_causal: query ``i`` sees the keys up to ``i``.
        query_seq_lengths: per example, the number of queries that are not padding.
        key_value_seq_lengths: the same for keys and values.
        local_window_size: ``(left, right)``, or one number for both. Query ``i`` sees the keys
            from ``i - left`` to ``i + right``.
        softcap: each score becomes ``softcap * tanh(score / softcap)``, before bias and mask.
        implementation: ``"xla"`` is the blockwise form. ``"cudnn"`` insists on cuDNN's fused
            attention, which by default takes every call that it serves.

    >>> x = jnp.arange(3.0).reshape(3, 1, 1)
    >>> print(jaxops.dot_product_attention(0 * x, x, x, is_causal=True).ravel())
    [0.  0.5 1. ]
    """
    given: Any = query, key, value, bias, mask, query_seq_lengths, key_value_seq_lengths, softcap
    window = as_window(is_causal, local_window_size)
    return attend(Operands(*given), scale, window, residual, implementation)


@standard_promotion()
def attend(
    given: Operands,
    scale: Any,
    window: Window,
    residual: str | None,
    implementation: str | None,
    averages_empty_rows: bool = False,
    sum_dtype: DTypeLike | None = None,
) -> Array:
    """What the public function and the layers share."""
    _ATTENTION.check_choices(residual, implementation)
    operands, factor = _scaled(as_operands(given), scale)
    device = target_device(array for array in operands if isinstance(array, Array))
    settings = Settings(factor, window, _GPU_BLOCK if device.is_gpu else _CPU_BLOCK)
    settings = settings._replace(averages_empty_rows=averages_empty_rows, sum_dtype=sum_dtype)

    chosen = parse_implementation(implementation or preferences().implementation)
    is_named = chosen.backend == "cudnn"
    # Only lowering knows the platform for certain, so this rules out just an unsuitable GPU.
    is_suitable = runs_on("cudnn", device) or not device.is_gpu
    if is_suitable and chosen.backend != "xla" and not chosen.autodiff:
        if (reason := cudnn.obstacle(operands, window, device)) is None:
            settings = settings._replace(uses_cudnn=True, cudnn_is_named=is_named)
        elif implementation == "cudnn":
            Request(NAME, None, device, chosen).refuse(reason)

    def on_one_shard(operands: Operands) -> Array:
        if settings.uses_cudnn:
            operands = cudnn.with_mask_in_bias(operands, window)
        return apply(_ATTENTION, operands._asdict(), residual, implementation, settings=settings)

    out = on_each_shard(on_one_shard, operands)
    added_axes = 4 - jnp.ndim(as_operand(NAME, "query", given.query))
    return out.squeeze(tuple(range(added_axes))) if added_axes else out


def _scaled(operands: Operands, scale: Any) -> tuple[Operands, float]:
    """The scale as a number. One that is traced goes into the queries, and so gets its gradient."""
    if scale is None:
        return operands, 1 / math.sqrt(max(operands.query.shape[-1], 1))
    scale = as_operand(NAME, "scale", scale)
    check_real(NAME, "scale", jax.typeof(scale))
    if jnp.ndim(scale):
        reject(NAME, "scale", "a scalar", f"shape {jnp.shape(scale)}")
    check_known(NAME, "scale", scale, "finite", np.isfinite)
    if not isinstance(scale, jax.core.Tracer):
        return operands, float(scale)
    return operands._replace(query=cast(widen(operands.query) * scale, operands.query.dtype)), 1.0


def _attended(operands: Operands, settings: Settings) -> Attended:
    attended = (cudnn if settings.uses_cudnn else blockwise).forward(operands, settings)
    if not settings.averages_empty_rows:
        return attended
    group = operands.query.shape[2] // operands.key.shape[2]
    mean = widen(operands.value).mean(1, keepdims=True).repeat(group, 2)
    out = jnp.where(attended.is_empty, cast(mean, attended.out.dtype), attended.out)
    return attended._replace(out=out)


def _forward(settings: Settings, **operands: Any) -> Array:
    return _attended(Operands(**operands), settings).out


def _save(call: Call, settings: Settings, **operands: Any) -> Saved:
    out, peak, total = _attended(Operands(**operands), settings)
    return Saved(out, {**operands, "out": out}, {"peak": peak, "total": total})


def _backward(
    call: Call, g: Array, settings: Settings, out: Array, peak: Array, total: Array, **saved: Any
) -> Values:
    operands, attended = Operands(**saved), Attended(out, peak, total)
    backend = cudnn if settings.uses_cudnn else blockwise
    gradients = backend.backward(operands, settings, call.wanted, attended, g)
    if settings.averages_empty_rows and "value" in gradients:
        batch, length, heads, features = operands.value.shape
        g_mean = jnp.where(attended.is_empty, widen(g), 0).sum(1)
        group = g.shape[2] // heads
        gradients["value"] += g_mean.reshape(batch, 1, heads, group, features).sum(3) / length
    return gradients


def _stock(query: Array, key: Array, value: Array, softcap: Any = None, **options: Any) -> Array:
    if softcap is None:
        return jax.nn.dot_product_attention(query, key, value, **options)
    # The capped scores enter as a bias, beside scores of 0.
    keys = key.repeat(query.shape[2] // key.shape[2], 2)
    scores = jnp.einsum("btnh,bsnh->bnts", query, keys) * query.shape[-1] ** -0.5
    options["bias"] = softcap * jnp.tanh(scores / softcap) + options.get("bias", 0)
    return jax.nn.dot_product_attention(0 * query, key, value, **options)


# The heads stand for the features, so that the checks shard them.
_HEADS = Draw(("batch", 3, "features", 2), -1, 1)
_SHARED = Draw(("batch", 6, 2, 4), -1, 1)

_ATTENTION = register(
    Op(
        dot_product_attention,
        _forward,
        {"input": Residual(_save, _backward, recomputes=True)},
        lambda **_: None,  # The public function has checked, since it reshapes the operands.
        optional=Operands._fields[3:],
        has_cudnn=True,
        samples=[
            {"query": _HEADS, "key": _HEADS, "value": _HEADS, "is_causal": True},
            {
                "query": Draw(("batch", 5, 4, 4), -1, 1),
                "key": _SHARED,
                "value": _SHARED,
                "bias": Draw((4, 5, 6), -1, 1),
                "query_seq_lengths": Draw(("batch",), 2, 6, "int"),
                "key_value_seq_lengths": Draw(("batch",), 4, 7, "int"),
                "local_window_size": (2, 1),
                "softcap": Draw((), 0.5, 1),
            },
            {
                "query": _HEADS,
                "key": Draw(("batch", 16, "features", 2), -1, 1),
                "value": Draw(("batch", 16, "features", 2), -1, 1),
                "bias": Draw(("batch", "features", 1, 16), -1, 1),
                "mask": Draw(("batch", 1, 3, 16), kind="bool"),
                "scale": 0.9,
            },
        ],
        stock=_stock,
        math=Math(
            "p = softmax(scale * query @ key.T + bias); out = p @ value",
            "dbias = p * (g @ value.T - sum(g * out)); dquery = scale * dbias @ key; "
            "dkey = scale * dbias.T @ query; dvalue = p.T @ g",
        ),
    )
)
