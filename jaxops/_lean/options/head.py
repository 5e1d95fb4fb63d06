"""A product that feeds a softmax cross-entropy becomes ``linear_cross_entropy``.

If the rows' losses are only masked, weighted and summed, the op forms its gradients in the forward
pass, and no product is repeated.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from jaxops._base.dtypes import compute_dtype, is_float, widen
from jaxops._lean.cost.target import Target
from jaxops._lean.graph.graph import Graph, Step, Value, inlined, made_by, unbroadcast
from jaxops._lean.graph.jaxprs import bind, evaluate, traced
from jaxops._lean.options import cross_entropy, patterns
from jaxops._lean.options.patterns import Read, Readers, Replacement
from jaxops.vjp.loss.entropy import IGNORED, NO_TARGET
from jaxops.vjp.loss.head import Operands, Settings
from jaxops.vjp.loss.linear_cross_entropy import head_loss
from jaxops.vjp.loss.plan import Split

_FEWEST_LOGITS = 2**18
_TOKENS_PER_SUM = 768  # This is below the op's default, as the chunk adds to a whole model's peak.
# By step, the operands in which it is linear. A constant may be added.
_LINEAR = {
    **dict.fromkeys(("neg", "div", "reduce_sum", "reshape", "squeeze", "slice", "transpose"), (0,)),
    **dict.fromkeys(("add", "sub", "mul"), (0, 1)),
    "select_n": (1, 2),
}


class _Logits(NamedTuple):
    """``cap((arrange(hidden) @ kernel + bias) * scale)``. The product's operands may be swapped."""

    product: Step
    kernel_side: int
    arrange: list[Callable[[Array], Array]]
    bias: Value | None
    scale: float
    cap: float | None


def match(step: Step, reads: Readers, target: Target) -> Replacement | None:
    loss = cross_entropy.find(step, reads)
    logits = loss and _logits(loss.logits)
    if not loss or not logits or not _pays(logits, loss.logits):
        return None
    rows, tail = loss.rows, []
    if loss.pick.outside == "zero":
        if (summed := _sum_over_classes(rows, reads)) is None:
            return None
        rows, tail = summed.inputs[0], [*summed.steps]
    first = result = tail[-1].outputs[0] if tail else rows
    sums = tail.copy()
    while result.shape and (following := _linear_reader(result, reads)):
        sums.append(following)
        result = following.outputs[0]
    # A product in float16 needs the cotangent first, since a loss scale keeps it in range.
    is_summed = not result.shape and logits.product.inputs[0].aval.dtype != jnp.float16
    tail, result = (sums, result) if is_summed else (tail, first)
    chain = {rows, *(each.outputs[0] for each in tail)}
    others = [
        *{
            value: None
            for each in tail
            for value in each.inputs
            if value not in chain and value.constant is None
        }
    ]
    weigh = Graph([rows, *others], tail, [result])
    return Replacement(
        result,
        functools.partial(_loss, loss, logits, weigh, is_summed, _split(loss.logits, target)),
        [*logits.product.inputs, logits.bias, loss.pick.labels, *others],
        logits.product.outputs,
        0 if is_summed else logits.product.flops,
    )


def _split(logits: Value, target: Target) -> Split | None:
    """How the logits lie on a mesh, if constraints tell that for each of its Auto axes."""
    mesh = target.mesh
    known = [{axis.name for axis in axes if not axis.is_assumed} for axes in logits.layout]
    automatic = {name for name in mesh.auto_axes if mesh.shape[name] > 1}
    if not automatic or not automatic <= set().union(*known):
        return None
    *tokens, classes = (tuple(n for n in mesh.axis_names if n in names) for names in known)
    return Split(tuple(names or None for names in tokens), classes)


def _loss(
    loss: cross_entropy.CrossEntropy,
    logits: _Logits,
    weigh: Graph,
    is_summed: bool,
    split: Split | None,
    read: Read,
) -> Array:
    rows, others = weigh.inputs[0], [*map(read, weigh.inputs[1:])]
    tokens, classes = loss.logits.shape[:-1], loss.logits.shape[-1]
    labels = read(loss.pick.labels).reshape(tokens)
    zeros = ad.instantiate_zeros(ad.Zero(rows.aval))
    offset = zeros + _pick_of_zeros(loss.pick, labels, zeros.dtype).reshape(rows.shape)

    def finish(losses: Array) -> Array:
        losses = loss.sign * losses.reshape(rows.shape).astype(offset.dtype)
        return evaluate(weigh, losses + offset, *others)[0]

    def head(weights: Array | None, reduction: str) -> Any:
        hidden, kernel = _factors(logits, read)
        bias = None if logits.bias is None else read(logits.bias).reshape(classes)
        temperature = None if logits.scale == 1 else 1 / logits.scale
        codes, dtype = _codes(loss, labels), compute_dtype(rows.aval.dtype)
        operands = hidden, kernel, codes, weights, bias, None, None, logits.cap, temperature
        settings = Settings(reduction, None, None, dtype, True, _TOKENS_PER_SUM, split)
        return head_loss(Operands(*operands), settings)

    if not is_summed:
        return finish(head(None, "none"))
    # The weighted sum has the user's derivative, but not always their value: a weight may be NaN
    # where they select another number, and a large constant may cancel most of the sum.
    constant, weights = jax.value_and_grad(_unrounded, 1)(weigh, widen(offset), others)
    total, losses = head(loss.sign * weights.reshape(tokens), "sum")
    return _with_tangent_of(total + constant, lax.stop_gradient(finish(losses)))


def _pick_of_zeros(pick: cross_entropy.Pick, labels: Array, dtype: Any) -> Array:
    """NaN where the user's gather gives it. As a gather, it keeps ``checkify``'s index check."""
    if pick.outside == "zero":
        return jnp.zeros_like(labels, dtype)
    sharding = jax.typeof(labels).sharding
    zeros = jnp.zeros(pick.operand.shape[-1], dtype)
    return zeros.at[labels].get(
        mode=pick.step.params["mode"],
        wrap_negative_indices=False,
        out_sharding=sharding if sharding.mesh.explicit_axes else None,
    )


def _codes(loss: cross_entropy.CrossEntropy, labels: Array) -> Array:
    """The labels as the op takes them."""
    last = min(loss.logits.shape[-1] - 1, jnp.iinfo(labels.dtype).max)
    if loss.pick.outside == "nearest":
        labels = labels.clip(0, last)
    # A label out of range cuts off the gradient of what was picked, and so of the log-sum-exp only
    # if that was subtracted first.
    outside = IGNORED if loss.rows is loss.pick.step.outputs[0] else NO_TARGET
    return jnp.where((labels >= 0) & (labels <= last), labels.astype(jnp.int32), outside)


def _unrounded(weigh: Graph, losses: Array, others: list[Any]) -> Array:
    """``weigh`` with no 16-bit step. Its cotangent of 1 lacks the user's loss scale."""

    def widened(step: Step, *operands: Any) -> Sequence[Any]:
        operands = tuple(widen(each) if is_float(each) else each for each in operands)
        if step.rule.is_cast:
            return [operands[0].astype(compute_dtype(step.outputs[0].aval.dtype))]
        return bind(step, *operands)

    return evaluate(weigh, losses, *others, run=widened)[0]


@jax.custom_jvp
def _with_tangent_of(source: Array, value: Array) -> Array:
    return value


_with_tangent_of.defjvps(lambda tangent, out, *_: tangent.astype(out.dtype), None)


def _factors(logits: _Logits, read: Read) -> tuple[Array, Array]:
    side, (summed, _) = logits.kernel_side, logits.product.params["dimension_numbers"]
    kernel, hidden = (read(logits.product.inputs[each]) for each in (side, 1 - side))
    # The features go where the product puts the classes.
    hidden = jnp.moveaxis(hidden, summed[1 - side][0], -1 if side else 0)
    for change in reversed(logits.arrange):
        hidden = change(hidden)
    return hidden, jnp.moveaxis(kernel, summed[side][0], 0)


def _pays(logits: _Logits, value: Value) -> bool:
    classes = value.shape[-1]
    width = logits.product.inputs[logits.kernel_side].size // classes
    return classes > width and value.size >= max(_FEWEST_LOGITS, width * classes // 4)


def _logits(value: Value) -> _Logits | None:
    arrange: list[Callable[[Array], Array]] = []
    value, axis = _unarranged(value, len(value.shape) - 1, arrange)
    value, scale, cap = patterns.uncapped(value)
    value, axis = _unarranged(value, axis, arrange)
    bias = None
    if add := made_by(value, "add"):
        per_class = tuple(n if each == axis else 1 for each, n in enumerate(value.shape))
        for operand, other in (add.inputs, add.inputs[::-1]):
            added, shape = unbroadcast(other)
            if bias is None and shape == per_class and operand.shape == value.shape:
                bias, (value, axis) = added, _unarranged(operand, axis, arrange)
    if not patterns.is_plain_product(value) or value.maker.params["dimension_numbers"][1][0]:
        return None
    for side, class_axis in ((1, len(value.shape) - 1), (0, 0)):
        if axis == class_axis and len(value.maker.inputs[side].shape) == 2:
            return _Logits(value.maker, side, arrange, bias, scale, cap)
    return None


def _unarranged(
    value: Value, axis: int, arrange: list[Callable[[Array], Array]]
) -> tuple[Value, int]:
    """Go back through what only moves or drops rows, and note it, to do to the hidden states.

    ``axis`` is that of the classes.
    """
    while (step := value.step) is not None and step.inputs:
        params, before = step.params, step.inputs[0].shape
        if step.name == "transpose":
            arrange.append(functools.partial(lax.transpose, permutation=params["permutation"]))
            axis = params["permutation"][axis]
        elif step.name == "slice" and before[axis] == value.shape[axis]:
            strides = params["strides"] or [1] * len(before)
            index = [*map(slice, params["start_indices"], params["limit_indices"], strides)]
            index[axis] = slice(None)
            arrange.append(lambda x, index=tuple(index): x[index])  # type: ignore[misc]
        elif step.name == "reshape" and not params["dimensions"]:
            if axis != len(value.shape) - 1 or before[-1:] != value.shape[-1:]:
                break
            arrange.append(functools.partial(jnp.reshape, shape=(*value.shape[:-1], -1)))
            axis = len(before) - 1
        elif not patterns.is_cast(value):
            break
        value = step.inputs[0]
    return value, axis


def _linear_reader(value: Value, reads: Readers) -> Step | None:
    step, *others = reads[value]
    if others or step.inputs.count(value) > 1 or len(step.outputs) != 1:
        return None
    is_linear = step.inputs.index(value) in _LINEAR.get(step.name, ())
    is_linear = is_linear or patterns.is_cast(step.outputs[0])
    return step if is_linear and step.outputs[0].size <= value.size else None


def _sum_over_classes(product: Value, reads: Readers) -> Graph | None:
    """The sum of a one-hot product, as a graph that starts from one number per row."""
    step, sign = _linear_reader(product, reads), 1
    while step is not None and (step.name == "neg" or patterns.is_cast(step.outputs[0])):
        sign *= -1 if step.name == "neg" else 1
        step = _linear_reader(step.outputs[0], reads)
    if step is None or step.name != "reduce_sum":
        return None
    last, (total,) = len(product.shape) - 1, step.outputs
    if last not in step.params["axes"]:
        return None
    spec = jax.P(*product.aval.sharding.spec[:last])
    sharding = product.aval.sharding.update(spec=spec)
    rows = Value.of(total.aval.update(shape=product.shape[:-1], sharding=sharding))
    axes = [axis for axis in step.params["axes"] if axis != last]
    *steps, last_step = inlined(traced(lambda x: sign * x.sum(axes), [rows]), [rows])[0]
    return Graph([rows], [*steps, Step(last_step.operation, last_step.inputs, [total])], [total])
