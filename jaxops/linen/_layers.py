"""Subclasses of Flax Linen's layers, which leave to those what the ops do not serve."""

import dis
import inspect
from abc import ABCMeta
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import linen
from jax import Array

from jaxops.layers import conv, norms, stateless
from jaxops.layers.shell import CHOICES, MatchesNamesake, choices, namesake, stock_call
from jaxops.vjp.core.record import OPS
from jaxops.vjp.elementwise.masking import dropout

max_pool = stateless.flax_max_pool(linen.max_pool, __name__)


class _Meta(MatchesNamesake, ABCMeta):
    """It derives from ``ABCMeta``, so that a user's layer may still have an abstract base."""


def _has_own_use_for(cls: type, name: str) -> bool:
    """Whether a class has a constant or a method of this name, or assigns to it in ``setup``."""
    steps = dis.get_instructions(vars(cls)["setup"]) if "setup" in vars(cls) else ()
    is_assigned = any((step.opname, step.argval) == ("STORE_ATTR", name) for step in steps)
    return name not in inspect.get_annotations(cls) and (name in vars(cls) or is_assigned)


class Chooses(linen.Module, metaclass=_Meta):
    """Adds the fields ``residual`` and ``implementation``, after those of the next base class."""

    _op = ""  # the op that they are choices for
    residual: str | None = None
    implementation: str | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # Our field would hide the user's attribute, and Flax would refuse to assign to it.
        taken = [name for name in CHOICES if _has_own_use_for(cls, name)]
        cls.__annotations__.update(dict.fromkeys(taken, ClassVar))
        super().__init_subclass__(**kwargs)
        for name in taken:
            cls.__dataclass_fields__[name].init = False

    def __post_init__(self) -> None:
        OPS[self._op].check_choices(**choices(self))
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


@namesake
class Conv(Chooses, linen.Conv):
    """``flax.linen.Conv`` on ``jaxops.conv``."""

    _op = "conv"

    @linen.compact
    def __call__(self, inputs: Array) -> Array:
        if not conv.serves_flax(self, inputs):
            return stock_call(self)(inputs)
        operands: Any = self.promote_dtype(inputs, *conv_parameters(self, inputs), dtype=self.dtype)
        return conv.flax_conv(self, *operands)


def _feature_shape(layer: Any, x: Array) -> list[int]:
    return [x.shape[axis] for axis in norms.flax_feature_axes(layer, x)]


def _scale_and_bias(layer: Any, x: Array) -> tuple[Any, Any]:
    shape = _feature_shape(layer, x)
    scale, bias = (
        layer.param(name, getattr(layer, f"{name}_init"), shape, layer.param_dtype)
        if getattr(layer, f"use_{name}", False)
        else None
        for name in ("scale", "bias")
    )
    return scale, bias


def _normalize(layer: Any, x: Array) -> Any:
    return norms.flax_norm(layer, x, *_scale_and_bias(layer, x), layer.dtype)


class _Norm(Chooses):
    @linen.compact
    def __call__(self, x: Array, *, mask: Array | None = None) -> Array:
        # Initialising in the stock code also gets its checks of the settings.
        if self.is_initializing() or not norms.serves_flax(self, x, mask):
            return norms.stock_flax_norm(self)(x, mask=mask)
        return _normalize(self, x)


@namesake
class LayerNorm(_Norm, linen.LayerNorm):
    """``flax.linen.LayerNorm`` on ``jaxops.layer_norm``."""

    _op = "layer_norm"


@namesake
class RMSNorm(_Norm, linen.RMSNorm):
    """``flax.linen.RMSNorm`` on ``jaxops.rms_norm``."""

    _op = "rms_norm"


@namesake
class GroupNorm(_Norm, linen.GroupNorm):
    """``flax.linen.GroupNorm`` on ``jaxops.group_norm``."""

    _op = "group_norm"


@namesake
class BatchNorm(Chooses, linen.BatchNorm):
    """``flax.linen.BatchNorm`` on ``jaxops.batch_norm``."""

    _op = "batch_norm"

    @linen.compact
    def __call__(
        self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        name = "use_running_average"
        frozen = linen.merge_param(name, self.use_running_average, use_running_average)
        if self.is_initializing() or not norms.serves_flax(self, x, None if frozen else mask):
            return norms.stock_flax_norm(self)(x, use_running_average, mask=mask)
        mean, variance = (
            self.variable("batch_stats", name, start, _feature_shape(self, x), jnp.float32)
            for name, start in (("mean", jnp.zeros), ("var", jnp.ones))
        )
        if frozen:
            stored = mean.value, variance.value
            return norms.flax_frozen_norm(self, x, *stored, *_scale_and_bias(self, x))
        y, *latest = _normalize(self, x)
        for average, value in zip((mean, variance), latest, strict=True):
            average.value = norms.moving_average(self.momentum, average.value, value)
        return y


@namesake
class Dropout(Chooses, linen.Dropout):
    """``flax.linen.Dropout`` on ``jaxops.dropout``."""

    _op = "dropout"

    @linen.compact
    def __call__(
        self, inputs: Array, deterministic: bool | None = None, rng: Array | None = None
    ) -> Array:
        stateless.check_flax_rate(self)
        off = linen.merge_param("deterministic", self.deterministic, deterministic)
        if off or not stateless.flax_drops(self, inputs):
            return stock_call(self)(inputs, deterministic, rng)
        key = self.make_rng(self.rng_collection) if rng is None else rng
        return dropout(key, inputs, self.rate, **choices(self))
