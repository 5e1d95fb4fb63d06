"""Attention that saves its operands, its output and two numbers per row."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._base.checks import as_operand, check_known, check_real, reject
from jaxops._base.dtypes import cast, standard_promotion, widen
from jaxops._base.options import check_choice, parse_implementation, preferences
from jaxops._base.sharding import is_partitioned, mesh_of
from jaxops._dispatch.backends import runs_on
from jaxops._dispatch.choice import Request
from jaxops._dispatch.devices import Device, target_device
from jaxops._formula.fusion import Values
from jaxops._formula.stable_math import nonzero
from jaxops.vjp.attention import by_heads, cudnn, cudnn_trial
from jaxops.vjp.attention.arguments import NAME, as_operands, as_window
from jaxops.vjp.attention.operands import Attended, Operands, Settings, Window
from jaxops.vjp.attention.shards import on_each_shard
from jaxops.vjp.core.apply import apply
from jaxops.vjp.core.call import Call
from jaxops.vjp.core.record import Draw, Math, Op, Residual, Saved, register

# A CPU's blocks should stay in its cache, and a GPU's should outweigh their launches.
_CPU_BLOCK, _GPU_BLOCK, _SMALLEST_BLOCK = 256, 512, 128
_CPU_SCORES, _GPU_SCORES = 2**20, 2**24
_EMPTY_ROW = -0.7 * float(np.finfo(np.float32).max)  # JAX gives a hidden key this score.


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
    return_residual: bool = False,
    residual: str | None = None,
    implementation: str | None = None,
) -> Any:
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
        return_residual: also return each row's log-sum-exp, ``(batch, queries, heads)``. As in
            ``jax.nn``, it has no gradient, and is -2.4e38 for a query that sees no key.
        implementation: ``"xla"`` is the blockwise form. ``"cudnn"`` insists on cuDNN's fused
            attention, which by default takes the calls that it serves with no bias or mask.

    >>> x = jnp.arange(3.0).reshape(3, 1, 1)
    >>> print(jaxops.dot_product_attention(0 * x, x, x, is_causal=True).ravel())
    [0.  0.5 1. ]
    """
    given: Any = query, key, value, bias, mask, query_seq_lengths, key_value_seq_lengths, softcap
    window = as_window(is_causal, local_window_size)
    check_choice(NAME, "return_residual", return_residual, (False, True))
    options: Any = {"returns_log_sum_exp": bool(return_residual)}
    return attend(Operands(*given), scale, window, residual, implementation, **options)


@standard_promotion()
def attend(
    given: Operands,
    scale: Any,
    window: Window,
    residual: str | None,
    implementation: str | None,
    **options: Any,
) -> Any:
    """What the public function and the layers share. ``options`` are fields of ``Settings``."""
    _ATTENTION.check_choices(residual, implementation)
    operands, factor = _scaled(as_operands(given), scale)
    device = target_device(array for array in operands if isinstance(array, Array))
    block_size = _GPU_BLOCK if device.is_gpu else _CPU_BLOCK
    settings = Settings(factor, window, block_size, **options)
    chosen = parse_implementation(implementation or preferences().implementation)
    request = Request(NAME, None, device, chosen, required=implementation == "cudnn")
    if _takes_cudnn(request, operands, settings):
        settings = settings._replace(uses_cudnn=True, cudnn_is_named=chosen.backend == "cudnn")

    def on_one_shard(operands: Operands) -> Any:
        limited = _with_limit_on_scores(settings, device, operands)
        return apply(_ATTENTION, operands._asdict(), residual, implementation, settings=limited)

    results = on_each_shard(on_one_shard, operands)
    if added_axes := 4 - jnp.ndim(as_operand(NAME, "query", given.query)):
        results = jax.tree.map(lambda array: array.squeeze(tuple(range(added_axes))), results)
    if not settings.returns_log_sum_exp:
        return results
    return results[0], lax.stop_gradient(results[1].squeeze(-1))


def _with_limit_on_scores(settings: Settings, device: Device, operands: Operands) -> Settings:
    """Where devices may share the heads, a loop would gather those, so the block shrinks."""
    scores, mesh = _GPU_SCORES if device.is_gpu else _CPU_SCORES, mesh_of(operands[:3])
    if not is_partitioned(mesh):
        return settings._replace(block_scores=scores)
    (batch, _, heads, _), side = operands.query.shape, settings.block_size
    if not jax.export.is_symbolic_dim(batch * heads):
        devices = math.prod(n for name, n in mesh.shape.items() if name not in mesh.manual_axes)
        while side > _SMALLEST_BLOCK and batch * heads * side**2 > scores * devices:
            side //= 2
    return settings._replace(block_size=side)


def _takes_cudnn(request: Request, operands: Operands, settings: Settings) -> bool:
    chosen, device = request.implementation, request.device
    # Only lowering knows the platform for certain, so this rules out just an unsuitable GPU.
    if (
        chosen.autodiff
        or chosen.backend == "xla"
        or (device.is_gpu and not runs_on("cudnn", device))
    ):
        return False
    # cuDNN's users report NaN from some biases and masks, so it gets those only by name.
    if chosen.backend != "cudnn" and (operands.bias is not None or operands.mask is not None):
        return False
    if (reason := cudnn.obstacle(operands, settings.window, device)) is not None:
        return request.refuse(reason) if request.required else False
    return cudnn_trial.is_proved(request, operands, settings)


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


def _backend(settings: Settings) -> Any:
    return cudnn if settings.uses_cudnn else by_heads


def _attended(operands: Operands, settings: Settings) -> Attended:
    attended = _backend(settings).forward(operands, settings)
    if not settings.averages_empty_rows:
        return attended
    group = operands.query.shape[2] // operands.key.shape[2]
    mean = widen(operands.value).mean(1, keepdims=True).repeat(group, 2)
    out = jnp.where(attended.is_empty, cast(mean, attended.out.dtype), attended.out)
    return attended._replace(out=out)


def _results(operands: Operands, settings: Settings, attended: Attended) -> Any:
    """A log-sum-exp has the output's four axes, so that the two are sharded alike."""
    out, peak, total = attended
    if not settings.returns_log_sum_exp:
        return out
    shift = cudnn.with_mask_in_bias(operands, settings.window)[1] if settings.uses_cudnn else 0
    log_sum_exp = jnp.where(total == 0, _EMPTY_ROW, peak + jnp.log(nonzero(total)) + shift)
    return out, cast(log_sum_exp, out.dtype).swapaxes(1, 2)[..., None]


def _forward(settings: Settings, **arrays: Any) -> Any:
    operands = Operands(**arrays)
    return _results(operands, settings, _attended(operands, settings))


def _save(call: Call, settings: Settings, **arrays: Any) -> Saved:
    operands = Operands(**arrays)
    out, peak, total = attended = _attended(operands, settings)
    results = _results(operands, settings, attended)
    return Saved(results, {**arrays, "out": out}, {"peak": peak, "total": total})


def _backward(
    call: Call, g: Any, settings: Settings, out: Array, peak: Array, total: Array, **saved: Any
) -> Values:
    operands, attended = Operands(**saved), Attended(out, peak, total)
    g = g[0] if settings.returns_log_sum_exp else g  # The log-sum-exp has no gradient.
    gradients = _backend(settings).backward(operands, settings, call.wanted, attended, g)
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
