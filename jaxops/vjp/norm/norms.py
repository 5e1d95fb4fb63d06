"""Layer, RMS, group and batch normalisation: one formula over different axes."""

import contextlib
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._base.checks import as_array, as_axes, as_int, check_known, reject
from jaxops._formula.fusion import Values
from jaxops.vjp.core.call import apply
from jaxops.vjp.core.record import OPS, Draw, Formula, Math, Op, register
from jaxops.vjp.norm import rules as normalize
from jaxops.vjp.norm.rules import Layout

Axes = int | Sequence[int]
_X, _IMAGES = Draw(low=-2, high=4), Draw(("batch", 3, "features"), -2, 4)
_SCALE, _BIAS = Draw(("features",), 0.5, 1.5), Draw(("features",), -1, 1)


_CENTERED = Math(
    ("r = 1 / sqrt(var(x) + epsilon); z = (x - mean(x)) * r; out = z * scale + bias"),
    ("h = g * scale; dx = r * (h - mean(h) - z * mean(h * z)); dscale = g * z; dbias = g"),
)
_UNCENTERED = Math(
    "r = 1 / sqrt(mean(x**2) + epsilon); z = x * r; out = z * scale",
    "h = g * scale; dx = r * (h - z * mean(h * z)); dscale = g * z",
)


def _declare(name: str, stock: Formula, samples: list[Values], has_kernel: bool) -> None:
    def check(values: Values) -> None:
        values["layout"].check(name, values)

    op = Op(
        name,
        normalize.forward,
        normalize.RESIDUALS,
        check,
        stock,
        samples,
        ("scale", "bias"),
        has_kernel,
        math=_UNCENTERED if name == "rms_norm" else _CENTERED,
    )
    register(op)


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
    operands = {"x": as_array(name, "x", x), "scale": scale, "bias": bias, "epsilon": epsilon}
    out = apply(OPS[name], operands, residual, implementation, layout=layout)
    if not layout.axis_names:
        return out
    # Averaged out here, as JAX transposes a collective differently under each kind of map.
    return out[0], *lax.pmean(out[1:], layout.axis_names)


def row_layout(name: str, x: Any, axis: Axes) -> Layout:
    axes = as_axes(name, axis, x)
    return Layout(axes, axes, centers=name == "layer_norm")


def group_layout(x: Any, num_groups: int) -> Layout:
    features = as_axes("group_norm", -1, x)
    groups, shape = as_int("group_norm", "num_groups", num_groups, minimum=1), np.shape(x)
    if shape[-1] % groups:
        reject("group_norm", "num_groups", f"a divisor of the {shape[-1]} channels", groups)
    return Layout((*range(-len(shape), -2), -1), features, groups=groups)


def batch_layout(x: Any, axis: Axes, axis_name: Hashable | None) -> Layout:
    features = as_axes("batch_norm", axis, x)
    others = tuple(axis for axis in range(-np.ndim(x), 0) if axis not in features)
    names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    names = () if axis_name is None else names
    sizes = tuple(map(_axis_size, names))
    return Layout(others, features, axis_names=names, axis_sizes=sizes, returns_statistics=True)


def _affine(x: Array, scale: Array | None, bias: Array | None) -> Array:
    x = x if scale is None else x * scale
    return x if bias is None else x + bias


def _stock_layer_norm(
    x: Array, scale: Array | None = None, bias: Array | None = None, epsilon: float = 1e-6
) -> Array:
    return _affine(jax.nn.standardize(x, epsilon=epsilon), scale, bias)


_declare(
    "layer_norm",
    _stock_layer_norm,
    [{"x": _X}, {"x": _IMAGES, "scale": _SCALE, "bias": _BIAS, "epsilon": Draw((), 0.1, 0.2)}],
    has_kernel=True,
)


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
    saves the same array. The output gives the input back only where ``scale`` is not 0 and
    ``|bias / scale|`` is at most 2896 in float32, 32 in float16 or 11 in bfloat16. Elsewhere the
    gradient is NaN.

    >>> print(jaxops.layer_norm(jnp.array([40000.0, 40002.0]), epsilon=0.0))
    [-1.  1.]
    """
    layout = row_layout("layer_norm", x, axis)
    return apply_norm("layer_norm", x, scale, bias, epsilon, layout, residual, implementation)


def _stock_rms_norm(x: Array, scale: Array | None = None) -> Array:
    return _affine(x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6), scale, None)


_declare("rms_norm", _stock_rms_norm, [{"x": _X, "scale": _SCALE}], has_kernel=True)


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
    with the statistics, or ``"output"``, whose gradient is NaN if any ``scale`` is 0.

    >>> print(jaxops.rms_norm(jnp.array([2.0, -2.0]), epsilon=0.0))
    [ 1. -1.]
    """
    layout = row_layout("rms_norm", x, axis)
    return apply_norm("rms_norm", x, scale, None, epsilon, layout, residual, implementation)


def _stock_group_norm(x: Array, scale: Array, bias: Array, num_groups: int) -> Array:
    groups = x.reshape(len(x), math.prod(x.shape[1:-1]), num_groups, x.shape[-1] // num_groups)
    return _affine(jax.nn.standardize(groups, (1, 3), epsilon=1e-6).reshape(x.shape), scale, bias)


_declare(
    "group_norm",
    _stock_group_norm,
    [{"x": _IMAGES, "scale": _SCALE, "bias": _BIAS, "num_groups": 2}],
    has_kernel=False,
)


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
    layout = group_layout(x, num_groups)
    return apply_norm("group_norm", x, scale, bias, epsilon, layout, residual, implementation)


def _stock_batch_norm(x: Array, scale: Array, bias: Array) -> tuple[Array, Array, Array]:
    axes = tuple(range(x.ndim - 1))
    return _affine(jax.nn.standardize(x, axes), scale, bias), x.mean(axes), x.var(axes)


_declare(
    "batch_norm",
    _stock_batch_norm,
    [{"x": _IMAGES, "scale": _SCALE, "bias": _BIAS}],
    has_kernel=False,
)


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
    layout = batch_layout(x, axis, axis_name)
    return apply_norm("batch_norm", x, scale, bias, epsilon, layout, residual, implementation)


def _axis_size(name: Hashable) -> int:
    with contextlib.suppress(NameError):
        return lax.axis_size(name)
    reject("batch_norm", "axis_name", "an axis of an enclosing shard_map or vmap", repr(name))
