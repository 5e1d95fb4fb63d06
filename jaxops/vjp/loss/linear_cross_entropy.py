"""A language model's head and loss, computed a chunk of tokens at a time."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops._base.checks import as_array, as_int, check_broadcasts_to, reject
from jaxops._base.dtypes import cast, compute_dtype, float_dtype, is_float
from jaxops._base.options import check_choice
from jaxops._base.shapes import sum_to_shape
from jaxops._base.sharding import explicit_spec, with_auto_sharding
from jaxops._formula.fusion import Values
from jaxops.vjp.core.call import apply
from jaxops.vjp.core.record import Call, Draw, Math, Op, Residual, Saved, register
from jaxops.vjp.dense import products
from jaxops.vjp.elementwise.rules import blocked
from jaxops.vjp.loss import entropy
from jaxops.vjp.loss.chunks import Chunks
from jaxops.vjp.loss.cross_entropy import stock as stock_cross_entropy
from jaxops.vjp.softmax import nonzero

_NAME = "linear_cross_entropy"
_OPERANDS = ("hidden", "kernel", "labels", "weights", *entropy.REGULARIZERS)
_SMALLEST_CHUNK = 2**20  # logits; below this the loop's overhead shows


def _chunks(settings: Values, hidden: Array, classes: int) -> Chunks:
    mesh = jax.typeof(hidden).sharding.mesh
    devices = math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)
    limit, tokens = settings["chunk_size"], hidden.shape[:-1]
    if limit is None:
        # Logits of half the kernel's size: smaller chunks would spend their time adding to its
        # gradient, and save little beside it.
        limit = devices * max(hidden.shape[-1] // 2, _SMALLEST_CHUNK // classes, 1)
        if not jax.export.is_symbolic_dim(math.prod(tokens)):
            limit = min(limit, -(-math.prod(tokens) // 2))
    return Chunks.plan(tokens, limit, devices)


def _sweep(
    settings: Values, wanted: tuple[str, ...], operands: Values, g: Any
) -> tuple[Array, dict[str, Array]]:
    """The loss, and the ``wanted`` gradients of ``sum(g * loss)`` in the compute dtype."""
    floats = [operands[name] for name in _OPERANDS[:4] if is_float(operands[name])]
    narrow = float_dtype(jnp.result_type(operands["hidden"], operands["kernel"]))
    dtype = jnp.result_type(narrow, *floats)
    wide, tokens = compute_dtype(dtype), operands["hidden"].shape[:-1]
    kernel = cast(operands["kernel"], narrow)
    targets = entropy.targets(operands["labels"], kernel.shape[1], settings["ignore_index"])
    weights = jnp.broadcast_to(
        cast(1 if operands["weights"] is None else operands["weights"], wide), tokens
    )
    ignored: Any = targets["classes"][..., 0] == entropy.IGNORED if "classes" in targets else False
    weights = blocked(weights, ignored)

    def step(totals: Values, chunk: Values) -> tuple[Values, Values]:
        hidden = cast(chunk["hidden"], narrow)
        if "classes" in chunk:
            hidden = blocked(hidden, chunk["classes"] == entropy.IGNORED)
        regularizers = {name: operands[name] for name in entropy.REGULARIZERS}
        known = entropy.widened(
            {**chunk, **regularizers, "logits": products.project(hidden, kernel, wide)}
        )
        known |= entropy.losses(known)
        # A token of weight 0 is masked: nothing in it reaches a gradient, not even NaN.
        slopes = (
            {n: blocked(s, chunk["masked"]) for n, s in entropy.gradients(known).items()}
            if wanted
            else {}
        )
        results, terms = {"loss": known["loss"]}, {}
        for name in wanted:
            if name == "hidden":
                results[name] = products.input_gradient(
                    cast(slopes["logits"], narrow), kernel, wide
                )
            elif name == "kernel":
                live = blocked(hidden, chunk["masked"])
                terms[name] = products.kernel_gradient(cast(slopes["logits"], narrow), live, wide)
            elif name == "labels":
                results[name] = slopes[name]
            elif name in totals:
                terms[name] = slopes[name].sum()
        return {name: total + terms[name] for name, total in totals.items()}, results

    per_token = {
        "hidden": operands["hidden"],
        "g": (g * weights)[..., None],
        "masked": (weights == 0)[..., None],
        **targets,
    }
    per_token = {name: array if tokens else array[None] for name, array in per_token.items()}
    totals = {
        n: jnp.zeros_like(operands[n], wide)
        for n in wanted
        if n in ("kernel", *entropy.REGULARIZERS)
    }
    totals, results = _chunks(settings, per_token["hidden"], kernel.shape[1]).scan(
        step, totals, per_token
    )
    gradients = {name: result if tokens else result[0] for name, result in results.items()} | totals
    losses = gradients.pop("loss")[..., 0]

    loss = weights * blocked(losses, (weights == 0) & ~jnp.isfinite(losses))
    divisor: Any = 1
    level: Any = 0
    if settings["reduction"] != "none":
        loss = loss.sum()
    if settings["reduction"] == "mean":
        divisor = nonzero(weights.sum())
        loss = level = loss / divisor
    if "weights" in wanted:
        gradients["weights"] = sum_to_shape(
            blocked(g * (losses - level), ignored), operands["weights"].shape
        )
    return cast(loss, dtype), {name: gradient / divisor for name, gradient in gradients.items()}


def _run(values: Values, call: Call | None = None, g: Any = 1.0) -> tuple[Array, dict[str, Array]]:
    specs = {} if call is None else call.specs()
    tokens = explicit_spec(values["hidden"])[:-1] if values["reduction"] == "none" else ()
    operands = {name: values[name] for name in _OPERANDS}
    sweep = functools.partial(_sweep, values, tuple(specs))
    return with_auto_sharding(sweep, operands, g, out_specs=(jax.P(*tokens), specs))


def _save(call: Call, values: Values) -> Saved:
    if values["reduction"] == "none":
        return Saved(_run(values)[0], {name: values[name] for name in call.types}, {})
    # One number scales every gradient, so they are formed now, while each chunk's logits exist.
    # They count as kept, since a barrier would only stop XLA from dropping a scale of 1.
    loss, gradients = _run(values, call)
    return Saved(loss, gradients, {})


def _backward(call: Call, saved: Values, g: Array) -> Values:
    if call.settings["reduction"] == "none":
        return _run({**call.settings, **call.constants, **saved}, call, g)[1]
    return {name: g * gradient for name, gradient in saved.items()}


def _check(values: Values) -> None:
    shape = jnp.shape(values["hidden"])
    products.check_kernel(_NAME, "hidden", shape, values["kernel"])
    if values["kernel"].shape[1] == 0:
        reject(
            _NAME, "kernel", "a matrix with a column per class", f"shape {values['kernel'].shape}"
        )
    entropy.check_labels(_NAME, values["labels"], (*shape[:-1], values["kernel"].shape[1]))
    if values["weights"] is not None:
        check_broadcasts_to(_NAME, "weights", values["weights"], shape[:-1])


def _stock(
    hidden: Array,
    kernel: Array,
    labels: Array,
    weights: Any = 1.0,
    reduction: str = "mean",
    chunk_size: int | None = None,
    **options: Any,
) -> Array:
    losses = weights * stock_cross_entropy(hidden @ kernel, labels, **options)
    counted = (
        jnp.ones_like(losses) if is_float(labels) else labels != options.get("ignore_index", -100)
    )
    return (
        losses
        if reduction == "none"
        else losses.sum() / (1 if reduction == "sum" else (weights * counted).sum())
    )


_HEAD = {
    "hidden": Draw(("batch", 3, "features"), -1, 1),
    "kernel": Draw(("features", 11), -0.5, 0.5),
}
_CLASSES, _WEIGHTS = Draw(("batch", 3), 0, 11, "int"), Draw(("batch", 3), 0.5, 2)

_LINEAR_CROSS_ENTROPY = register(
    Op(
        _NAME,
        lambda values: _run(values)[0],
        {"input": Residual(_save, _backward)},
        _check,
        _stock,
        math=Math(
            ("out = sum(weights * cross_entropy(hidden @ kernel, labels)) / sum(weights)"),
            "dhidden = dlogits @ kernel.T; dkernel = hidden.T @ dlogits",
        ),
        samples=[
            {
                **_HEAD,
                "labels": _CLASSES,
                "weights": _WEIGHTS,
                "ignore_index": 3,
                "z_loss": Draw((), 0.01, 0.02),
            },
            {
                **_HEAD,
                "labels": Draw(("batch", 3, 11), 0, 0.2),
                "weights": _WEIGHTS,
                "reduction": "none",
                "label_smoothing": 0.1,
                "chunk_size": 9,
            },
        ],
        optional=("weights", *entropy.REGULARIZERS),
        has_kernel=False,
    )
)


def linear_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    reduction: str = "mean",
    chunk_size: int | None = None,
    ignore_index: int | None = -100,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``cross_entropy(hidden @ kernel, labels)``, weighted and reduced, without all the logits.

    For a mean or a sum the gradients are formed along with the loss, and are what is saved.
    ``reduction="none"`` saves the operands, and computes each chunk's logits a second time.

    Args:
        hidden: ``(..., D)``.
        kernel: ``(D, classes)``.
        weights: one per token. A weight of 0 masks its token. The loss has the promoted dtype of
            the operands, so float32 weights give a float32 loss from 16-bit activations.
        reduction: ``"sum"``, ``"none"``, or ``"mean"``, which divides the sum by the total weight
            of the tokens that are not ignored, and is 0 if there are none.
        chunk_size: the most tokens in a chunk. Only the longest token axis is split. The default
            makes a chunk's logits about half the size of ``kernel``.

    >>> print(jaxops.linear_cross_entropy(jnp.ones((3, 8)), jnp.ones((8, 4)), [0, 3, -100]))
    1.3862944
    """
    check_choice(_NAME, "reduction", reduction, ("mean", "sum", "none"))
    operands, ignored = entropy.loss_arguments(_NAME, labels, ignore_index, label_smoothing, z_loss)
    operands["weights"] = None if weights is None else as_array(_NAME, "weights", weights)
    return apply(
        _LINEAR_CROSS_ENTROPY,
        {"hidden": hidden, "kernel": kernel, **operands},
        residual,
        implementation,
        reduction=reduction,
        chunk_size=None
        if chunk_size is None
        else as_int(_NAME, "chunk_size", chunk_size, minimum=1),
        ignore_index=ignored,
    )
