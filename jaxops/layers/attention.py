"""Attention, as the frameworks spell it."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.checks import broadcasts_to
from jaxops._base.shapes import with_rank
from jaxops.layers.shell import CHOICES, choices, real_floats
from jaxops.vjp.attention.dot_product_attention import attend
from jaxops.vjp.attention.operands import Operands, Window
from jaxops.vjp.core.record import OPS

OP = "dot_product_attention"
# Any other argument of Flax's, such as ``module`` or an einsum, needs the stock code.
_SERVED = {
    "query", "key", "value", "bias", "mask", "broadcast_dropout", "dropout_rng", "dropout_rate",
    "deterministic", "dtype", "precision", "promote_dtype", "is_causal", "force_fp32_for_softmax",
}  # fmt: skip


def serves(query: Array, key: Array, value: Array, *per_score: Any) -> bool:
    """Whether these are real floats, of shapes that fit together with no broadcast of a batch."""
    if not real_floats(query, key, value) or min(query.ndim, key.ndim) < 3:
        return False
    *batch, length, heads, features = query.shape
    scores = (*batch, heads, length, key.shape[-3])
    return (
        (*key.shape[:-3], key.shape[-1]) == (*batch, features)
        and key.shape[:-1] == value.shape[:-1]
        and heads % key.shape[-2] == 0
        and all(array is None or broadcasts_to(jnp.shape(array), scores) for array in per_score)
    )


def attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Any = None,
    mask: Any = None,
    is_causal: bool = False,
    *,
    residual: str | None,
    implementation: str | None,
) -> Array:
    """With any batch axes. A fully masked row weights all keys alike, as in the frameworks."""
    batch = query.shape[:-3]

    def with_one_batch_axis(array: Any) -> Array:
        shape = with_rank(jnp.shape(array), query.ndim)
        if all(size == 1 for size in shape[:-3]):
            return jnp.reshape(array, (1, *shape[-3:]))
        return jnp.broadcast_to(array, batch + shape[-3:]).reshape(math.prod(batch), *shape[-3:])

    arrays = query, key, value, bias, None if mask is None else jnp.asarray(mask, bool)
    operands = Operands(*(jax.tree.map(with_one_batch_axis, arrays) if len(batch) > 1 else arrays))
    window = Window(right=0 if is_causal else None)
    out = attend(
        operands, None, window, residual, implementation, averages_empty_rows=mask is not None
    )
    return out.reshape(*query.shape[:-1], value.shape[-1])


def flax_attention(
    stock: Callable[..., Array], promote: Callable[..., Any], module: str
) -> Callable[..., Array]:
    """Flax's ``dot_product_attention`` on the op. Its arguments differ between Flax's versions."""
    signature = inspect.signature(stock)

    @functools.wraps(stock, assigned=("__name__", "__qualname__"))
    def dot_product_attention(*args: Any, **kwargs: Any) -> Array:
        """Flax's ``dot_product_attention`` on ``jaxops.dot_product_attention``."""
        chosen = {name: kwargs.pop(name, None) for name in CHOICES}
        OPS[OP].check_choices(**chosen)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments
        if _needs_stock_code(given):
            return stock(*args, **kwargs)
        operands = given["query"], given["key"], given["value"]
        operands = given.get("promote_dtype", promote)(operands, dtype=given["dtype"])
        operands = *operands, given["bias"], given["mask"]
        if not serves(*operands):
            return stock(*args, **kwargs)
        with _precision(given["precision"]):
            out = attention(*operands, given.get("is_causal", False), **chosen)
        if given.get("force_fp32_for_softmax"):
            return out.astype(jnp.promote_types(out.dtype, jnp.float32))
        return out

    added = (inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=None) for n in CHOICES)
    parameters = [*signature.parameters.values(), *added]
    dot_product_attention.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    dot_product_attention.__module__ = module  # Pickle looks for it there.
    return dot_product_attention


def flax_settings(layer: Any, stock: Callable[..., Array], ours: Callable[..., Array]) -> Any:
    """What puts ``ours`` into a stock layer's call, unless the user brought a function."""
    if layer.attention_fn is not stock and layer.attention_fn is not ours:
        return {}
    return {"attention_fn": functools.partial(ours, **choices(layer))}


def _needs_stock_code(given: dict[str, Any]) -> bool:
    rate = given["dropout_rate"]
    is_dropout_off = rate == 0 or (given["deterministic"] and 0 < rate < 1)
    has_one_precision = isinstance(given["precision"], str | lax.Precision | None)
    has_others = any(value is not None for name, value in given.items() if name not in _SERVED)
    return has_others or not is_dropout_off or not has_one_precision


def _precision(precision: Any) -> contextlib.AbstractContextManager[Any]:
    if precision is None:
        return contextlib.nullcontext()
    name = precision if isinstance(precision, str) else precision.name.lower()
    return jax.default_matmul_precision("default" if name == "fastest" else name)
