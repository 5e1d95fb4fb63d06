"""Ops that replace some elements. A replaced element passes nothing on, not even NaN."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._base.checks import (
    as_array,
    as_operand,
    check_broadcast,
    check_broadcasts_to,
    check_known,
    check_real,
    is_number,
    reject,
    unwrapped,
)
from jaxops._base.dtypes import cast, compute_dtype
from jaxops._base.sharding import is_explicitly_sharded, shard_alike
from jaxops._formula.fusion import Backend, fuse
from jaxops._formula.stable_math import (
    keep_where,
    nonzero,
    select,
    zero_where,
)
from jaxops.vjp.core.apply import apply
from jaxops.vjp.core.call import Call
from jaxops.vjp.core.record import Draw, Math, Op, Residual, Saved
from jaxops.vjp.elementwise.rules import Formula, Rule, declare


def _declare_filling(function: Callable[..., Array], is_filled: Formula, **record: Any) -> Op:
    gradients = {
        "x": lambda g, branch: zero_where(branch, g),
        "value": lambda g, branch: keep_where(branch, g),
    }
    return declare(
        function,
        operands=("x", "value"),
        value=lambda x, value, branch: select(branch, value, x),
        branch=is_filled,
        rules={"mask": Rule(gradients, bits=1)},
        keeps_integers=True,
        promotes=False,
        **record,
    )


def masked_fill(
    x: ArrayLike,
    mask: ArrayLike,
    value: ArrayLike,
    *,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``value`` where ``mask`` is true, else ``x``. A floating ``x`` keeps its dtype.

    Residual: ``"mask"`` (1 bit per element of ``mask``).

    >>> print(jaxops.masked_fill(jnp.array([1.0, 2.0]), jnp.array([True, False]), 0.0))
    [0. 2.]
    """
    mask = as_array("masked_fill", "mask", mask)
    if jnp.issubdtype(mask.dtype, jnp.inexact):
        # An additive mask, 0 or -inf, would otherwise pass for a boolean one.
        reject("masked_fill", "mask", "boolean or integer", f"dtype {mask.dtype}", TypeError)
    operands = {"x": x, "mask": cast(mask, bool), "value": value}
    return apply(_MASKED_FILL, operands, residual, implementation)


_MASKED_FILL = _declare_filling(
    masked_fill,
    lambda mask: mask,
    samples=[
        {"x": Draw(), "mask": Draw(kind="bool"), "value": -2.0},
        {"x": Draw(), "mask": Draw(("features",), kind="bool"), "value": Draw(())},
    ],
    stock=lambda x, mask, value: jnp.where(mask, value, x),
    math=Math("out = where(mask, value, x)", "dx = where(mask, 0, g)"),
)


def value_mask(
    x: ArrayLike,
    mask: ArrayLike,
    value: ArrayLike,
    *,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``value`` where ``mask == value``, compared in the mask's dtype, else ``x``.

    A floating ``x`` keeps its dtype. Residual: ``"mask"`` (1 bit per element of ``mask``).

    >>> print(jaxops.value_mask(jnp.array([1.0, 2.0]), jnp.array([-9.0, 0.0]), -9.0))
    [-9.  2.]
    """
    mask, target = as_array("value_mask", "mask", mask), as_array("value_mask", "value", value)
    check_real("value_mask", "mask", mask)
    check_real("value_mask", "value", target)
    check_broadcast("value_mask", mask=mask, value=target)
    with jax.numpy_rank_promotion("allow"):
        matches = jnp.equal(
            *shard_alike({"mask": mask, "value": target.astype(mask.dtype)}).values()
        )
    operands = {"x": x, "mask": matches, "value": value}
    return apply(_VALUE_MASK, operands, residual, implementation)


_VALUE_MASK = _declare_filling(
    value_mask,
    lambda mask: mask,
    samples=[{"x": Draw(), "mask": Draw(low=0, high=3, kind="int"), "value": 2.0}],
    stock=lambda x, mask, value: jnp.where(mask == value, value, x),
    math=Math("out = where(mask == value, value, x)", "dx = where(mask == value, 0, g)"),
)


def nans_to(
    x: ArrayLike,
    value: ArrayLike,
    *,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``value`` where ``x`` is NaN, else ``x``. Infinities stay.

    Residual: ``"mask"`` (1 bit per element).

    >>> print(jaxops.nans_to(jnp.array([jnp.nan, jnp.inf, 1.0]), 0.0))
    [ 0. inf  1.]
    """
    return apply(_NANS_TO, {"x": x, "value": value}, residual, implementation)


_NANS_TO = _declare_filling(
    nans_to,
    lambda x: x != x,
    samples=[{"x": Draw(nans=0.25), "value": 0.5}],
    stock=lambda x, value: jnp.where(jnp.isnan(x), value, x),
    math=Math("out = where(isnan(x), value, x)", "dx = where(isnan(x), 0, g)"),
)


def dropout(
    key: Array,
    x: ArrayLike,
    rate: ArrayLike,
    *,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """Zero each element with probability ``rate``, and divide the rest by ``1 - rate``.

    The mask is the one that Flax's ``Dropout`` draws from the same key. ``rate`` may be traced and
    gets no gradient. Residuals: ``"mask"`` (1 bit per element), or ``"key"``, which saves no array
    and draws the mask again.

    >>> y = jaxops.dropout(jax.random.key(0), jnp.ones(100), 0.5)
    >>> print(jnp.unique(y))
    [0. 2.]
    """
    x = as_operand("dropout", "x", x)
    check_known("dropout", "rate", rate, "in [0, 1]", lambda rate: (rate >= 0) & (rate <= 1))
    if not is_number(rate):
        rate = lax.stop_gradient(as_array("dropout", "rate", rate))
        check_real("dropout", "rate", rate)
        check_broadcasts_to("dropout", "rate", rate, jnp.shape(x))
        # A 16-bit draw has too few distinct values to hit a small probability.
        rate = cast(rate, compute_dtype(rate.dtype))
    operands = {"key": _as_key(unwrapped(key)), "x": x, "keep": 1.0 - rate}
    return apply(_DROPOUT, operands, residual, implementation)


def _as_key(key: Any) -> Array:
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if dtype == jnp.uint32 and len(key.shape) == 1:
        return jax.random.wrap_key_data(key)
    if dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key) or shape != ():
        got = repr(key) if dtype is None else f"dtype {dtype} and shape {shape}"
        reject("dropout", "key", "a single PRNG key", got, TypeError)
    return key


def _draw(key: Array, x: Array, keep: Array) -> Array:
    sharding = jax.typeof(x).sharding if is_explicitly_sharded(x) else None
    return jax.random.bernoulli(key, keep, jnp.shape(x), out_sharding=sharding)


def _rescale(x: Array, is_kept: Array, keep: Array) -> Array:
    return keep_where(is_kept, x / cast(nonzero(keep), x.dtype))


def _save_key(call: Call, key: Array, x: Array, keep: ArrayLike) -> Saved:
    # A second draw from the key itself would count as reuse under debug_key_reuse.
    out = _DROPOUT.forward(key=key, x=x, keep=keep)
    return Saved(out, {"key_data": jax.random.key_data(key), "keep": keep})


def _from_key(call: Call, g: Array, key_data: Array, keep: Array) -> dict[str, Array]:
    def gradient(backend: Backend, g: Array, is_kept: Array, keep: Array) -> dict[str, Array]:
        return {"x": _rescale(g, is_kept, keep)}

    # No kernel can draw the mask, so XLA does that first.
    key = jax.random.wrap_key_data(key_data, dtype=call.types["key"].dtype)
    operands = {"g": g, "is_kept": _draw(key, g, keep), "keep": keep}
    return fuse(call.run_backward, gradient, operands, call.gradient_types())


def _stock_dropout(key: Array, x: Array, rate: float) -> Array:
    return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


_DROPOUT: Op = declare(
    dropout,
    value=lambda x, branch, keep: _rescale(x, branch, keep),
    branch=_draw,
    rules={"mask": Rule({"x": lambda g, branch, keep: _rescale(g, branch, keep)}, bits=1)},
    more_residuals={"key": Residual(_save_key, _from_key, recomputes=True)},
    samples=[{"key": Draw((), kind="key"), "x": Draw(), "rate": 0.25}],
    stock=_stock_dropout,
    math=Math("out = where(kept, x / (1 - rate), 0)", "dx = where(kept, g / (1 - rate), 0)"),
)
