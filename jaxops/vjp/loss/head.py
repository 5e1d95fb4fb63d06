"""A language model's head and loss, with their gradients, a chunk of tokens at a time."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.dtypes import cast, compute_dtype, float_dtype, is_float
from jaxops._base.shapes import sum_to_shape
from jaxops._formula.fusion import Runner, Values, evaluate, fuse
from jaxops._formula.stable_math import (
    nonzero,
    zero_where,
)
from jaxops.vjp.dense import products
from jaxops.vjp.loss import entropy
from jaxops.vjp.loss.chunks import Chunks
from jaxops.vjp.loss.entropy import Scalar

_SMALLEST_CHUNK = 2**20  # With fewer logits than this, the loop's overhead shows.


class Operands(NamedTuple):
    hidden: Array
    kernel: Array
    labels: Array
    weights: Array | None
    label_smoothing: Scalar
    z_loss: Scalar


class Settings(NamedTuple):
    reduction: str
    chunk_size: int | None
    ignore_index: int | None


class _Tokens(NamedTuple):
    """What each token brings to its chunk. All but ``hidden`` have a last axis like the labels'."""

    hidden: Array
    labels: Array
    g: Array
    weights: Array


class KernelFactors(NamedTuple):
    """``products.kernel_gradient`` of these two, over ``divisor``, is the kernel's gradient."""

    g_logits: Array
    hidden: Array
    divisor: Array


def has_few_tokens(hidden: Array, kernel: Array) -> bool:
    """Whether the kernel's gradient would be larger than its two factors."""
    tokens = math.prod(hidden.shape[:-1])
    if any(map(jax.export.is_symbolic_dim, (tokens, *kernel.shape))):
        return False
    return tokens * sum(kernel.shape) <= kernel.size


def _chunks(limit: int | None, hidden: Array, kernel: Array) -> Chunks:
    mesh = jax.typeof(hidden).sharding.mesh
    devices = math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)
    tokens, (width, classes) = hidden.shape[:-1], kernel.shape
    if limit is None and has_few_tokens(hidden, kernel):
        limit = math.prod(tokens)
    elif limit is None:
        # These logits are half the kernel's size: smaller chunks would spend their time adding to
        # its gradient, and save little beside it.
        limit = devices * max(width // 2, _SMALLEST_CHUNK // classes, 1)
        if not jax.export.is_symbolic_dim(math.prod(tokens)):
            limit = min(limit, -(-math.prod(tokens) // 2))
    return Chunks.plan(tokens, limit, devices)


def _chunk_step(
    run: Runner,
    kernel: Array,
    regularizers: Values,
    wanted: tuple[str, ...],
    totals: Values,
    chunk: _Tokens,
) -> tuple[Values, Values]:
    """Adds to the gradients that sum over tokens, and returns what belongs to each token."""
    narrow, wide = kernel.dtype, chunk.g.dtype
    hidden = entropy.zero_where_ignored(chunk.labels, cast(chunk.hidden, narrow))
    logits = products.project(hidden, kernel, wide)
    labels = cast(chunk.labels, wide) if is_float(chunk.labels) else chunk.labels
    operands = {"logits": logits, "labels": labels, **regularizers}
    types = {"loss": jax.ShapeDtypeStruct(chunk.g.shape, wide)}
    rows: Any = {"axes": (-1,), "row_values": ("loss",)}
    if not wanted:
        return totals, fuse(evaluate, entropy.losses, operands, types, **rows)
    types |= {n: jax.ShapeDtypeStruct(operands[n].shape, wide) for n in wanted if n in operands}
    types["logits"] = jax.ShapeDtypeStruct(logits.shape, narrow)
    operands |= {"g": chunk.g, "weights": chunk.weights}
    slopes = fuse(run, entropy.losses_and_gradients, operands, types, **rows)
    results = {"loss": slopes["loss"]}
    g_logits, live_hidden = slopes["logits"], zero_where(chunk.weights == 0, hidden)
    terms = {name: slopes[name] for name in totals if name != "kernel"}
    if "kernel" in totals:
        terms["kernel"] = products.kernel_gradient(g_logits, live_hidden, wide)
    elif "kernel" in wanted:
        g_logits = lax.optimization_barrier(g_logits)  # Or XLA makes a copy for each product.
        results |= {"g_logits": g_logits, "live_hidden": live_hidden}
    if "hidden" in wanted:
        results["hidden"] = products.input_gradient(g_logits, kernel, wide)
    if "labels" in wanted:
        results["labels"] = slopes["labels"]
    return {name: total + terms[name] for name, total in totals.items()}, results


def sweep(
    run: Runner, settings: Settings, wanted: tuple[str, ...], operands: Operands, g: Any
) -> tuple[Array, dict[str, Any]]:
    """The loss, and the ``wanted`` gradients of ``sum(g * loss)`` in the compute dtype.

    With few tokens, the kernel's gradient is left as its ``KernelFactors``.
    """
    hidden, kernel, labels, given_weights, *_ = operands
    narrow = float_dtype(jnp.result_type(hidden, kernel))
    dtype = jnp.result_type(narrow, *filter(is_float, (labels, given_weights)))
    wide, tokens = compute_dtype(dtype), hidden.shape[:-1]
    labels = entropy.prepare_labels(labels, kernel.shape[1], settings.ignore_index)
    ignored: Any = False if is_float(labels) else labels[..., 0] == entropy.IGNORED
    weights = jnp.broadcast_to(cast(1 if given_weights is None else given_weights, wide), tokens)
    weights = zero_where(ignored, weights)

    is_factored = has_few_tokens(hidden, kernel)
    summed = (
        ("label_smoothing", "z_loss") if is_factored else ("kernel", "label_smoothing", "z_loss")
    )
    # A zero that depends on the tokens stays inside a scan around this call, as in ``select``.
    zero = hidden[..., :0].sum(dtype=wide)
    totals = {n: jnp.broadcast_to(zero, getattr(operands, n).shape) for n in wanted if n in summed}
    regularizers = {"label_smoothing": operands.label_smoothing, "z_loss": operands.z_loss}
    regularizers = jax.tree.map(lambda scalar: cast(scalar, wide), regularizers)
    step = functools.partial(_chunk_step, run, cast(kernel, narrow), regularizers, wanted)
    per_token = _Tokens(hidden, labels, cast(g * weights, wide)[..., None], weights[..., None])
    if not tokens:
        per_token = jax.tree.map(lambda array: array[None], per_token)
    chunks = _chunks(settings.chunk_size, per_token.hidden, kernel)
    totals, results = chunks.scan(step, totals, per_token)
    results = {name: result if tokens else result[0] for name, result in results.items()}
    losses = results["loss"][..., 0]

    loss = weights * zero_where((weights == 0) & ~jnp.isfinite(losses), losses)
    divisor, mean = jnp.ones((), wide), jnp.zeros((), wide)
    if settings.reduction != "none":
        loss = loss.sum()
    if settings.reduction == "mean":
        divisor = nonzero(weights.sum())
        loss = mean = loss / divisor
    undivided = {name: results[name] for name in wanted if name in results} | totals
    if given_weights is not None and "weights" in wanted:
        undivided["weights"] = sum_to_shape(
            zero_where(ignored, g * (losses - mean)), given_weights.shape
        )
    gradients: dict[str, Any] = {name: total / divisor for name, total in undivided.items()}
    if is_factored and "kernel" in wanted:
        gradients["kernel"] = KernelFactors(results["g_logits"], results["live_hidden"], divisor)
    return cast(loss, dtype), gradients
