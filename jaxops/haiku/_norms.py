"""Subclasses of Haiku's norms, which leave to those what the ops do not serve."""

from typing import Any

import haiku as hk
import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.checks import broadcasts_to
from jaxops._base.dtypes import widen
from jaxops._base.shapes import Shape
from jaxops.haiku._base import Chooses, drop_in
from jaxops.layers.norms import distinct_axes, normalize, normalize_with
from jaxops.layers.shell import real_floats, stock_call
from jaxops.vjp.norm.layout import along, batch_layout, group_layout, row_layout


def _serves(layer: Any, x: Array, **passed: Any) -> bool:
    """A parameter that is both created and passed is an error, which Haiku raises."""
    return real_floats(x, *passed.values()) and all(
        not getattr(layer, f"create_{name}") and broadcasts_to(jnp.shape(value), x.shape)
        for name, value in passed.items()
        if value is not None
    )


def _parameters(layer: Any, shape: Shape, dtype: Any, **passed: Any) -> list[Any]:
    return [
        hk.get_parameter(name, shape, dtype, getattr(layer, f"{name}_init"))
        if getattr(layer, f"create_{name}", False)
        else passed.get(name)
        for name in ("scale", "offset")
    ]


def _result_type(*arrays: Any) -> Any:
    return jnp.result_type(*(array for array in arrays if array is not None))


def _by_rows(layer: Any, x: Array, **passed: Any) -> Array:
    features = distinct_axes(layer._op, layer.param_axis, x)
    shape = x.shape[-1:] if features == (-1,) else along(x.shape, features)
    scale, offset = _parameters(layer, shape, x.dtype, **passed)
    layout = row_layout(layer._op, x, distinct_axes(layer._op, layer.axis, x))
    return normalize(layer, x, scale, offset, layer.eps, layout)


@drop_in
class LayerNorm(Chooses, hk.LayerNorm):
    """``hk.LayerNorm`` on ``jaxops.layer_norm``."""

    _op = "layer_norm"

    def __call__(self, inputs: Array, scale: Any = None, offset: Any = None) -> Array:
        if not _serves(self, inputs, scale=scale, offset=offset):
            return stock_call(self)(inputs, scale, offset)
        return _by_rows(self, inputs, scale=scale, offset=offset)


@drop_in
class RMSNorm(Chooses, hk.RMSNorm):
    """``hk.RMSNorm`` on ``jaxops.rms_norm``."""

    _op = "rms_norm"

    def __call__(self, inputs: Array) -> Array:
        return _by_rows(self, inputs) if _serves(self, inputs) else stock_call(self)(inputs)


@drop_in
class GroupNorm(Chooses, hk.GroupNorm):
    """``hk.GroupNorm`` on ``jaxops.group_norm``."""

    _op = "group_norm"

    def __call__(self, x: Array, scale: Any = None, offset: Any = None) -> Array:
        if not _serves(self, x, scale=scale, offset=offset):
            return stock_call(self)(x, scale, offset)
        is_last = self.channel_index == -1
        shape = x.shape[-1:] if is_last else (x.shape[1],) + (1,) * (x.ndim - 2)
        scale, offset = _parameters(self, shape, x.dtype, scale=scale, offset=offset)
        # The stock code rewrites ``axis`` when it first runs, and sets ``rank``. It also reads a
        # negative axis as one of the grouped array, which has an axis more.
        axes = range(x.ndim)[self.axis] if isinstance(self.axis, slice) else self.axis
        if is_last and self.rank is None and set(axes) == set(range(1, x.ndim)):
            return normalize(self, x, scale, offset, self.eps, group_layout(x, self.groups))
        stock = stock_call(self, create_scale=False, create_offset=False)
        return stock(widen(x), scale, offset).astype(_result_type(x, scale, offset))


def _moments_in_groups(layer: Any, x: Array, axes: Any) -> tuple[Array, Array]:
    """The statistics over groups of devices, which the op does not serve."""

    def mean_of(term: Array) -> Array:
        local, groups = term.mean(axes, keepdims=True), layer.cross_replica_axis_index_groups
        return lax.pmean(local, layer.cross_replica_axis, axis_index_groups=groups)

    mean = mean_of(widen(x))
    return mean, mean_of(jnp.square(widen(x) - mean))


def _stored_dtype(average: hk.ExponentialMovingAverage, dtype: Any) -> Any:
    """As in Haiku, new state has the input's dtype. State that is wider is fed wide values."""
    if dtype == jnp.float16:  # It cannot hold the variance of numbers above 256.
        dtype = jnp.float32
    try:
        return jnp.promote_types(average.average.dtype, dtype)
    except ValueError:  # It does not exist yet.
        return dtype


def _not_as_float16(next_getter: Any, value: Any, context: hk.GetterContext) -> Any:
    """A mixed precision policy casts state as it is read, which would overflow the variance."""
    if getattr(value, "dtype", None) == jnp.float16:
        value = hk.get_current_state().get(context.module_name, {}).get(context.name, value)
    return next_getter(value)


def _reading_state_whole() -> Any:
    return hk.custom_getter(_not_as_float16, params=False, state=True)


@drop_in
class BatchNorm(Chooses, hk.BatchNorm):
    """``hk.BatchNorm`` on ``jaxops.batch_norm``."""

    _op = "batch_norm"

    def __call__(
        self,
        inputs: Array,
        is_training: bool,
        test_local_stats: bool = False,
        scale: Any = None,
        offset: Any = None,
    ) -> Array:
        if not _serves(self, inputs, scale=scale, offset=offset):
            return stock_call(self)(inputs, is_training, test_local_stats, scale, offset)
        x, channels = jnp.asarray(inputs), self.channel_index % inputs.ndim
        axes = [a for a in range(x.ndim) if a != channels] if self.axis is None else self.axis
        # As in Haiku, the parameters keep their full size along an axis given as a negative number.
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        scale, offset = _parameters(self, shape, x.dtype, scale=scale, offset=offset)
        features = tuple(a for a in range(-x.ndim, 0) if a not in distinct_axes(self._op, axes, x))
        uses_batch = is_training or test_local_stats
        if uses_batch and self.cross_replica_axis_index_groups is None:
            layout = batch_layout(x, features, self.cross_replica_axis or None)
            y, mean, variance = normalize(self, x, scale, offset, self.eps, layout)
        else:
            with _reading_state_whole():
                mean, variance = (
                    _moments_in_groups(self, x, axes)
                    if uses_batch
                    else (self.mean_ema.average, self.var_ema.average)
                )
            dtype = _result_type(x, scale, offset)
            y = normalize_with(x, mean, variance, scale, offset, self.eps, dtype)
        if is_training:
            with _reading_state_whole():
                dtype = x.dtype if x.dtype == mean.dtype else _stored_dtype(self.var_ema, x.dtype)
                for average, value in ((self.mean_ema, mean), (self.var_ema, variance)):
                    average(value.reshape(along(x.shape, features)).astype(dtype))
        return y
