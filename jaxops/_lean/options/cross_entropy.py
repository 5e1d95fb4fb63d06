"""Recognises a softmax cross-entropy, however its shifts for stability are written.

A value with one number per row of logits is expanded into a sum of terms. It is a cross-entropy if
all that remains is the row's log-sum-exp and the logit of its label, with opposite signs.
"""

import collections
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxops._lean.graph.graph import Step, Value, is_ascending, made_by, unbroadcast
from jaxops._lean.options.patterns import Readers, is_cast, number, source

_DEPTH = 8  # No way of writing the loss is longer, and the search must stay short.
Terms = collections.Counter[Any]


class Pick(NamedTuple):
    """``step`` takes from each row of ``operand`` the entry at its label, times ``sign``.

    Attributes:
        outside: what a label out of range picks: ``"nan"``, ``"zero"`` or the ``"nearest"``.
    """

    step: Step
    operand: Value
    labels: Value
    outside: str
    sign: int = 1


class CrossEntropy(NamedTuple):
    """``rows`` is ``sign`` times the loss of each row of ``logits``.

    A one-hot product still has its axis of classes, and is that loss once summed over it.
    """

    rows: Value
    sign: int
    logits: Value
    pick: Pick


def find(step: Step, reads: Readers) -> CrossEntropy | None:
    pick = _gathered(step) if step.name == "gather" else _one_hot(step)
    if pick is None:
        return None
    logits, shift = _unshifted(pick.operand, _DEPTH)
    picked, rows = _sum([(pick.sign, Terms({"label": 1})), (pick.sign, shift)]), step.outputs[0]
    for _ in range(_DEPTH):
        terms = _terms(rows, {step.outputs[0]: picked}, _DEPTH)
        for sign in (1, -1):
            if terms == Terms({("logsumexp", logits): sign, "label": -sign}):
                return CrossEntropy(rows, sign, logits, pick)
        # Where a one-hot row is all 0, what is added after it would remain.
        if pick.outside == "zero" or len(reads[rows]) > 1 or len(reads[rows][0].outputs) != 1:
            return None
        rows = reads[rows][0].outputs[0]
    return None


def _gathered(step: Step) -> Pick | None:
    (operand, labels), params = step.inputs, step.params
    numbers, rows = params["dimension_numbers"], operand.shape[:-1]
    batched = numbers.operand_batching_dims
    is_one_per_row = (
        numbers.start_index_map == (len(rows),)
        and labels.size == step.outputs[0].size == math.prod(rows)
        and all(size == 1 or axis in batched for axis, size in enumerate(rows))
        and is_ascending(batched)
        and is_ascending(numbers.start_indices_batching_dims)
    )
    if not is_one_per_row or not operand.has_dtype(jnp.floating):
        return None
    if params["mode"] == lax.GatherScatterMode.CLIP:
        return Pick(step, operand, labels, "nearest")
    gives_nan = (
        params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
        and params["fill_value"] != params["fill_value"]
    )
    return Pick(step, operand, labels, "nan") if gives_nan else None


def _one_hot(step: Step) -> Pick | None:
    for one_hot, operand in (step.inputs, step.inputs[::-1]):
        if not operand.shape or operand.shape != one_hot.shape:
            return None
        if negation := made_by(one_hot, "neg"):
            one_hot = negation.inputs[0]
        while cast := made_by(one_hot, "convert_element_type"):
            one_hot = cast.inputs[0]
        if (select := made_by(one_hot, "select_n")) and [*map(number, select.inputs[1:])] == [0, 1]:
            one_hot = select.inputs[0]
        if (equal := made_by(one_hot, "eq")) is None:
            continue
        for labels, classes in (equal.inputs, equal.inputs[::-1]):
            labels, shape = unbroadcast(labels)
            if shape == (*operand.shape[:-1], 1) and _counts(classes, operand.shape[-1]):
                return Pick(step, operand, labels, "zero", -1 if negation else 1)
    return None


def _counts(value: Value, count: int) -> bool:
    """Whether the last axis of ``value`` holds the integers from 0 to ``count - 1``."""
    value, shape = unbroadcast(value)
    iota = made_by(source(value), "iota")
    if iota is None or not value.has_dtype(jnp.integer) or not shape:
        return False
    length = iota.outputs[0].shape[iota.params["dimension"]]
    return length == value.size == shape[-1] == count <= jnp.iinfo(value.aval.dtype).max


def _unshifted(value: Value, depth: int) -> tuple[Value, Terms]:
    """``value`` as an earlier one, plus terms that are the same all along a row."""
    shifts = []
    while (step := value.step) is not None:
        if not is_cast(value):
            if step.name not in ("add", "sub") or step.inputs[0].shape != value.shape:
                break
            shift, shape = unbroadcast(step.inputs[1])
            if shape != (*value.shape[:-1], 1):
                break
            shifts.append((1 if step.name == "add" else -1, _terms(shift, {}, depth - 1)))
        value = step.inputs[0]
    return value, _sum(shifts)


def _terms(value: Value, known: dict[Value, Terms], depth: int) -> Terms:
    value = source(value)
    step = value.step
    if value in known or step is None or depth <= 0:
        return known.get(value, Terms({value: 1}))
    signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}.get(step.name)
    if signs and all(operand.shape == value.shape for operand in step.inputs):
        pairs = zip(signs, step.inputs, strict=True)
        return _sum([(sign, _terms(operand, known, depth - 1)) for sign, operand in pairs])
    if step.name == "log" and (exponents := _summed_exponentials(step.inputs[0])):
        logits, shift = _unshifted(exponents, depth)
        return _sum([(1, Terms({("logsumexp", logits): 1})), (1, shift)])
    return Terms({value: 1})


def _summed_exponentials(value: Value) -> Value | None:
    """``x``, where ``value`` is ``exp(x).sum(-1)``."""
    if absolute := made_by(source(value), "abs"):
        value = absolute.inputs[0]
    total = made_by(source(value), "reduce_sum")
    if total is None or total.params["axes"] != (len(total.inputs[0].shape) - 1,):
        return None
    exp = made_by(source(total.inputs[0]), "exp")
    return exp.inputs[0] if exp and exp.inputs[0].shape == total.inputs[0].shape else None


def _sum(parts: list[tuple[int, Terms]]) -> Terms:
    total = Terms()
    for sign, terms in parts:
        total.update({term: sign * count for term, count in terms.items()})
    return total
