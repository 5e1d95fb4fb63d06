"""The forward and backward rules that all four norms share."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.dtypes import cast, compute_dtype, float_dtype
from jaxops._base.sharding import explicit_spec, mesh_of, with_auto_sharding
from jaxops._dispatch.devices import target_device
from jaxops._formula.fusion import Runner, Values, evaluate, fuse
from jaxops._formula.stable_math import (
    select,
)
from jaxops.vjp.core.call import Call
from jaxops.vjp.core.record import Residual, Saved
from jaxops.vjp.norm import formulas
from jaxops.vjp.norm.layout import Layout

Parameter = Array | float | None
# Both come from compiles of residual blocks for an H100.
_SUMS_THAT_FILL_A_GPU, _LARGE_IMAGE = 8192, 64 * 64


class _Normalized(NamedTuple):
    result: Any  # This is ``out``, or ``(out, mean, variance)``.
    out: Array
    mean: Array | None
    inverse: Array


def _normalize(
    run: Runner, x: Array, scale: Parameter, bias: Parameter, epsilon: Parameter, layout: Layout
) -> _Normalized:
    arrays = [operand for operand in (x, scale, bias) if isinstance(operand, Array)]
    promoted = float_dtype(jnp.result_type(*arrays))
    dtype = promoted if layout.dtype is None else layout.dtype
    wide, shape = compute_dtype(dtype, promoted), x.shape

    # A GPU takes several sums in one pass. A CPU reads the array for each sum anyway.
    on_gpu = target_device([x]).is_gpu
    first_axes = layout.reduced[:1] if on_gpu and _sums_in_two_steps(x, layout) else ()
    formula = functools.partial(
        formulas.normalize, centered=layout.centered, one_pass=on_gpu, first_axes=first_axes
    )

    def fused(x: Array, scale: Parameter, bias: Parameter, epsilon: Parameter) -> Any:
        x = cast(x, float_dtype(x.dtype))
        scale, bias = layout.parameter(scale, shape), layout.parameter(bias, shape)
        rows = tuple(1 if axis in layout.reduced else x.shape[axis] for axis in range(-x.ndim, 0))
        statistics: tuple[str, ...] = ("mean", "inverse") if layout.centered else ("inverse",)
        statistics += ("variance",) if layout.returns_statistics else ()
        outputs = dict.fromkeys(statistics, jax.ShapeDtypeStruct(rows, wide))
        results = fuse(
            run,
            formula,
            {"x": x, "scale": scale, "bias": bias, "epsilon": epsilon},
            outputs | {"out": jax.ShapeDtypeStruct(x.shape, dtype)},
            axes=layout.reduced,
            axis_names=layout.axis_names,
            group_size=layout.group_size,
            row_values=statistics,
        )
        out = results.pop("out")
        return out, {
            n: lax.slice_in_dim(s, 0, None, layout.group_size, -1) for n, s in results.items()
        } if layout.group_size > 1 else results

    if layout.group_size == 1:
        out, statistics = fused(x, scale, bias, epsilon)
    else:
        # A group may straddle devices, which JAX cannot express as the sharding of a reshape.
        spec = explicit_spec(x)
        out_specs = jax.P(*spec), jax.P(*spec[:-1][:1])
        out, statistics = with_auto_sharding(fused, x, scale, bias, epsilon, out_specs=out_specs)
    mean, inverse = statistics.get("mean"), statistics["inverse"]
    if not layout.returns_statistics:
        return _Normalized(out, out, mean, inverse)
    moments = (
        _like(out, statistics[name].squeeze(layout.reduced)) for name in ("mean", "variance")
    )
    return _Normalized((out, *moments), out, mean, inverse)


def _sums_in_two_steps(x: Array, layout: Layout) -> bool:
    """Whether a sum over all of space has too few results to fill a GPU.

    XLA would then store its terms, so one axis is summed first.
    """
    if not layout.is_per_image:
        return False
    results = math.prod(n for axis, n in enumerate(x.shape, -x.ndim) if axis not in layout.reduced)
    devices = max(mesh_of([x]).size, 1)
    return jax.export.is_symbolic_dim(results) or results < _SUMS_THAT_FILL_A_GPU * devices


def _like(out: Array, moment: Array) -> Array:
    """Makes a statistic vary wherever ``out`` does, under ``shard_map`` and under ``vmap``.

    The rules treat it as one device's or one example's part, which the caller then averages.
    """
    tie = (out[..., None][..., :0] > 0).any()  # XLA removes this empty dependence.
    return select(tie, moment, moment)


def forward(x: Array, scale: Parameter, bias: Parameter, epsilon: Parameter, layout: Layout) -> Any:
    return _normalize(evaluate, x, scale, bias, epsilon, layout).result


def _save_input(
    call: Call, x: Array, scale: Parameter, bias: Parameter, epsilon: Parameter, layout: Layout
) -> Saved:
    in_xla = layout.fusible_output and not call.request.names_kernel
    done = _normalize(evaluate if in_xla else call.run_forward, x, scale, bias, epsilon, layout)
    return Saved(
        done.result, {"x": x, "scale": scale}, {"mean": done.mean, "inverse": done.inverse}
    )


def _from_input(
    call: Call,
    g: Any,
    x: Array,
    scale: Parameter,
    mean: Array | None,
    inverse: Array,
    layout: Layout,
) -> Values:
    statistics = {"mean": mean, "inverse": inverse}
    formula = functools.partial(formulas.gradients_from_input, grouped=layout.group_size > 1)
    return _backward(call, g, layout, formula, {"x": x}, {"scale": scale}, statistics)


def _save_output(
    call: Call, x: Array, scale: Parameter, bias: Parameter, epsilon: Parameter, layout: Layout
) -> Saved:
    done = _normalize(call.run_forward, x, scale, bias, epsilon, layout)
    reused = {"out": done.out, "scale": scale, "bias": bias}
    return Saved(done.result, reused, {"inverse": done.inverse})


def _from_output(
    call: Call,
    g: Any,
    out: Array,
    scale: Parameter,
    bias: Parameter,
    inverse: Array,
    layout: Layout,
) -> Values:
    parameters = {"scale": scale, "bias": bias}
    formula = functools.partial(formulas.gradients_from_output, out_dtype=out.dtype)
    return _backward(call, g, layout, formula, {"out": out}, parameters, {"inverse": inverse})


def _backward(
    call: Call,
    cotangent: Any,
    layout: Layout,
    formula: Callable[..., Values],
    elements: Mapping[str, Array],
    parameters: Mapping[str, Parameter],
    statistics: Mapping[str, Array | None],
) -> Values:
    """``formula`` reads ``elements``, which are shaped like ``x``, and the other two by name."""
    (element,) = elements.values()
    shape, types = element.shape, call.gradient_types()
    g, g_mean, g_variance = cotangent if layout.returns_statistics else (cotangent, None, None)
    g = jnp.zeros_like(element, compute_dtype(element.dtype)) if g is None else g

    given = (call.types[name].shape for name in ("scale", "bias") if name in call.types)
    parameter_shapes = [layout.parameter_shape(parameter, shape) for parameter in given]
    shared_axes = tuple(a for a in layout.reduced if all(p[a] == 1 for p in parameter_shapes))
    if 0 in shape:  # An empty row has NaN statistics, which must not multiply its sums of 0.
        shared_axes = ()

    device = call.request.device
    # Older cards widen 16-bit arithmetic, and XLA stores wide terms for a joined or a whole sum.
    from_hopper_on = (device.compute_capability or 0) >= 90
    in_two_steps = _sums_in_two_steps(element, layout) if from_hopper_on else layout.is_per_image
    if device.is_gpu and in_two_steps:
        shared_axes = shared_axes[:1]

    count = math.prod(shape[axis] for axis in layout.reduced)
    # For these XLA stores nothing extra anyway, and the guard would stop dx fusing with a sum.
    is_large_image = (
        layout.is_per_image and not jax.export.is_symbolic_dim(count) and count > _LARGE_IMAGE
    )

    def per_element(part: Array | None) -> Array | None:
        return None if part is None else jnp.expand_dims(part / count, layout.reduced)

    def output_type(name: str) -> jax.ShapeDtypeStruct:
        if name in ("scale", "bias"):
            return types[name].update(shape=layout.parameter_shape(types[name].shape, shape))
        return types[name]

    def fused(elements: Values, parameters: Values, statistics: Values) -> Values:
        operands = {**elements, **{n: layout.parameter(p, shape) for n, p in parameters.items()}}
        if layout.group_size > 1:
            statistics = jax.tree.map(lambda part: part.repeat(layout.group_size, -1), statistics)
        results = fuse(
            call.run_backward,
            functools.partial(formula, centered=layout.centered, shared_axes=shared_axes),
            {**operands, **statistics},
            {name: output_type(name) for name in types},
            recomputes_from=() if is_large_image else ("x",),
            joins_sums=layout.is_per_image and from_hopper_on,
            axes=layout.reduced,
            axis_names=layout.axis_names,
            group_size=layout.group_size,
        )
        return {name: result.reshape(types[name].shape) for name, result in results.items()}

    of_statistics = {"g_mean": per_element(g_mean), "g_variance": per_element(g_variance)}
    arguments = {"g": g, **elements}, parameters, {**statistics, **of_statistics}
    if layout.group_size == 1:
        return fused(*arguments)
    return with_auto_sharding(fused, *arguments, out_specs={n: call.spec(n) for n in types})


RESIDUALS = {
    "input": Residual(_save_input, _from_input, recomputes=True, barriers_on_gpu=False),
    "output": Residual(_save_output, _from_output, recomputes=True),
}
