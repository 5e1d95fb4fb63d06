"""Subclasses of Flax Linen's layers, which leave to those what the ops do not serve."""

from typing import Any

import jax.numpy as jnp
from flax import linen
from jax import Array

from jaxops.layers import conv, norms, stateless
from jaxops.layers.shell import choices
from jaxops.vjp.core.record import OPS
from jaxops.vjp.elementwise.masking import dropout

max_pool = stateless.flax_max_pool(linen.max_pool, __name__)


class Chooses(linen.Module):
    """Adds the fields ``residual`` and ``implementation``, after those of the next base class."""

    _op = ""  # the op that they are choices for
    residual: str | None = None
    implementation: str | None = None

    def __post_init__(self) -> None:
        OPS[self._op].check_choices(self.residual, self.implementation)
        super().__post_init__()


def kernel_and_bias(layer: Any, shape: tuple[int, ...]) -> tuple[Array, Array | None]:
    """The parameters of a ``Dense`` or a ``Conv``, in the order in which Flax makes them."""
    kernel = layer.param("kernel", layer.kernel_init, shape, layer.param_dtype)
    if not layer.use_bias:
        return kernel, None
    return kernel, layer.param("bias", layer.bias_init, shape[-1:], layer.param_dtype)


def conv_parameters(layer: Any, x: Array) -> tuple[Array, Array | None]:
    shape = (*conv.window_of(layer), x.shape[-1] // layer.feature_group_count, layer.features)
    kernel, bias = kernel_and_bias(layer, shape)
    return conv.masked(kernel, layer.mask), bias


class Conv(Chooses, linen.Conv):
    """``flax.linen.Conv`` on ``jaxops.conv``."""

    _op = "conv"

    @linen.compact
    def __call__(self, inputs: Array) -> Array:
        if not conv.serves_flax(self, inputs):
            return super().__call__(inputs)
        operands: Any = self.promote_dtype(inputs, *conv_parameters(self, inputs), dtype=self.dtype)
        return conv.flax_conv(self, *operands)


def _normalize(layer: Any, x: Array) -> Any:
    shape = [x.shape[axis] for axis in norms.flax_feature_axes(layer, x)]
    scale, bias = (
        layer.param(name, getattr(layer, f"{name}_init"), shape, layer.param_dtype)
        if getattr(layer, f"use_{name}", False)
        else None
        for name in ("scale", "bias")
    )
    return norms.flax_norm(layer, x, scale, bias, layer.dtype)


class _Norm(Chooses):
    @linen.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        # Initialising in the stock code also gets its checks of the settings.
        if self.is_initializing() or not norms.serves_flax(self, x, mask):
            return super().__call__(x, mask=mask)
        return _normalize(self, x)


class LayerNorm(_Norm, linen.LayerNorm):
    """``flax.linen.LayerNorm`` on ``jaxops.layer_norm``."""

    _op = "layer_norm"


class RMSNorm(_Norm, linen.RMSNorm):
    """``flax.linen.RMSNorm`` on ``jaxops.rms_norm``."""

    _op = "rms_norm"


class GroupNorm(_Norm, linen.GroupNorm):
    """``flax.linen.GroupNorm`` on ``jaxops.group_norm``."""

    _op = "group_norm"


class BatchNorm(Chooses, linen.BatchNorm):
    """``flax.linen.BatchNorm`` on ``jaxops.batch_norm``."""

    _op = "batch_norm"

    @linen.compact
    def __call__(
        self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        name = "use_running_average"
        frozen = linen.merge_param(name, self.use_running_average, use_running_average)
        if frozen or self.is_initializing() or not norms.serves_flax(self, x, mask):
            return super().__call__(x, use_running_average, mask=mask)
        y, mean, variance = _normalize(self, x)
        for name, start, latest in (("mean", jnp.zeros, mean), ("var", jnp.ones, variance)):
            average = self.variable("batch_stats", name, start, latest.shape, jnp.float32)
            average.value = norms.moving_average(self.momentum, average.value, latest)
        return y


class Dropout(Chooses, linen.Dropout):
    """``flax.linen.Dropout`` on ``jaxops.dropout``."""

    _op = "dropout"

    @linen.compact
    def __call__(
        self, inputs: Array, deterministic: bool | None = None, rng: Array | None = None
    ) -> Array:
        off = linen.merge_param("deterministic", self.deterministic, deterministic)
        if off or not stateless.flax_drops(self, inputs):
            return super().__call__(inputs, deterministic, rng)
        key = self.make_rng(self.rng_collection) if rng is None else rng
        return dropout(key, inputs, self.rate, **choices(self))
