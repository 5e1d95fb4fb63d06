"""The forward and backward rules that all four norms share."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._base.dtypes import cast, compute_dtype, float_dtype
from jaxops._base.sharding import explicit_spec, with_auto_sharding
from jaxops._formula.fusion import Runner, Values, evaluate, fuse
from jaxops._formula.stable_math import (
    select,
)
from jaxops.vjp.core.call import Call
from jaxops.vjp.core.record import Residual, Saved
from jaxops.vjp.norm import formulas
from jaxops.vjp.norm.layout import Layout

Parameter = Array | float | None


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

    def fused(x: Array, scale: Parameter, bias: Parameter, epsilon: Parameter) -> Any:
        x = layout.grouped(cast(x, float_dtype(x.dtype)))
        scale, bias = layout.parameter(scale, shape), layout.parameter(bias, shape)
        rows = tuple(1 if axis in layout.reduced else x.shape[axis] for axis in range(-x.ndim, 0))
        statistics = ("mean", "inverse") if layout.centered else ("inverse",)
        outputs = dict.fromkeys(statistics, jax.ShapeDtypeStruct(rows, wide))
        results = fuse(
            run,
            functools.partial(formulas.normalize, centered=layout.centered),
            {"x": x, "scale": scale, "bias": bias, "epsilon": epsilon},
            outputs | {"out": jax.ShapeDtypeStruct(x.shape, dtype)},
            axes=layout.reduced,
            axis_names=layout.axis_names,
            row_values=statistics,
        )
        return results.pop("out").reshape(shape), results

    if layout.groups is None:
        out, statistics = fused(x, scale, bias, epsilon)
    else:
        # A group may straddle devices, which JAX cannot express as the sharding of a reshape.
        spec = explicit_spec(x)
        out_specs = jax.P(*spec), jax.P(*spec[:-1][:1])
        out, statistics = with_auto_sharding(fused, x, scale, bias, epsilon, out_specs=out_specs)
    mean, inverse = statistics.get("mean"), statistics["inverse"]
    result = (
        (out, *_moments(cast(x, wide), mean, out, layout)) if layout.returns_statistics else out
    )
    return _Normalized(result, out, mean, inverse)


def _moments(x: Array, mean: Array, out: Array, layout: Layout) -> list[Array]:
    """This device's part of the mean and the variance."""
    # Under a vmap over the scale alone, the rules map every output. This empty dependence on
    # out, which XLA removes, makes the forward pass agree with them.
    tie = (out[..., None][..., :0] > 0).any()
    moments = (term.mean(layout.reduced) for term in (x, jnp.square(x - mean)))
    return [select(tie, moment, moment) for moment in moments]


def forward(x: Array, scale: Parameter, bias: Parameter, epsilon: Parameter, layout: Layout) -> Any:
    return _normalize(evaluate, x, scale, bias, epsilon, layout).result


def _save_input(
    call: Call, x: Array, scale: Parameter, bias: Parameter, epsilon: Parameter, layout: Layout
) -> Saved:
    done = _normalize(call.run_forward, x, scale, bias, epsilon, layout)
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
    formula = formulas.gradients_from_input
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

    def per_element(part: Array | None) -> Array | None:
        count = math.prod(shape[axis] for axis in layout.reduced)
        return None if part is None else jnp.expand_dims(part / count, layout.reduced)

    def grouped_type(name: str) -> jax.ShapeDtypeStruct:
        if name in ("scale", "bias"):
            return types[name].update(shape=layout.parameter_shape(types[name].shape, shape))
        return types[name].update(shape=layout.grouped_shape(types[name].shape))

    def fused(elements: Values, parameters: Values, statistics: Values) -> Values:
        operands = {name: layout.grouped(array) for name, array in elements.items()}
        operands |= {name: layout.parameter(value, shape) for name, value in parameters.items()}
        results = fuse(
            call.run_backward,
            functools.partial(formula, centered=layout.centered),
            {**operands, **statistics},
            {name: grouped_type(name) for name in types},
            axes=layout.reduced,
            axis_names=layout.axis_names,
        )
        return {name: result.reshape(types[name].shape) for name, result in results.items()}

    of_statistics = {"g_mean": per_element(g_mean), "g_variance": per_element(g_variance)}
    arguments = {"g": g, **elements}, parameters, {**statistics, **of_statistics}
    if layout.groups is None:
        return fused(*arguments)
    return with_auto_sharding(fused, *arguments, out_specs={n: call.spec(n) for n in types})


RESIDUALS = {
    "input": Residual(_save_input, _from_input, recomputes=True),
    "output": Residual(_save_output, _from_output, recomputes=True),
}
