"""The forward and backward passes that all four norms share."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.checks import broadcasts_to, reject
from jaxops._base.compat import bound_axes
from jaxops._base.dtypes import cast, compute_dtype, float_dtype
from jaxops._base.shapes import Shape, with_rank
from jaxops._base.sharding import explicit_spec, with_auto_sharding
from jaxops._formula.fusion import Backend, Values
from jaxops._formula.stable_math import select
from jaxops.vjp.core.record import Call, Residual, Saved, fuse_forward

_PARAMETERS = ("scale", "bias")


class Layout(NamedTuple):
    """What tells the norms apart. All axes are negative."""

    reduced: tuple[int, ...]  # counted after the last axis is split into groups
    features: tuple[int, ...]  # the axes that scale and bias lie along
    centers: bool = True
    groups: int | None = None
    axis_names: tuple[Any, ...] = ()
    axis_sizes: tuple[int, ...] = ()
    returns_statistics: bool = False
    dtype: Any = None  # of the result, if not the promoted dtype of the operands

    def feature_shape(self, shape: Shape) -> Shape:
        return tuple(shape[axis] for axis in sorted(self.features))

    def view(self, name: str, shape: Shape, x_shape: Shape) -> Shape:
        """The shape in which the array called ``name`` enters the formulas."""
        if name in _PARAMETERS and shape == self.feature_shape(x_shape):
            shape = tuple(x_shape[a] if a in self.features else 1 for a in range(-len(x_shape), 0))
        if self.groups is None or name in ("mean", "inverse"):
            return shape
        *leading, channels = with_rank(shape, 1)
        return (
            (*leading, 1, 1) if channels == 1 else (*leading, self.groups, channels // self.groups)
        )

    def viewed(self, arrays: Values, x_shape: Shape) -> dict[str, Any]:
        return {
            n: jnp.reshape(a, self.view(n, jnp.shape(a), x_shape))
            for n, a in arrays.items()
            if a is not None
        }

    def check(self, op: str, values: Values) -> None:
        x_shape = values["x"].shape
        features = self.feature_shape(x_shape)
        for name in (name for name in _PARAMETERS if values[name] is not None):
            if (shape := jnp.shape(values[name])) != features and not broadcasts_to(shape, x_shape):
                reject(
                    op,
                    name,
                    f"of shape {features}, or broadcastable to {x_shape}",
                    f"shape {shape}",
                )
        if jnp.ndim(values["epsilon"]):
            reject(op, "epsilon", "a scalar", f"shape {jnp.shape(values['epsilon'])}")


def _standardize(values: Values) -> Values:
    backend, centered, results = values["backend"], values["x"], {}
    if values["layout"].centers:
        # In a pass of its own: mean(x²) - mean(x)² cancels when the mean is large.
        (results["mean"],) = _means(backend, centered)
        centered = centered - results["mean"]
    results["inverse"] = lax.rsqrt(_means(backend, centered * centered)[0] + values["epsilon"])
    out = centered * results["inverse"] * _or(values["scale"], 1.0) + _or(values["bias"], 0.0)
    return results | {"out": out}


def _normalize(call: Call | None, values: Values, arrays: Values) -> tuple[Any, dict[str, Array]]:
    """The op's result, and the statistics that its backward pass reads."""
    layout, shape = values["layout"], arrays["x"].shape
    promoted = float_dtype(jnp.result_type(*(a for n, a in arrays.items() if n != "epsilon")))
    dtype = promoted if layout.dtype is None else layout.dtype
    wide = compute_dtype(dtype, promoted)
    arrays = layout.viewed(arrays, shape)
    x = arrays["x"] = cast(arrays["x"], float_dtype(arrays["x"].dtype))
    rows = tuple(1 if axis in layout.reduced else x.shape[axis] for axis in range(-x.ndim, 0))
    names = ("mean", "inverse") if layout.centers else ("inverse",)
    outputs = dict.fromkeys(names, jax.ShapeDtypeStruct(rows, wide))
    statistics = fuse_forward(
        call,
        _standardize,
        values,
        arrays,
        outputs | {"out": jax.ShapeDtypeStruct(x.shape, dtype)},
        axes=layout.reduced,
        axis_names=layout.axis_names,
        row_values=names,
    )
    out = statistics.pop("out").reshape(shape)
    if not layout.returns_statistics:
        return out, statistics
    # Under a vmap over scale alone, JAX would count the cotangent of an unbatched output once per
    # example. This empty dependence on out, which XLA removes, batches all outputs alike.
    tie = (out[..., None][..., :0] > 0).any()
    x = cast(x, wide)
    moments = (term.mean(layout.reduced) for term in (x, jnp.square(x - statistics["mean"])))
    return (out, *(select(tie, moment, moment) for moment in moments)), statistics


def _means(backend: Backend, *terms: Array) -> list[Array]:
    return [total / backend.count for total in backend.sum(*terms)]


def _run(values: Values, call: Call | None = None) -> tuple[Any, dict[str, Array]]:
    arrays = {n: values[n] for n in ("x", *_PARAMETERS, "epsilon") if isinstance(values[n], Array)}
    function = functools.partial(_normalize, call, values)
    if values["layout"].groups is None:
        return function(arrays)
    # A group may straddle devices, which JAX cannot express as the sharding of a reshape.
    spec = explicit_spec(values["x"])
    return with_auto_sharding(function, arrays, out_specs=(jax.P(*spec), jax.P(*spec[:-1][:1])))


def forward(values: Values) -> Any:
    return _run(values)[0]


def _arrays(call: Call, values: Values, *names: str) -> dict[str, Array]:
    return {name: values[name] for name in names if name in call.types}


def _save_input(call: Call, values: Values) -> Saved:
    out, statistics = _run(values, call)
    return Saved(out, _arrays(call, values, "x", "scale"), statistics)


def _save_output(call: Call, values: Values) -> Saved:
    out, statistics = _run(values, call)
    kept = {"out": jax.tree.leaves(out)[0], **_arrays(call, values, *_PARAMETERS)}
    return Saved(out, kept, {"inverse": statistics["inverse"]})


def _or(value: Any, default: float) -> Any:
    return default if value is None else value


def _standardized(values: Values, dtype: Any) -> Array:
    if "x" in values:
        return (values["x"] - values.get("mean", 0)) * values["inverse"]
    scale, bias = _or(values.get("scale"), 1.0), _or(values.get("bias"), 0.0)
    # Rounding an output that the bias dominates leaves under half of the input's digits.
    info = jnp.finfo(dtype)
    lost = jnp.abs(scale) < math.sqrt(info.eps) * jnp.maximum(jnp.abs(bias), float(info.tiny))
    lost |= scale == 0  # that bound can underflow
    return (values["out"] - bias) * select(lost, jnp.nan, 1 / scale)


def _gradients(dtype: Any, values: Values) -> Values:
    layout, backend, g, inverse = (values[n] for n in ("layout", "backend", "g", "inverse"))
    standardized = _standardized(values, dtype)
    scaled = g * _or(values.get("scale"), 1.0)
    along, *level = _means(backend, scaled * standardized, *[scaled] * layout.centers)
    dx = inverse * (scaled - sum(level) - standardized * along)
    if "g_mean" in values:
        dx += values["g_mean"]
    if "g_variance" in values:
        dx += 2 * values["g_variance"] * standardized / inverse
    epsilon = -0.5 * inverse * inverse * scaled * standardized
    return {"x": dx, "scale": g * standardized, "bias": g, "epsilon": epsilon}


def _backward(call: Call, saved: Values, g: Any) -> Values:
    layout, shape = call.settings["layout"], call.types["x"].shape
    g, *of_statistics = g if layout.returns_statistics else [g]
    dtype = saved.get("out", saved["inverse"]).dtype
    arrays = {
        **saved,
        "g": jnp.zeros_like(saved.get("x", saved.get("out")), dtype) if g is None else g,
    }
    for name, cotangent in zip(("g_mean", "g_variance"), of_statistics, strict=False):
        if cotangent is not None:
            count = math.prod(shape[axis] for axis in layout.reduced)
            arrays[name] = jnp.expand_dims(cotangent / count, layout.reduced)

    def fused(arrays: Values) -> Values:
        outputs = {
            n: o.update(shape=layout.view(n, o.shape, shape))
            for n, o in call.like(*call.wanted).items()
        }
        formula = functools.partial(_gradients, dtype)
        results = call.fuse(
            formula,
            layout.viewed(arrays, shape),
            outputs,
            axes=layout.reduced,
            axis_names=layout.axis_names,
        )
        return {name: result.reshape(call.types[name].shape) for name, result in results.items()}

    if layout.groups is not None:
        return with_auto_sharding(fused, arrays, out_specs=call.specs())
    with bound_axes(dict(zip(layout.axis_names, layout.axis_sizes, strict=True))):
        return fused(arrays)


RESIDUALS = {
    "input": Residual(_save_input, _backward, recomputes=True),
    "output": Residual(_save_output, _backward, recomputes=True),
}
