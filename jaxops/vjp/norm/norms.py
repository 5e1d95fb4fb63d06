"""Layer, RMS, group and batch normalisation: one formula over different axes."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._base.checks import (
    as_array,
    broadcasts_to,
    check_known,
    reject,
)
from jaxops._dispatch.choice import (
    WIDE_ROWS,
    GpuKernels,
)
from jaxops.vjp.core.apply import apply
from jaxops.vjp.core.record import OPS, Draw, Math, Op, register
from jaxops.vjp.norm import rules
from jaxops.vjp.norm.layout import Axes, Layout, batch_layout, group_layout, row_layout


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    epsilon: ArrayLike = 1e-6,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``(x - mean) / sqrt(variance + epsilon) * scale + bias``, with statistics over ``axis``.

    ``scale`` and ``bias`` have the shape of those axes, or else broadcast against ``x``.

    Residuals: ``"input"`` with the statistics, or ``"output"``, which is free when the next layer
    saves the same array. The output gives a channel's input back only if its ``scale`` is not 0
    and ``|bias / scale|`` is at most 41,000 in float32, 100 in float16 or 25 in bfloat16. Past that
    bound, this channel's gradients of ``x`` and ``scale`` are NaN.

    >>> print(jaxops.layer_norm(jnp.array([40000.0, 40002.0]), epsilon=0.0))
    [-1.  1.]
    """
    x = as_array("layer_norm", "x", x)
    layout = row_layout("layer_norm", x, axis)
    return apply_norm("layer_norm", x, scale, bias, epsilon, layout, residual, implementation)


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    epsilon: ArrayLike = 1e-6,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``x / sqrt(mean(x**2) + epsilon) * scale``, with the mean over ``axis``.

    ``scale`` has the shape of those axes, or else broadcasts against ``x``. Residuals: ``"input"``
    with the statistics, or ``"output"``, which gives NaN in a channel whose ``scale`` is 0.

    >>> print(jaxops.rms_norm(jnp.array([2.0, -2.0]), epsilon=0.0))
    [ 1. -1.]
    """
    x = as_array("rms_norm", "x", x)
    layout = row_layout("rms_norm", x, axis)
    return apply_norm("rms_norm", x, scale, None, epsilon, layout, residual, implementation)


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    num_groups: int,
    epsilon: ArrayLike = 1e-6,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """Normalise each example's groups of channels, over the group and all spatial axes.

    As in Flax, ``x`` is ``(N, ..., C)``; ``scale`` and ``bias`` are ``(C,)``. Residuals:
    ``"input"`` with the statistics, or ``"output"`` under the condition given for ``layer_norm``.

    >>> print(jaxops.group_norm(jnp.array([[0.0, 2.0, 5.0, 9.0]]), num_groups=2, epsilon=0.0))
    [[-1.  1. -1.  1.]]
    """
    x = as_array("group_norm", "x", x)
    layout = group_layout(x, num_groups)
    return apply_norm("group_norm", x, scale, bias, epsilon, layout, residual, implementation)


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    axis: Axes = -1,
    epsilon: ArrayLike = 1e-5,
    axis_name: Hashable | None = None,
    residual: str | None = None,
    implementation: str | None = None,
) -> tuple[Array, Array, Array]:
    """Normalise each feature with the batch's own statistics, and return ``(y, mean, variance)``.

    The statistics are in float32 or wider, the variance is the biased one, and both are
    differentiable. Residuals: ``"input"`` with the statistics, or ``"output"`` under the condition
    given for ``layer_norm``.

    Args:
        axis: the feature axes; the statistics are over all others.
        axis_name: one or a tuple of ``shard_map`` or ``vmap`` axes that the batch is split along.

    >>> print(*jaxops.batch_norm(jnp.array([[1.0], [5.0]]))[1:])
    [3.] [4.]
    """
    x = as_array("batch_norm", "x", x)
    layout = batch_layout(x, axis, axis_name)
    return apply_norm("batch_norm", x, scale, bias, epsilon, layout, residual, implementation)


def apply_norm(
    name: str,
    x: Any,
    scale: Any,
    bias: Any,
    epsilon: Any,
    layout: Layout,
    residual: str | None,
    implementation: str | None,
) -> Any:
    check_known(name, "epsilon", epsilon, "at least 0", lambda epsilon: epsilon >= 0)
    operands = {"x": x, "scale": scale, "bias": bias, "epsilon": epsilon}
    out = apply(OPS[name], operands, residual, implementation, layout=layout)
    if not layout.axis_names:
        return out
    # Averaged out here, as JAX transposes a collective differently under each kind of map.
    return out[0], *lax.pmean(out[1:], layout.axis_names)


def _check(op: str, x: Array, scale: Any, bias: Any, epsilon: Any, layout: Layout) -> None:
    features = layout.feature_shape(x.shape)
    for name, parameter in (("scale", scale), ("bias", bias)):
        shape = () if parameter is None else jnp.shape(parameter)
        if shape != features and not broadcasts_to(shape, x.shape):
            accepted = f"of shape {features}, or broadcastable to {x.shape}"
            reject(op, name, accepted, f"shape {shape}")
    if jnp.ndim(epsilon):
        reject(op, "epsilon", "a scalar", f"shape {jnp.shape(epsilon)}")


def _declare(function: Callable[..., Any], **record: Any) -> None:
    check = functools.partial(_check, function.__name__)
    register(
        Op(function, rules.forward, rules.RESIDUALS, check, optional=("scale", "bias"), **record)
    )


def _affine(x: Array, scale: Array | None, bias: Array | None) -> Array:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


def _stock_layer_norm(
    x: Array, scale: Array | None = None, bias: Array | None = None, epsilon: float = 1e-6
) -> Array:
    return _affine(jax.nn.standardize(x, epsilon=epsilon), scale, bias)


def _stock_rms_norm(x: Array, scale: Array | None = None) -> Array:
    return _affine(x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6), scale, None)


def _stock_group_norm(x: Array, scale: Array, bias: Array, num_groups: int) -> Array:
    groups = x.reshape(len(x), math.prod(x.shape[1:-1]), num_groups, x.shape[-1] // num_groups)
    return _affine(jax.nn.standardize(groups, (1, 3), epsilon=1e-6).reshape(x.shape), scale, bias)


def _stock_batch_norm(x: Array, scale: Array, bias: Array) -> tuple[Array, Array, Array]:
    axes = tuple(range(x.ndim - 1))
    return _affine(jax.nn.standardize(x, axes), scale, bias), x.mean(axes), x.var(axes)


_X, _IMAGES = Draw(low=-2, high=4), Draw(("batch", 3, "features"), -2, 4)
_SCALE, _BIAS = Draw(("features",), 0.5, 1.5), Draw(("features",), -1, 1)
_AFFINE = {"x": _IMAGES, "scale": _SCALE, "bias": _BIAS}
_CENTERED = Math(
    "r = 1 / sqrt(var(x) + epsilon); z = (x - mean(x)) * r; out = z * scale + bias",
    "h = g * scale; dx = r * (h - mean(h) - z * mean(h * z)); dscale = g * z; dbias = g",
)

_declare(
    layer_norm,
    gpu_kernels=GpuKernels(WIDE_ROWS, WIDE_ROWS, has_triton=True),
    tuning_sample={**_AFFINE, "x": _X},
    samples=[{"x": _X}, {**_AFFINE, "epsilon": Draw((), 0.1, 0.2)}],
    stock=_stock_layer_norm,
    math=_CENTERED,
)
_declare(
    rms_norm,
    gpu_kernels=GpuKernels(WIDE_ROWS, WIDE_ROWS, has_triton=True),
    samples=[{"x": _X, "scale": _SCALE}],
    stock=_stock_rms_norm,
    math=Math(
        "r = 1 / sqrt(mean(x**2) + epsilon); z = x * r; out = z * scale",
        "h = g * scale; dx = r * (h - z * mean(h * z)); dscale = g * z",
    ),
)
_declare(
    group_norm, samples=[{**_AFFINE, "num_groups": 2}], stock=_stock_group_norm, math=_CENTERED
)
_declare(batch_norm, samples=[_AFFINE], stock=_stock_batch_norm, math=_CENTERED)
