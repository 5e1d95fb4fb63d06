"""``softmax(query @ key.T) @ value`` becomes ``dot_product_attention``, which repeats the scores.

The match goes back from the second product. Each axis is named by its position in the weights, so
the order of the axes, and any transposes between the products, do not matter.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._base.dtypes import compute_dtype
from jaxops._base.options import wants_autodiff
from jaxops._lean.cost.target import Target
from jaxops._lean.graph.graph import Step, Value, made_by, unbroadcast
from jaxops._lean.options import patterns
from jaxops._lean.options.patterns import Read, Readers, Replacement, free_axes
from jaxops.vjp.attention.dot_product_attention import attend
from jaxops.vjp.attention.operands import Operands, Window

_FEATURES = -1  # The name of the axis that the weights do not have.
_HIDDEN = -1e9  # A score this low has a weight of exactly 0 beside any that a model makes.


class _Named(NamedTuple):
    """``value``, reshaped to ``shape``, has axes with these ``names``."""

    value: Value
    names: Sequence[int]
    shape: Sequence[int]


class _Scores(NamedTuple):
    """``product``, scaled and capped, with a ``bias`` or else ``fill`` where ``mask`` hides it.

    ``dtype`` is the least precise that they have from then on.
    """

    product: _Named
    scale: float
    cap: float | None
    dtype: Any
    bias: _Named | None = None
    mask: _Named | None = None
    hides_where: bool = False
    fill: float = 0.0


def match(step: Step, reads: Readers, target: Target) -> Replacement | None:
    if not patterns.is_plain_product(step.outputs[0]):
        return None
    return _match(step, 0, target) or _match(step, 1, target)


def _match(second: Step, side: int, target: Target) -> Replacement | None:
    """``side`` is that of the weights in the second product."""
    weights, (summed, shared) = second.inputs[side], second.params["dimension_numbers"]
    keys, others = summed[side][0], free_axes(second, side)
    logits = _softmax_input(_unarranged(weights, range(len(weights.shape))), keys)
    scores = logits and _scores(logits)
    if not scores or not others or len(free_axes(second, 1 - side)) != 1:
        return None
    first = scores.product.value.maker
    key, query = sorted(_factors(scores.product), key=lambda factor: keys not in factor.names)
    if set(key.names) != {*shared[side], keys, _FEATURES} or keys in query.names:
        return None
    if set(query.names) != {*shared[side], *others, _FEATURES}:
        return None
    names = dict(zip((*shared[1 - side], *summed[1 - side]), (*shared[side], keys), strict=True))
    value = _named(second.inputs[1 - side], names)

    # The longest of the other axes is that of the queries, and the rest are groups of heads.
    *groups, queries = sorted(others, key=weights.shape.__getitem__)
    outer = [name for name in query.names if name in shared[side]]
    batch, heads = (outer[:-1], outer[-1:]) if len(outer) > 1 else (outer, [])
    layout = _Layout(weights.shape, batch, heads, groups, queries, keys)
    if weights.size <= query.value.size + key.value.size:
        return None
    free = [others, [_FEATURES]] if side == 0 else [[_FEATURES], others]
    out = _Named(second.outputs[0], [*shared[side], *free[0], *free[1]], second.outputs[0].shape)
    operands = [part and part.value for part in (query, key, value, scores.bias, scores.mask)]
    function = functools.partial(_attention, target, layout, scores, query, key, value, out)
    return Replacement(out.value, function, operands, first.outputs, first.flops)


class _Layout(NamedTuple):
    """The names of the axes that make up each axis of the op's operands."""

    sizes: Sequence[int]
    batch: list[int]
    heads: list[int]
    groups: list[int]
    queries: int
    keys: int

    def merged(self, named: _Named, read: Read, *axes: list[int]) -> Array:
        """The array with one axis for each list of names, of size 1 if it broadcasts along all."""
        order = [named.names.index(name) for names in axes for name in names]
        sizes = dict(zip(named.names, named.shape, strict=True))
        for names in axes:
            if len(names) > 1 and any(sizes[name] > 1 for name in names):
                sizes |= {name: self.sizes[name] for name in names}
        array = read(named.value).reshape(named.shape).transpose(order)
        array = jnp.broadcast_to(array, [sizes[name] for names in axes for name in names])
        return array.reshape([math.prod(sizes[name] for name in names) for names in axes])


def _attention(
    target: Target,
    layout: _Layout,
    scores: _Scores,
    query: _Named,
    key: _Named,
    value: _Named,
    out: _Named,
    read: Read,
) -> Array:
    _, batch, heads, groups, queries, keys = layout
    per_query = batch, [queries], heads + groups, [_FEATURES]
    per_key = batch, [keys], heads, [_FEATURES]
    per_score = batch, heads + groups, [queries], [keys]
    bias: Any = scores.bias and layout.merged(scores.bias, read, *per_score)
    mask: Any = scores.mask and layout.merged(scores.mask, read, *per_score) != scores.hides_where
    operands = Operands(
        layout.merged(query, read, *per_query),
        layout.merged(key, read, *per_key),
        layout.merged(value, read, *per_key),
        bias,
        mask,
        softcap=scores.cap,
    )
    # cuDNN can make NaN of a bias or mask, so it gets none here, even if a scope prefers it.
    avoids_cudnn = (bias is not None or mask is not None) and not wants_autodiff(None)
    implementation = "xla" if avoids_cudnn else None
    # Rounding decides the weights of a row that a bias hides whole.
    rounding = _rounding(scores.dtype, target)
    options: Any = {"averages_empty_rows": True, "sum_dtype": None if bias is None else rounding}
    mixed = attend(operands, scores.scale, Window(), None, implementation, **options)
    if bias is not None or _is_minus_infinity(np.array(scores.fill), rounding):
        # The softmax of a row with nothing but -inf is NaN.
        is_hidden = ~mask if bias is None else _is_minus_infinity(bias, rounding)
        is_empty = is_hidden.all(-1, keepdims=True)
        mixed *= jnp.where(is_empty.swapaxes(1, 2), jnp.nan, 1).astype(mixed.dtype)
    names = [name for axis in per_query for name in axis]
    mixed = mixed.reshape([out.shape[out.names.index(name)] for name in names])
    return mixed.transpose([*map(names.index, out.names)]).astype(out.value.aval.dtype)


def _rounding(dtype: Any, target: Target) -> Any:
    """What XLA rounds a sum of this dtype to, if it is narrow. A CPU keeps bfloat16 in float32."""
    is_rounded = dtype == jnp.float16 or (dtype == jnp.bfloat16 and target.is_gpu)
    return dtype if is_rounded else None


def _is_minus_infinity(array: Any, rounding: Any) -> Any:
    with np.errstate(over="ignore"):
        return (array if rounding is None else array.astype(rounding)) == -math.inf


def _named(value: Value, names: dict[int, int]) -> _Named:
    return _Named(value, [names.get(a, _FEATURES) for a in range(len(value.shape))], value.shape)


def _factors(product: _Named) -> list[_Named]:
    """A product's result has the shared axes, then the other axes of each operand."""
    step, remaining = product.value.maker, iter(product.names)
    shared = step.params["dimension_numbers"][1]
    names = [next(remaining) for _ in shared[0]]
    return [
        _named(
            operand,
            dict(zip(shared[side], names, strict=True))
            | {axis: next(remaining) for axis in free_axes(step, side)},
        )
        for side, operand in enumerate(step.inputs)
    ]


def _unarranged(value: Value, names: Sequence[int]) -> _Named:
    """Go back through casts and transposes, and into JAX's softmax."""
    while (step := value.step) is not None:
        if step.name == "transpose":
            order = step.params["permutation"]
            value, names = step.inputs[0], [names[order.index(axis)] for axis in range(len(order))]
        elif (earlier := patterns.source(value)) is not value and earlier.shape == value.shape:
            value = earlier
        else:
            break
    return _Named(value, list(names), value.shape)


def _softmax_input(weights: _Named, keys: int) -> _Named | None:
    """``x``, where the weights are ``e / e.sum(keys)`` and ``e`` is ``exp(x - shift)``."""
    if (division := made_by(weights.value, "div")) is None:
        return None
    axis = weights.names.index(keys)
    per_row = tuple(1 if each == axis else n for each, n in enumerate(weights.shape))
    exponentials, (divisor, shape) = division.inputs[0], unbroadcast(division.inputs[1])
    total = made_by(patterns.source(divisor), "reduce_sum")
    exp = made_by(exponentials, "exp")
    if not (total and exp) or shape != per_row or total.params["axes"] != (axis,):
        return None
    summed = total.inputs[0]
    if patterns.source(summed) is not exponentials or summed.shape != weights.shape:
        return None
    shifted = made_by(exp.inputs[0], "sub")
    if shifted is None or unbroadcast(shifted.inputs[1])[1] != per_row:
        return None
    x = shifted.inputs[0]
    return weights._replace(value=x) if x.shape == weights.shape else None


def _scores(softmax_input: _Named) -> _Scores | None:
    """A bias and a mask together are left alone: a large bias could outweigh the mask's fill."""
    logits = _unarranged(softmax_input.value, softmax_input.names)

    def product(value: Value, **rest: Any) -> _Scores | None:
        outer = _unarranged(value, logits.names)
        inner, scale, cap = patterns.uncapped(outer.value)
        found = _unarranged(inner, outer.names)
        if value.shape != logits.shape or not patterns.is_plain_product(found.value):
            return None
        dtype = _least_precise_dtype(logits.value, softmax_input.value)
        # The op would add a float64 bias in the float32 of its product.
        is_too_wide = dtype.itemsize > compute_dtype(found.value.aval.dtype).itemsize
        return None if is_too_wide else _Scores(found, scale, cap, dtype, **rest)

    def compact(value: Value) -> _Named:
        value, shape = unbroadcast(value)
        return _Named(value, logits.names, shape or (1,) * len(logits.shape))

    if (select := made_by(logits.value, "select_n")) and select.inputs[0].has_dtype(jnp.bool_):
        mask, *cases = select.inputs
        for hides_where, case in enumerate(cases):
            fill = patterns.number(case)
            if fill is not None and fill <= max(
                0.99 * _HIDDEN, float(jnp.finfo(case.aval.dtype).min)
            ):
                rest = {"mask": compact(mask), "hides_where": bool(hides_where), "fill": fill}
                return product(cases[1 - hides_where], **rest)
    if add := made_by(logits.value, "add"):
        first, second = add.inputs
        return product(first, bias=compact(second)) or product(second, bias=compact(first))
    return product(logits.value)


def _least_precise_dtype(first: Value, last: Value) -> Any:
    """Among the casts and transposes that lead from ``first`` to ``last``."""
    dtypes = [first.aval.dtype]
    while last is not first:
        dtypes.append(last.aval.dtype)
        last = last.maker.inputs[0]
    return min(dtypes, key=lambda dtype: jnp.finfo(dtype).nmant)
