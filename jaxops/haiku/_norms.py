"""Subclasses of Haiku's norms, which leave to those what the ops do not serve."""

from typing import Any

import haiku as hk
import jax.numpy as jnp
from jax import Array

from jaxops._base.checks import broadcasts_to
from jaxops._base.shapes import Shape
from jaxops.haiku._base import Chooses
from jaxops.layers.norms import distinct_axes, normalize
from jaxops.layers.shell import real_floats, spelled_out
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


def _by_rows(layer: Any, x: Array, **passed: Any) -> Array:
    features = distinct_axes(layer._op, layer.param_axis, x)
    shape = x.shape[-1:] if features == (-1,) else along(x.shape, features)
    scale, offset = _parameters(layer, shape, x.dtype, **passed)
    layout = row_layout(layer._op, x, distinct_axes(layer._op, layer.axis, x))
    return normalize(layer, x, scale, offset, layer.eps, layout)


@spelled_out
class LayerNorm(Chooses, hk.LayerNorm):
    """``hk.LayerNorm`` on ``jaxops.layer_norm``."""

    _op = "layer_norm"

    def __call__(self, inputs: Array, scale: Any = None, offset: Any = None) -> Array:
        if not _serves(self, inputs, scale=scale, offset=offset):
            return super().__call__(inputs, scale, offset)
        return _by_rows(self, inputs, scale=scale, offset=offset)


@spelled_out
class RMSNorm(Chooses, hk.RMSNorm):
    """``hk.RMSNorm`` on ``jaxops.rms_norm``."""

    _op = "rms_norm"

    def __call__(self, inputs: Array) -> Array:
        return _by_rows(self, inputs) if _serves(self, inputs) else super().__call__(inputs)


@spelled_out
class GroupNorm(Chooses, hk.GroupNorm):
    """``hk.GroupNorm`` on ``jaxops.group_norm``."""

    _op = "group_norm"

    def __call__(self, x: Array, scale: Any = None, offset: Any = None) -> Array:
        # The stock code rewrites ``axis`` when it first runs, and sets ``rank``.
        usual = self.rank is None and distinct_axes(self._op, self.axis, x) == tuple(
            range(1 - x.ndim, 0)
        )
        if (
            not usual
            or self.channel_index != -1
            or not _serves(self, x, scale=scale, offset=offset)
        ):
            return super().__call__(x, scale, offset)
        scale, offset = _parameters(self, x.shape[-1:], x.dtype, scale=scale, offset=offset)
        return normalize(self, x, scale, offset, self.eps, group_layout(x, self.groups))


@spelled_out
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
        if (
            not (is_training or test_local_stats)
            or self.cross_replica_axis_index_groups is not None
            or any(axis < 0 for axis in self.axis or ())  # Haiku shapes its parameters oddly there
            or not _serves(self, inputs, scale=scale, offset=offset)
        ):
            return super().__call__(inputs, is_training, test_local_stats, scale, offset)
        kept = (
            [self.channel_index] if self.axis is None else set(range(inputs.ndim)) - set(self.axis)
        )
        features = distinct_axes(self._op, kept, inputs)
        shape = along(inputs.shape, features)
        scale, offset = _parameters(self, shape, inputs.dtype, scale=scale, offset=offset)
        layout = batch_layout(inputs, features, self.cross_replica_axis or None)
        y, mean, variance = normalize(self, inputs, scale, offset, self.eps, layout)
        if is_training:
            self.mean_ema(mean.reshape(shape).astype(inputs.dtype))
            self.var_ema(variance.reshape(shape).astype(inputs.dtype))
        return y
