"""cuDNN's fused attention, through JAX, with the arguments and results of the blockwise form."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._base import compat
from jaxops._base.dtypes import cast, widen
from jaxops._base.shapes import sum_to_shape
from jaxops._base.sharding import is_explicitly_sharded, vary_over, varying_axes
from jaxops._dispatch.devices import Device, deviceless, estimating
from jaxops._dispatch.fallback import kernel_or_xla
from jaxops._formula.stable_math import nonzero
from jaxops.vjp.attention import blockwise
from jaxops.vjp.attention.operands import (
    Attended,
    Operands,
    Settings,
    Window,
    visibility,
    without_empty_rows,
    without_padding,
)

DIFFERENTIATED = ("query", "key", "value", "bias")
_HUGE_BIAS = 2.0**10  # Beside a larger one, cuDNN's float32 log-sum-exp would lose its digits.
_MOST_EXAMPLES = 2**16 - 1  # The batch is an axis of cuDNN's grid, and CUDA allows no more there.


def obstacle(operands: Operands, window: Window, device: Device) -> str | None:
    """Why cuDNN cannot serve this call, if it cannot.

    The conditions are those of JAX's ``check_layout`` and ``check_is_flash_attention``, and those
    that cuDNN's frontend would raise only while compiling.
    """
    query, key, value, bias, mask, *_, softcap = operands
    lengths, features = (query.shape[1], key.shape[1]), query.shape[-1]
    per_score = [array.shape for array in (bias, mask) if array is not None]
    if query.dtype not in (jnp.bfloat16, jnp.float16):
        return f"serves bfloat16 and float16; got {query.dtype}"
    if softcap is not None:
        return f"has no softcap; got {softcap}"
    if any(map(jax.export.is_symbolic_dim, query.shape + key.shape)) or 0 in query.shape:
        return f"needs static shapes and a query; got shape {query.shape}"
    if len(query) > _MOST_EXAMPLES:
        return f"serves a batch of at most {_MOST_EXAMPLES:,}; got {len(query):,}"
    if any(length == 0 or length % 2 for length in lengths):
        return f"needs even numbers of queries and keys; got {lengths}"
    # JAX allows 256 only if the default backend is such a card, and later cards lack its gradient.
    widest = 256 if device.compute_capability == 90 and jax.default_backend() == "gpu" else 128
    if features % 8 or features > widest or value.shape[-1] != features:
        got = f"{features} in query and {value.shape[-1]} in value"
        return f"needs one head size, a multiple of 8 up to {widest}; got {got}"
    if window.right not in (None, 0) or (window.left is not None and window.right != 0):
        return f"needs a window that ends at its query; got {tuple(window)}"
    if window.left is not None and (window.left < 0 or per_score or lengths[0] > lengths[1]):
        return "takes a window only with no bias, no mask, and no more queries than keys"
    if per_score and jnp.broadcast_shapes(*per_score)[2:] != lengths:
        return f"needs a bias or mask that spans both lengths {lengths}; got {per_score}"
    if bias is not None and bias.dtype != query.dtype:
        return f"needs a bias of dtype {query.dtype}; got {bias.dtype}"
    if not estimating.value and (deviceless.value or not compat.has_cudnn()):
        return (
            "needs cuDNN, other than 9.10.0 and 9.10.1, and a driver, as with "
            "`pip install jax[cuda13]` on a GPU machine"
        )
    return None


def with_mask_in_bias(operands: Operands, window: Window) -> tuple[Operands, Array | float]:
    """The same attention, with a bias that is -inf where a key is hidden, and near 0 elsewhere.

    That bias may be far larger than the caller's, so each pass makes its own. The second result
    is what each row's bias, and so its ``peak``, was lowered by.
    """
    if (bias := operands.bias) is None:
        return operands, 0.0
    if (visible := _visible(operands, window)) is not None:
        bias = jnp.where(visible, bias, -jnp.inf)
    top = lax.stop_gradient(bias).max(-1)
    shift = jnp.where(jnp.isfinite(top) & (abs(top) > _HUGE_BIAS), top, 0)
    return operands._replace(bias=bias - shift[..., None], mask=None), shift


def forward(operands: Operands, settings: Settings) -> Attended:
    """The ``peak`` is cuDNN's log-sum-exp, so the ``total`` is 1 in each row that sees a key."""

    def fused(operands: Operands) -> Attended:
        total = _sees_a_key(operands, settings.window).astype(jnp.float32)
        out, pullback = _vjp(operands, settings, total)
        (log_sum_exp,) = filter(_is_statistic, jax.tree.leaves(pullback))
        return Attended(_blanked(operands, out, total), jnp.where(total, log_sum_exp, 0), total)

    xla = functools.partial(blockwise.forward, settings=settings)
    return _composable(fused, xla, settings, with_mask_in_bias(operands, settings.window)[0])


def backward(
    operands: Operands, settings: Settings, wanted: Sequence[str], attended: Attended, g: Array
) -> dict[str, Array]:
    def fused(operands: Operands, attended: Attended, g: Array) -> dict[str, Array]:
        out, peak, total = attended
        log_sum_exp = jnp.where(total, peak + jnp.log(nonzero(total)), 0)
        # JAX offers cuDNN's backward pass only as a pullback. So the saved results replace those
        # of a second forward pass in it, which leaves that pass unused.
        unused, pullback = _vjp(operands, settings, total)

        def saved(leaf: Array) -> Array:
            return out if leaf is unused else log_sum_exp if _is_statistic(leaf) else leaf

        parts = jax.tree.map(saved, pullback)(_blanked(operands, g, total))
        found = dict(zip(DIFFERENTIATED, parts, strict=True))
        return {name: found[name] for name in wanted}

    def xla(operands: Operands, attended: Attended, g: Array) -> dict[str, Array]:
        return blockwise.backward(operands, settings, wanted, attended, g)

    if "bias" not in wanted:
        kernel: Any = functools.partial(compat.without_cudnn_bias_gradient, fused)
    else:
        kernel = fused
    merged, _ = with_mask_in_bias(operands, settings.window)
    gradients = _composable(kernel, xla, settings, merged, attended, g)
    if operands.bias is not None and "bias" in wanted:
        total = sum_to_shape(widen(gradients["bias"]), operands.bias.shape)
        gradients["bias"] = cast(total, operands.bias.dtype)
    return gradients


def _vjp(operands: Operands, settings: Settings, total: Array) -> tuple[Array, Any]:
    left, right = settings.window

    def attend(query: Array, key: Array, value: Array, bias: Array | None) -> Array:
        mask = operands.mask
        if bias is not None:
            # Any lower bias can make cuDNN give NaN, and leaves its key no weight anyway.
            mask = ~(bias <= compat.cudnn_fill(bias.dtype))
            bias = jnp.where(mask, bias, 0)
        return jax.nn.dot_product_attention(
            _blanked(operands, query, total),
            without_padding(key, operands.key_value_seq_lengths),
            without_padding(value, operands.key_value_seq_lengths),
            bias,
            mask,
            scale=settings.scale,
            is_causal=right == 0,
            query_seq_lengths=_within(operands.query_seq_lengths, query),
            key_value_seq_lengths=_within(operands.key_value_seq_lengths, key),
            local_window_size=None if left is None else (left, 0),
            implementation="cudnn",
        )

    return jax.vjp(attend, *(getattr(operands, name) for name in DIFFERENTIATED))


def _within(lengths: Array | None, array: Array) -> Array | None:
    """cuDNN would read past the end of the array."""
    return None if lengths is None else lengths.clip(0, array.shape[1])


def _is_statistic(leaf: Array) -> bool:
    """Among what JAX saves for cuDNN, only the rows' log-sum-exp is float32 with three axes."""
    return leaf.dtype == jnp.float32 and leaf.ndim == 3


def _has_lengths(operands: Operands) -> bool:
    return operands.query_seq_lengths is not None or operands.key_value_seq_lengths is not None


def _can_have_empty_rows(operands: Operands) -> bool:
    return _has_lengths(operands) or operands.bias is not None or operands.mask is not None


def _blanked(operands: Operands, array: Array, total: Array) -> Array:
    """cuDNN leaves a row that sees no key undefined."""
    return without_empty_rows(array, total) if _can_have_empty_rows(operands) else array


def _visible(operands: Operands, window: Window, *others: Array | None) -> Array | None:
    queries, keys = (lax.iota(jnp.int32, array.shape[1]) for array in operands[:2])
    return visibility(operands, window, queries, keys, operands.mask, *others)


def _sees_a_key(operands: Operands, window: Window) -> Array:
    batch, length, heads, _ = operands.query.shape
    has_weight = None if operands.bias is None else operands.bias != -jnp.inf
    visible = _visible(operands, window, has_weight) if _can_have_empty_rows(operands) else None
    return jnp.broadcast_to(True if visible is None else visible.any(-1), (batch, heads, length))


def _composable(
    fused: Callable[..., Any], xla: Callable[..., Any], settings: Settings, *args: Any
) -> Any:
    """``fused(*args)``, with the equal ``xla`` for derivatives and wherever cuDNN cannot run."""

    def of_tuple(function: Callable[..., Any]) -> Callable[[Any], Any]:
        def call(args: Any) -> Any:
            varying = varying_axes(jax.tree.leaves(args))
            return jax.tree.map(lambda result: vary_over(result, varying), function(*args))

        return call

    @jax.custom_batching.custom_vmap
    def batchable(args: Any) -> Any:
        return _fused_or_xla(of_tuple(fused), of_tuple(xla), settings, args)

    @batchable.def_vmap
    def batch(size: int, mapped: Any, args: Any) -> tuple[Any, Any]:
        # Examples that share a bias need a gradient each, and cuDNN would sum those.
        is_sharded = any(map(is_explicitly_sharded, jax.tree.leaves(args)))
        fits = 0 < size * args[0].query.shape[-4] <= _MOST_EXAMPLES
        if args[0].bias is not None or is_sharded or not fits:
            axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped[0]))
            results = jax.vmap(xla, axes, axis_size=size)(*args)
        else:
            results = _as_one_batch(batchable, size, mapped[0], args)
        return results, jax.tree.map(lambda _: True, results)

    call = jax.custom_jvp(lambda args: batchable(args))
    call.defjvp(functools.partial(jax.jvp, of_tuple(xla)))
    return call(args)


def _fused_or_xla(
    fused: Callable[[Any], Any], xla: Callable[[Any], Any], settings: Settings, args: Any
) -> Any:
    if settings.cudnn_is_named:
        return lax.platform_dependent(args, cuda=fused, default=xla)
    return kernel_or_xla("cudnn", fused, xla, args)


def _as_one_batch(function: Callable[[Any], Any], size: int, mapped: Any, args: Any) -> Any:
    """``vmap`` by way of a larger batch. JAX's own rule for cuDNN refuses most masks."""
    batch = args[0].query.shape[-4]

    def folded(array: Array, is_mapped: bool) -> Array:
        if array is args[0].mask and not is_mapped and len(array) == 1:
            return array
        array = array if is_mapped else array[None]
        return lax.collapse(jnp.broadcast_to(array, (size, batch, *array.shape[2:])), 0, 2)

    results = function(jax.tree.map(folded, args, mapped))
    return jax.tree.map(lambda result: result.reshape(size, batch, *result.shape[1:]), results)
