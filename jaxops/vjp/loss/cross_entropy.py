"""Softmax cross-entropy that saves the logits and a few numbers per row."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._base.checks import is_number, reject
from jaxops._base.dtypes import cast, compute_dtype, float_dtype, is_float
from jaxops._formula.fusion import Values
from jaxops.vjp.core.call import apply
from jaxops.vjp.core.record import Call, Draw, Math, Op, Residual, Saved, fuse_forward, register
from jaxops.vjp.elementwise.rules import blocked
from jaxops.vjp.loss import entropy


def _run(values: Values, call: Call | None = None) -> tuple[Array, Values, Values]:
    """The losses, the arrays that they come from, and the row statistics."""
    logits, labels = jnp.asarray(values["logits"]), values["labels"]
    dtype = float_dtype(jnp.result_type(logits, *[labels] * is_float(labels)))
    arrays = {
        name: values[name] for name in entropy.REGULARIZERS if isinstance(values[name], Array)
    }
    arrays["logits"] = cast(logits, float_dtype(logits.dtype))
    arrays |= entropy.targets(labels, logits.shape[-1], values["ignore_index"])
    names = ("loss", "peak", "log_total", *["mass"] * is_float(labels))
    outputs = dict.fromkeys(
        names, jax.ShapeDtypeStruct((*logits.shape[:-1], 1), compute_dtype(dtype))
    )
    settings = {name: values[name] for name in entropy.REGULARIZERS}
    statistics = fuse_forward(
        call, entropy.losses, settings, arrays, outputs, axes=(-1,), row_values=names
    )
    return cast(statistics.pop("loss")[..., 0], dtype), arrays, statistics


def _forward(values: Values) -> Array:
    """Blanks the ignored rows, or JAX's own gradient would carry a NaN out of them."""
    logits = jnp.asarray(values["logits"])
    classes = entropy.targets(values["labels"], logits.shape[-1], values["ignore_index"]).get(
        "classes"
    )
    return _run(
        {
            **values,
            "logits": logits if classes is None else blocked(logits, classes == entropy.IGNORED),
        }
    )[0]


def _save(call: Call, values: Values) -> Saved:
    return Saved(*_run(values, call))


def _backward(call: Call, saved: Values, g: Array) -> Values:
    return call.fuse(entropy.gradients, {**saved, "g": g[..., None]}, axes=(-1,))


def _check(values: Values) -> None:
    shape = jnp.shape(values["logits"])
    if not shape or shape[-1] == 0:
        reject(
            "cross_entropy", "logits", "an array with classes on its last axis", f"shape {shape}"
        )
    entropy.check_labels("cross_entropy", values["labels"], shape)


def stock(
    logits: Array,
    labels: Array,
    ignore_index: int = -100,
    label_smoothing: Any = 0.0,
    z_loss: Any = 0.0,
) -> Array:
    """The loss as Optax writes it, for integer labels without smoothing and for probabilities."""
    count, normalizer = logits.shape[-1], jax.nn.logsumexp(logits, -1)
    if is_float(labels) or not is_number(label_smoothing) or label_smoothing:
        given = labels if is_float(labels) else jax.nn.one_hot(labels, count, dtype=logits.dtype)
        target = (1 - label_smoothing) * given + label_smoothing / count
        loss = -(target * jax.nn.log_softmax(logits)).sum(-1)
    else:
        loss = normalizer - jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    loss += z_loss * normalizer**2
    return loss if is_float(labels) else jnp.where(labels == ignore_index, 0, loss)


_CLASSES = Draw(("batch",), 0, 8, "int")

_CROSS_ENTROPY = register(
    Op(
        "cross_entropy",
        _forward,
        {"input": Residual(_save, _backward, recomputes=True)},
        _check,
        stock,
        tuned=lambda values: _run(values)[0],
        math=Math(
            (
                "t = (1 - label_smoothing) * one_hot(labels) + label_smoothing / classes; "
                "z = log(sum(exp(logits))); "
                "out = z - sum(t * logits) + z_loss * z**2"
            ),
            "dlogits = g * (exp(logits - z) * (1 + 2 * z_loss * z) - t)",
        ),
        samples=[
            {"logits": Draw(), "labels": _CLASSES},
            {
                "logits": Draw(),
                "labels": _CLASSES,
                "ignore_index": 3,
                "label_smoothing": 0.1,
                "z_loss": 0.01,
            },
            {
                "logits": Draw(),
                "labels": Draw(low=0, high=0.02),
                "label_smoothing": Draw((), 0.1, 0.2),
                "z_loss": Draw((), 0.01, 0.02),
            },
        ],
        optional=entropy.REGULARIZERS,
    )
)


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = -100,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """Per example, ``-sum(target * log_softmax(logits)) + z_loss * logsumexp(logits)**2``.

    Residual: ``"input"``, which is the logits, the labels and two or three numbers per row.

    Args:
        logits: classes are the last axis.
        labels: integers, or probabilities shaped like the logits. A bad integer gives NaN.
        ignore_index: examples with this integer label have loss 0 and gradient 0.
        label_smoothing: the share of the target that is spread evenly over all classes.

    >>> print(jaxops.cross_entropy(jnp.zeros((2, 4)), jnp.array([1, -100])))
    [1.3862944 0.       ]
    """
    operands, ignored = entropy.loss_arguments(
        "cross_entropy", labels, ignore_index, label_smoothing, z_loss
    )
    return apply(
        _CROSS_ENTROPY,
        {"logits": logits, **operands},
        residual,
        implementation,
        ignore_index=ignored,
    )
