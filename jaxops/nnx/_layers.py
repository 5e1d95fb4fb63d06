"""Subclasses of Flax NNX's layers, which leave to those what the ops do not serve."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from flax.nnx.module import ModuleMeta
from flax.nnx.nn.dtypes import promote_dtype
from jax import Array, lax

from jaxops.layers import conv, norms, stateless
from jaxops.layers.shell import (
    MatchesNamesake,
    choices,
    choose,
    namesake,
    real_floats,
    spelled_out,
    stock_call,
)
from jaxops.vjp.elementwise.masking import dropout

max_pool = stateless.flax_max_pool(nnx.max_pool, __name__)


class _Meta(MatchesNamesake, ModuleMeta):
    pass


class Chooses(nnx.Module, metaclass=_Meta):
    """Adds ``residual`` and ``implementation`` to the constructor of the next base class."""

    residual = implementation = None

    def __init__(
        self,
        *args: Any,
        residual: str | None = None,
        implementation: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        choose(self, residual, implementation)


def value_of(variable: Any) -> Any:
    return None if variable is None else variable[...]


@namesake
@spelled_out
class Conv(Chooses, nnx.Conv):
    """``flax.nnx.Conv`` on ``jaxops.conv``."""

    _op = "conv"

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        if out_sharding is not None or not conv.serves_flax(self, inputs):
            return stock_call(self)(inputs, out_sharding)
        operands = inputs, conv.masked(self.kernel[...], self.mask), value_of(self.bias)
        return conv.flax_conv(self, *self.promote_dtype(operands, dtype=self.dtype))


def _normalize(layer: Any, x: Array, *also_promoted: Array) -> Any:
    operands = x, value_of(layer.scale), value_of(getattr(layer, "bias", None)), *also_promoted
    promoted, scale, bias, *_ = layer.promote_dtype(operands, dtype=layer.dtype)
    widened = layer.promote_dtype is promote_dtype and jnp.result_type(x, promoted) != x.dtype
    if widened and jnp.result_type(x, promoted) == promoted.dtype:
        # The op widens as it reads, so the narrow array is the one to save.
        return norms.flax_norm(layer, x, scale, bias, promoted.dtype)
    return norms.flax_norm(layer, promoted, scale, bias, layer.dtype)


# Each class has this as its own method, since ``nnx.capture`` does not see inherited ones.
def _call_norm(self: Any, x: Array, mask: Array | None = None) -> Array:
    if norms.serves_flax(self, x, mask):
        return _normalize(self, x)
    return norms.stock_flax_norm(self)(x, mask=mask)


@namesake
@spelled_out
class LayerNorm(Chooses, nnx.LayerNorm):
    """``flax.nnx.LayerNorm`` on ``jaxops.layer_norm``."""

    _op = "layer_norm"
    __call__ = _call_norm


@namesake
@spelled_out
class RMSNorm(Chooses, nnx.RMSNorm):
    """``flax.nnx.RMSNorm`` on ``jaxops.rms_norm``."""

    _op = "rms_norm"
    __call__ = _call_norm


@namesake
@spelled_out
class GroupNorm(Chooses, nnx.GroupNorm):
    """``flax.nnx.GroupNorm`` on ``jaxops.group_norm``."""

    _op = "group_norm"
    __call__ = _call_norm


@namesake
@spelled_out
class BatchNorm(Chooses, nnx.BatchNorm):
    """``flax.nnx.BatchNorm`` on ``jaxops.batch_norm``."""

    _op = "batch_norm"

    def __call__(
        self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        frozen = self.use_running_average if use_running_average is None else use_running_average
        if frozen and real_floats(x, self.dtype, self.param_dtype):
            stored = self.mean[...], self.var[...]
            operands = x, *stored, value_of(self.scale), value_of(self.bias)
            x, _, _, scale, bias = self.promote_dtype(operands, dtype=self.dtype)
            return norms.flax_frozen_norm(self, x, *stored, scale, bias)
        if frozen is None or frozen or not norms.serves_flax(self, x, mask):
            return norms.stock_flax_norm(self)(x, use_running_average, mask=mask)
        y, *latest = _normalize(self, x, self.mean[...], self.var[...])
        for average, value in zip((self.mean, self.var), lax.stop_gradient(latest), strict=True):
            average[...] = norms.moving_average(self.momentum, average[...], value)
        return y


@namesake
@spelled_out
class Dropout(Chooses, nnx.Dropout):
    """``flax.nnx.Dropout`` on ``jaxops.dropout``."""

    _op = "dropout"

    def __call__(
        self, inputs: Array, *, deterministic: bool | None = None, rngs: Any = None
    ) -> Array:
        stateless.check_flax_rate(self)
        off = self.deterministic if deterministic is None else deterministic
        source = self.rngs if rngs is None else rngs
        if off is None or off or source is None or not stateless.flax_drops(self, inputs):
            return stock_call(self)(inputs, deterministic=deterministic, rngs=rngs)
        stream = source[self.rng_collection] if isinstance(source, nnx.Rngs) else source
        key = stream() if isinstance(stream, nnx.RngStream) else stream
        return dropout(key, inputs, self.rate, **choices(self))
