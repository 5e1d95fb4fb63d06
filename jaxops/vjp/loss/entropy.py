"""The cross-entropy of rows of logits, and its gradients, as both losses compute them.

In the formulas ``labels`` are probabilities, or else integer classes with a last axis of size 1.
``label_smoothing`` and ``z_loss`` are None for 0, ``temperature`` for 1, and ``softcap`` for none.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._base.checks import (
    as_array,
    as_float_dtype,
    as_int,
    as_operand,
    as_positive_scalar,
    check_known,
    is_number,
    reject,
)
from jaxops._base.dtypes import is_float
from jaxops._base.shapes import Shape
from jaxops._formula.fusion import Backend
from jaxops._formula.stable_math import (
    below_infinity,
    clamp,
    nan_where,
    nonzero,
    select,
    soft_cap,
    soft_cap_slopes,
    zero_where,
)

IGNORED, OUT_OF_RANGE = -1, -2
Scalar = Array | float | None


def loss_arguments(
    op: str,
    labels: Any,
    ignore_index: Any,
    label_smoothing: Any,
    z_loss: Any,
    softcap: Any,
    dtype: Any,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The operands and the settings that both losses take."""
    check_known(op, "label_smoothing", label_smoothing, "in [0, 1]", lambda s: (s >= 0) & (s <= 1))
    check_known(op, "z_loss", z_loss, "at least 0", lambda weight: weight >= 0)
    operands: dict[str, Any] = {"labels": as_array(op, "labels", labels)}
    for name, given in (("label_smoothing", label_smoothing), ("z_loss", z_loss)):
        if jnp.ndim(value := as_operand(op, name, given)):
            reject(op, name, "a scalar", f"shape {jnp.shape(value)}")
        operands[name] = None if is_number(value) and value == 0 else value
    operands["softcap"] = None if softcap is None else as_positive_scalar(op, "softcap", softcap)
    return operands, {
        "ignore_index": None if ignore_index is None else as_int(op, "ignore_index", ignore_index),
        "dtype": None if dtype is None else as_float_dtype(op, "dtype", dtype),
    }


def check_labels(op: str, labels: Array, shape: Shape) -> None:
    """Check ``labels`` against logits of ``shape``."""
    accepted = f"integers of shape {shape[:-1]}, or probabilities of shape {shape}"
    got = f"dtype {labels.dtype} and shape {labels.shape}"
    if labels.dtype == jnp.bool_:
        reject(op, "labels", accepted, got, TypeError)
    if labels.shape != (shape if is_float(labels) else shape[:-1]):
        reject(op, "labels", accepted, got)


def prepare_labels(labels: Array, count: int, ignore_index: int | None) -> Array:
    """The user's labels as the formulas take them, for ``count`` classes."""
    if is_float(labels):
        return labels
    # A bound that the labels' dtype cannot hold would wrap around in the comparison.
    info = jnp.iinfo(labels.dtype)
    in_range = (labels >= 0) & (labels <= labels.dtype.type(min(count - 1, info.max)))
    classes = select(in_range, labels.astype(jnp.int32), OUT_OF_RANGE)
    if ignore_index is not None and info.min <= ignore_index <= info.max:
        classes = select(labels == labels.dtype.type(ignore_index), IGNORED, classes)
    return classes[..., None]


def zero_where_ignored(labels: Array, rows: Array) -> Array:
    return rows if is_float(labels) else zero_where(labels == IGNORED, rows)


def _nan_where_out_of_range(labels: Array, rows: Array) -> Array:
    return rows if is_float(labels) else nan_where(labels == OUT_OF_RANGE, rows)


def _adjusted(logits: Array, temperature: Any, softcap: Any) -> Array:
    tempered = logits if temperature is None else logits * (1 / temperature)
    return tempered if softcap is None else soft_cap(tempered, softcap)


def _shift(logits: Array, peak: Array) -> Array:
    """``logits - peak``, taking the limit in a row that holds +inf or nothing but -inf."""
    return select(logits == jnp.inf, 0, logits - select(peak == -jnp.inf, 0, peak))


def _probabilities(backend: Backend, labels: Array, dtype: Any) -> Array:
    return labels if is_float(labels) else (backend.index == labels).astype(dtype)


def _smoothed(backend: Backend, given: Array, smoothing: Scalar) -> Array:
    return given if smoothing is None else (1 - smoothing) * given + smoothing / backend.count


def statistic_names(labels: Array) -> tuple[str, ...]:
    """What ``losses`` gives ``gradients`` per row. Probabilities need not have a mass of 1."""
    return ("peak", "log_total", "mass") if is_float(labels) else ("peak", "log_total")


def losses(
    backend: Backend,
    logits: Array,
    labels: Array,
    label_smoothing: Scalar,
    z_loss: Scalar,
    softcap: Scalar,
    temperature: Scalar = None,
) -> dict[str, Array]:
    """Per row, the ``loss`` and the statistics."""
    given, logits = logits, _adjusted(logits, temperature, softcap)
    peak, largest = backend.max(logits), float(jnp.finfo(logits.dtype).max)
    # This is the exponential of _shift by arithmetic alone, which a CPU fuses into the sum.
    weights = jnp.exp(below_infinity(logits) - clamp(peak, -largest, largest))
    is_one_class = not is_float(labels) and label_smoothing is None
    logit, mass = backend.pick(given, labels) if is_one_class else None, None
    if logit is not None:
        total = backend.sum(weights, fusible=1)[0]
        picked = _shift(_adjusted(logit, temperature, softcap), peak)
    else:
        shifted = _shift(logits, peak)
        target = _smoothed(backend, _probabilities(backend, labels, logits.dtype), label_smoothing)
        # A class with no weight may have a logit of -inf.
        weighted = target * zero_where((target == 0) & (shifted == -jnp.inf), shifted)
        if is_float(labels):
            total, picked, mass = backend.sum(weights, weighted, target, fusible=1)
        else:
            total, picked = backend.sum(weights, weighted, fusible=1)
    log_total = jnp.log(nonzero(total))
    loss = (log_total if mass is None else mass * log_total) - picked
    if z_loss is not None:
        loss += z_loss * jnp.square(peak + log_total)
    loss = zero_where_ignored(labels, _nan_where_out_of_range(labels, loss))
    results = {"loss": loss, "peak": peak, "log_total": log_total}
    return results if mass is None else results | {"mass": mass}


def gradients(
    backend: Backend,
    g: Array,
    logits: Array,
    labels: Array,
    label_smoothing: Scalar,
    z_loss: Scalar,
    softcap: Any,
    peak: Array,
    log_total: Array,
    mass: Any = 1,
    temperature: Any = None,
) -> dict[str, Array]:
    """Per logit, from ``g`` and the statistics of its row; scalars' gradients are their sums."""
    surprise = log_total - _shift(_adjusted(logits, temperature, softcap), peak)
    probability, given = jnp.exp(-surprise), _probabilities(backend, labels, logits.dtype)
    slopes = {}
    if z_loss is not None:
        logsumexp = peak + log_total
        mass = mass + 2 * z_loss * logsumexp
        slopes["z_loss"] = probability * (logsumexp * logsumexp)
    if label_smoothing is not None:
        slopes["label_smoothing"] = (1 / backend.count - given) * surprise
    slope = probability * mass - _smoothed(backend, given, label_smoothing)
    tempered = _adjusted(logits, temperature, None)
    if softcap is not None:
        of_logits, of_cap = soft_cap_slopes(tempered, softcap)
        slopes["softcap"], slope = slope * of_cap, slope * of_logits
    if temperature is not None:
        slope = slope * (1 / temperature)
        # A class that is ruled out has a slope of 0 and a logit of -inf.
        slopes["temperature"] = -slope * zero_where(tempered == -jnp.inf, tempered)
    slopes["logits"] = slope
    slopes["labels"] = surprise if label_smoothing is None else (1 - label_smoothing) * surprise
    # An ignored row is masked on both sides of the product, as forward mode runs it backwards.
    g = zero_where_ignored(labels, _nan_where_out_of_range(labels, g))
    return {name: zero_where_ignored(labels, g * slope) for name, slope in slopes.items()}


def losses_and_gradients(
    backend: Backend, g: Array, weights: Array, **operands: Any
) -> dict[str, Array]:
    """Both at once, which a kernel does in one launch. ``g`` already includes the ``weights``."""
    statistics = losses(backend, **operands)
    loss = statistics.pop("loss")
    # A finite token of weight 0 adds 0 by itself, and must keep its derivative by that weight.
    is_masked = (weights == 0) & ((loss != loss) | (abs(loss) == jnp.inf))
    slopes = gradients(backend, zero_where(is_masked, g), **operands, **statistics)
    return {"loss": loss, **{name: zero_where(is_masked, slope) for name, slope in slopes.items()}}
