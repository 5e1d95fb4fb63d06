"""The cross-entropy of rows of logits, and its gradients, as both losses compute them.

The formulas read ``logits``, the operands ``label_smoothing`` and ``z_loss`` (None for 0), and
either ``labels`` (probabilities) or ``classes`` (integers, with a last axis of size 1).
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._base.checks import as_array, as_int, check_known, is_number, reject
from jaxops._base.dtypes import cast, is_float
from jaxops._base.shapes import Shape
from jaxops._formula.fusion import Backend, Values, XlaBackend
from jaxops._formula.stable_math import below_infinity, clamp, select
from jaxops.vjp.elementwise.rules import blocked
from jaxops.vjp.softmax import nonzero

IGNORED, OUT_OF_RANGE = -1, -2
REGULARIZERS = ("label_smoothing", "z_loss")


def loss_arguments(
    op: str, labels: Any, ignore_index: Any, label_smoothing: Any, z_loss: Any
) -> tuple[dict[str, Any], int | None]:
    """The operands that both losses take, and ``ignore_index`` as a setting."""
    check_known(op, "label_smoothing", label_smoothing, "in [0, 1]", lambda s: (s >= 0) & (s <= 1))
    check_known(op, "z_loss", z_loss, "at least 0", lambda weight: weight >= 0)
    operands: dict[str, Any] = {"labels": as_array(op, "labels", labels)}
    for name, value in zip(REGULARIZERS, (label_smoothing, z_loss), strict=True):
        if jnp.ndim(value):
            reject(op, name, "a scalar", f"shape {jnp.shape(value)}")
        operands[name] = None if is_number(value) and value == 0 else value
    return operands, None if ignore_index is None else as_int(op, "ignore_index", ignore_index)


def check_labels(op: str, labels: Array, shape: Shape) -> None:
    """Check ``labels`` against logits of ``shape``."""
    accepted = f"integers of shape {shape[:-1]}, or probabilities of shape {shape}"
    got = f"dtype {labels.dtype} and shape {labels.shape}"
    if labels.dtype == jnp.bool_:
        reject(op, "labels", accepted, got, TypeError)
    if labels.shape != (shape if is_float(labels) else shape[:-1]):
        reject(op, "labels", accepted, got)


def targets(labels: Array, count: int, ignore_index: int | None) -> dict[str, Array]:
    if is_float(labels):
        return {"labels": labels}
    # A bound that the labels' dtype cannot hold would wrap around in the comparison.
    info = jnp.iinfo(labels.dtype)
    in_range = (labels >= 0) & (labels <= labels.dtype.type(min(count - 1, info.max)))
    classes = select(in_range, labels.astype(jnp.int32), OUT_OF_RANGE)
    if ignore_index is not None and info.min <= ignore_index <= info.max:
        classes = select(labels == labels.dtype.type(ignore_index), IGNORED, classes)
    return {"classes": classes[..., None]}


def _shift(logits: Array, peak: Array) -> Array:
    """``logits - peak``, taking the limit in a row that holds +inf or nothing but -inf."""
    return select(logits == jnp.inf, 0, logits - select(peak == -jnp.inf, 0, peak))


def _distribution(backend: Backend, values: Values) -> tuple[Array, Array]:
    """The target probabilities before and after smoothing."""
    if "classes" in values:
        given = (backend.index == values["classes"]).astype(values["logits"].dtype)
    else:
        given = values["labels"]
    smoothing = values["label_smoothing"]
    return given, given if smoothing is None else (
        1 - smoothing
    ) * given + smoothing / backend.count


def _by_class(values: Values, result: Array) -> Array:
    if "classes" not in values:
        return result
    poisoned = result * select(values["classes"] == OUT_OF_RANGE, jnp.nan, 1)
    return blocked(poisoned, values["classes"] == IGNORED)


def losses(values: Values) -> dict[str, Array]:
    """Per row, the ``loss`` and the statistics that ``gradients`` reads."""
    backend, logits = values["backend"], values["logits"]
    peak, largest = backend.max(logits), float(jnp.finfo(logits.dtype).max)
    # The exponential of _shift, by arithmetic alone, which a CPU fuses into the sum.
    weights = jnp.exp(below_infinity(logits) - clamp(peak, -largest, largest))
    one_class = "classes" in values and values["label_smoothing"] is None
    logit = backend.pick(logits, values["classes"]) if one_class else None
    if logit is not None:
        total, picked, mass = backend.sum(weights, simple=1)[0], _shift(logit, peak), []
    else:
        shifted, (_, target) = _shift(logits, peak), _distribution(backend, values)
        # A class with no weight may have a logit of -inf.
        weighted = target * blocked(shifted, (target == 0) & (shifted == -jnp.inf))
        terms = weights, weighted, *[target] * ("labels" in values)
        total, picked, *mass = backend.sum(*terms, simple=1)
    statistics = {"peak": peak, "log_total": jnp.log(nonzero(total))}
    if mass:  # probabilities need not add up to 1
        statistics["mass"] = mass[0]
    loss = statistics.get("mass", 1) * statistics["log_total"] - picked
    if values["z_loss"] is not None:
        loss += values["z_loss"] * jnp.square(peak + statistics["log_total"])
    return {"loss": _by_class(values, loss), **statistics}


def widened(values: Values) -> dict[str, Any]:
    """``values`` in the dtype of their logits, with the backend that XLA evaluates rows by."""
    logits = values["logits"]
    floats = {name: cast(v, logits.dtype) if is_float(v) else v for name, v in values.items()}
    return floats | {"backend": XlaBackend(logits.shape, (-1,))}


def gradients(values: Values) -> dict[str, Array]:
    """Per logit, from ``g`` and the statistics of its row; scalars' gradients are their sums."""
    backend, g = values["backend"], values["g"]
    surprise = values["log_total"] - _shift(values["logits"], values["peak"])
    probability, (given, target) = jnp.exp(-surprise), _distribution(backend, values)
    smoothing, z_loss = (values[name] for name in REGULARIZERS)
    pull, slopes = values.get("mass", 1), {}
    if z_loss is not None:
        logsumexp = values["peak"] + values["log_total"]
        pull += 2 * z_loss * logsumexp
        slopes["z_loss"] = probability * (logsumexp * logsumexp)
    if smoothing is not None:
        slopes["label_smoothing"] = (1 / backend.count - given) * surprise
    slopes["logits"] = probability * pull - target
    slopes["labels"] = surprise if smoothing is None else (1 - smoothing) * surprise
    return {name: _by_class(values, g * slope) for name, slope in slopes.items()}
