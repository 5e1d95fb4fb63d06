"""``softmax(query @ key.T) @ value`` becomes ``dot_product_attention``, which repeats the scores.

Tiles free the same memory for any attention. The op is for what it alone can do: reach cuDNN, and
skip the blocks that a causal or a sliding mask hides.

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

from jaxops._lean.cost.target import Target
from jaxops._lean.graph.constants import number
from jaxops._lean.graph.graph import Step, Value, made_by, unbroadcast
from jaxops._lean.options import patterns, windows
from jaxops._lean.options.patterns import Read, Replacement, free_axes
from jaxops.vjp.attention.dot_product_attention import attend
from jaxops.vjp.attention.operands import Operands, Window

_FEATURES = -1  # The name of the axis that the weights do not have.
_HIDDEN = -1e9  # A score this low has a weight of exactly 0 beside any that a model makes.


class _Named(NamedTuple):
    """``value`` has axes with these ``names``."""

    value: Value
    names: Sequence[int]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape


class _Scores(NamedTuple):
    """``product``, scaled and capped, and hidden outside ``window``."""

    product: _Named
    scale: float
    cap: float | None
    window: Window


def match(step: Step, target: Target) -> Replacement | None:
    if not patterns.is_plain_product(step.outputs[0]):
        return None
    return _match(step, 0) or _match(step, 1)


def _match(second: Step, side: int) -> Replacement | None:
    """``side`` is that of the weights in the second product."""
    weights, (summed, shared) = second.inputs[side], second.params["dimension_numbers"]
    keys, others = summed[side][0], free_axes(second, side)
    if not others or len(free_axes(second, 1 - side)) != 1:
        return None
    # The longest of the other axes is that of the queries, and the rest are groups of heads.
    *groups, queries = sorted(others, key=weights.shape.__getitem__)
    logits = _softmax_input(_unarranged(weights, range(len(weights.shape))), keys)
    if not (scores := logits and _scores(logits, queries, keys)):
        return None
    first = scores.product.value.maker
    key, query = sorted(_factors(scores.product), key=lambda factor: keys not in factor.names)
    if set(key.names) != {*shared[side], keys, _FEATURES} or keys in query.names:
        return None
    if set(query.names) != {*shared[side], *others, _FEATURES}:
        return None
    names = dict(zip((*shared[1 - side], *summed[1 - side]), (*shared[side], keys), strict=True))
    value = _named(second.inputs[1 - side], names)

    outer = [name for name in query.names if name in shared[side]]
    batch, heads = (outer[:-1], outer[-1:]) if len(outer) > 1 else (outer, [])
    layout = _Layout(batch, heads, groups, queries, keys)
    if weights.size <= query.value.size + key.value.size:
        return None
    free = [others, [_FEATURES]] if side == 0 else [[_FEATURES], others]
    out = _Named(second.outputs[0], [*shared[side], *free[0], *free[1]])
    operands = [part.value for part in (query, key, value)]
    function = functools.partial(_attention, layout, scores, query, key, value, out)
    return Replacement(out.value, function, operands, first.outputs, first.flops)


class _Layout(NamedTuple):
    """The names of the axes that make up each axis of the op's operands."""

    batch: list[int]
    heads: list[int]
    groups: list[int]
    queries: int
    keys: int


def _merged(named: _Named, read: Read, *axes: list[int]) -> Array:
    """The array with one axis for each list of names."""
    sizes = dict(zip(named.names, named.shape, strict=True))
    array = read(named.value).transpose([named.names.index(n) for names in axes for n in names])
    return array.reshape([math.prod(sizes[name] for name in names) for names in axes])


def _attention(
    layout: _Layout,
    scores: _Scores,
    query: _Named,
    key: _Named,
    value: _Named,
    out: _Named,
    read: Read,
) -> Array:
    batch, heads, groups, queries, keys = layout
    per_query = batch, [queries], heads + groups, [_FEATURES]
    per_key = batch, [keys], heads, [_FEATURES]
    operands = Operands(
        _merged(query, read, *per_query),
        _merged(key, read, *per_key),
        _merged(value, read, *per_key),
        softcap=scores.cap,
    )
    mixed = attend(operands, scores.scale, scores.window, None, None)
    names = [name for axis in per_query for name in axis]
    mixed = mixed.reshape([out.shape[out.names.index(name)] for name in names])
    return mixed.transpose([*map(names.index, out.names)]).astype(out.value.aval.dtype)


def _named(value: Value, names: dict[int, int]) -> _Named:
    return _Named(value, [names.get(a, _FEATURES) for a in range(len(value.shape))])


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
    return _Named(value, list(names))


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


def _scores(softmax_input: _Named, queries: int, keys: int) -> _Scores | None:
    logits = _unarranged(softmax_input.value, softmax_input.names)
    roles = [{queries: windows.QUERIES, keys: windows.KEYS}.get(name) for name in logits.names]
    lengths = logits.shape[logits.names.index(queries)], logits.shape[logits.names.index(keys)]
    lowest = max(0.99 * _HIDDEN, float(jnp.finfo(logits.value.aval.dtype).min))

    def product(value: Value, window: Window | None) -> _Scores | None:
        outer = _unarranged(value, logits.names)
        inner, scale, cap = patterns.uncapped(outer.value)
        found = _unarranged(inner, outer.names)
        if value.shape != logits.shape or not patterns.is_plain_product(found.value):
            return None
        return None if window is None else _Scores(found, scale, cap, window)

    def adds_nothing(bias: np.ndarray) -> Any:
        return bias == 0 if ((bias == 0) | (bias.astype(float) <= lowest)).all() else None

    if (select := made_by(logits.value, "select_n")) and select.inputs[0].has_dtype(jnp.bool_):
        mask, *cases = select.inputs
        for hides_where, case in enumerate(cases):
            if (fill := number(case)) is not None and fill <= lowest:
                shows = functools.partial(np.not_equal, bool(hides_where))
                window = windows.window_of(mask, roles[: len(mask.shape)], lengths, shows)
                return product(cases[1 - hides_where], window)
    if add := made_by(logits.value, "add"):
        for scores, bias in (add.inputs, add.inputs[::-1]):
            window = windows.window_of(bias, roles[: len(bias.shape)], lengths, adds_nothing)
            if window is not None:
                return product(scores, window)
    return product(logits.value, Window())
