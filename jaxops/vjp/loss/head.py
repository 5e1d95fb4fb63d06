"""A language model's head and loss, with their gradients, a chunk of tokens at a time."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.dtypes import cast, compute_dtype, float_dtype, is_float
from jaxops._base.shapes import sum_to_shape
from jaxops._base.sharding import axis_names, mesh_of, vary_over, varying_axes
from jaxops._formula.fusion import Runner, Values, evaluate, fuse
from jaxops._formula.stable_math import nonzero, zero_where
from jaxops.vjp.dense import products
from jaxops.vjp.loss import entropy
from jaxops.vjp.loss.chunks import Chunks
from jaxops.vjp.loss.entropy import Scalar
from jaxops.vjp.loss.plan import Plan

_SCALARS = ("label_smoothing", "z_loss", "softcap", "temperature")


class Operands(NamedTuple):
    hidden: Array
    kernel: Array
    labels: Array
    weights: Array | None
    bias: Array | None
    label_smoothing: Scalar
    z_loss: Scalar
    softcap: Scalar
    temperature: Scalar


class Settings(NamedTuple):
    reduction: str
    chunk_size: int | None
    ignore_index: int | None
    dtype: np.dtype | None


class _Tokens(NamedTuple):
    """What each token brings to its chunk. All but ``hidden`` have a last axis like the labels'."""

    hidden: Array
    labels: Array
    g: Array
    weights: Array


class KernelFactors(NamedTuple):
    """``products.kernel_gradient`` of these two is the kernel's gradient."""

    g_logits: Array
    hidden: Array


def product_dtype(operands: Operands) -> np.dtype:
    return float_dtype(jnp.result_type(operands.hidden, operands.kernel))


def sweep(
    run: Runner, settings: Settings, plan: Plan, wanted: tuple[str, ...], operands: Operands, g: Any
) -> tuple[Any, dict[str, Any]]:
    """The loss, and the ``wanted`` gradients of ``sum(g * loss)`` in the compute dtype.

    The plan may leave the kernel's gradient as its ``KernelFactors``.
    """
    hidden, kernel, labels, given_weights, bias, *_ = operands
    narrow = product_dtype(operands)
    promoted = jnp.result_type(narrow, *filter(is_float, (labels, given_weights, bias)))
    dtype = promoted if settings.dtype is None else settings.dtype
    wide, tokens = compute_dtype(promoted, dtype), hidden.shape[:-1]
    labels = entropy.prepare_labels(labels, kernel.shape[1], settings.ignore_index)
    ignored: Any = False if is_float(labels) else labels[..., 0] == entropy.IGNORED
    weights = jnp.broadcast_to(cast(1 if given_weights is None else given_weights, wide), tokens)
    weights = zero_where(ignored, weights)
    divisor = nonzero(weights.sum()) if settings.reduction == "mean" else jnp.ones((), wide)

    g = cast(g, wide)
    g_tokens = _masked(weights, jnp.broadcast_to(g, tokens)) * (weights / divisor)
    can_boost = narrow == jnp.float16 and not plan.defers_kernel_gradient
    boost = _float16_boost(g_tokens) if can_boost else 1
    per_token = _Tokens(hidden, labels, (g_tokens * boost)[..., None], weights[..., None])
    parameters = {name: getattr(operands, name) for name in ("bias", *_SCALARS)}
    parameters = jax.tree.map(lambda array: cast(array, wide), parameters)
    parameters["kernel"] = cast(kernel, narrow)
    divide = _in_groups if plan.groups else _on_each_device
    found = divide(run, plan, wanted, parameters, per_token)

    losses = found["loss"][..., 0]
    loss = weights * _masked(weights, losses)
    if settings.reduction != "none":
        loss = loss.sum() / divisor
    gradients: dict[str, Any] = {name: found[name] / boost for name in wanted if name in found}
    if given_weights is not None and "weights" in wanted:
        mean = loss if settings.reduction == "mean" else 0
        g_weights = zero_where(ignored, g * (losses - mean) / divisor)
        gradients["weights"] = sum_to_shape(g_weights, given_weights.shape)
    if plan.defers_kernel_gradient:
        gradients["kernel"] = KernelFactors(found["g_logits"], found["live_hidden"])
    return cast(loss, dtype), gradients


def _masked(weights: Array, array: Array) -> Array:
    """Stops NaN and inf in a token of weight 0. Finite values stay, for the weight's derivative."""
    return zero_where((weights == 0) & ~jnp.isfinite(array), array)


def _float16_boost(g_tokens: Array) -> Array:
    """A factor that brings the largest cotangent to where float16 holds the logits' gradient."""
    largest = nonzero(abs(lax.stop_gradient(g_tokens)).max(initial=0))
    return largest.clip(1, 2.0**15) / largest


def _on_each_device(
    run: Runner, plan: Plan, wanted: tuple[str, ...], parameters: Values, per_token: _Tokens
) -> dict[str, Array]:
    """Gathers the kernel once before the loop, and sums its gradient once after it."""
    token_axes = axis_names(plan.tokens)
    if not token_axes and not plan.classes:
        return _loop(run, plan, wanted, parameters, per_token)
    rows: Any = plan.spec()
    per_class, classes = plan.spec(per_class=True), plan.classes or None
    specs: dict[str, Any] = dict.fromkeys(_SCALARS, jax.P()) | {
        "kernel": jax.P(None, classes),
        "bias": jax.P(classes),
    }
    specs |= dict.fromkeys(("loss", "hidden", "live_hidden"), rows)
    specs |= {"g_logits": per_class, "labels": per_class if is_float(per_token.labels) else rows}
    summed_over = dict.fromkeys(_SCALARS, token_axes + plan.classes)
    summed_over |= {"kernel": token_axes, "bias": token_axes, "hidden": plan.classes}
    # Each device's term goes out along a new first axis. XLA can then scatter as it sums.
    terms = {name: jax.P(axes, *specs[name]) for name, axes in summed_over.items() if axes}

    def on_one_device(parameters: Values, per_token: _Tokens) -> dict[str, Array]:
        found = _loop(run, plan, wanted, parameters, per_token)
        return {name: part[None] if name in terms else part for name, part in found.items()}

    mesh = mesh_of(jax.tree.leaves((parameters, per_token)))
    with jax.sharding.use_abstract_mesh(mesh):
        found = jax.shard_map(
            on_one_device,
            in_specs=(
                {n: specs[n] for n in parameters},
                _Tokens(rows, specs["labels"], rows, rows),
            ),
            out_specs={name: (specs | terms)[name] for name in _result_names(plan, wanted)},
            axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        )(parameters, per_token)
        kernel = parameters["kernel"]
        return {n: _summed(part, kernel, n) if n in terms else part for n, part in found.items()}


def _in_groups(
    run: Runner, plan: Plan, wanted: tuple[str, ...], parameters: Values, per_token: _Tokens
) -> dict[str, Array]:
    """For Auto axes, which may split the tokens or the classes, and XLA alone knows which.

    Each group of tokens has its own sums. So if the tokens are split, the gradients are summed
    across devices once, after the loop. If the classes are, the kernel stays where it is.
    """
    shape, groups = per_token.hidden.shape[:-1], plan.groups
    cut = [size for count, n in zip(groups, shape, strict=True) for size in (count, n // count)]
    order = [*range(0, len(cut), 2), *range(1, len(cut), 2), len(cut)]

    def grouped(array: Array) -> Array:
        array = array.reshape(*cut, array.shape[-1]).transpose(order)
        return array.reshape(math.prod(groups), *array.shape[len(groups) :])

    def joined(array: Array) -> Array:
        array = array.reshape(*groups, *array.shape[1:]).transpose(np.argsort(order).tolist())
        return array.reshape(*shape, array.shape[-1])

    # Rows that are split among devices are gathered before the loop, and not in every step.
    mesh = mesh_of(jax.tree.leaves((parameters, per_token)))
    whole_rows = jax.NamedSharding(mesh, jax.P(None, jax.P.UNCONSTRAINED))
    kernel = lax.with_sharding_constraint(parameters["kernel"], whole_rows)
    shared = {**parameters, "kernel": kernel}
    loop = functools.partial(_loop, run, plan._replace(classes=()), wanted, shared)
    found = jax.vmap(loop)(jax.tree.map(grouped, per_token))
    return {
        name: _summed(part, kernel, name) if name in parameters else joined(part)
        for name, part in found.items()
    }


def _summed(terms: Array, kernel: Array, name: str) -> Array:
    """A sum across devices. That of a bfloat16 factor's gradient is in bfloat16, as in JAX."""
    is_narrow = name in ("kernel", "hidden") and kernel.dtype == jnp.bfloat16
    return cast(lax.reduce_sum(cast(terms, kernel.dtype) if is_narrow else terms, [0]), terms.dtype)


def _result_names(plan: Plan, wanted: tuple[str, ...]) -> set[str]:
    names = {"loss", *wanted} - {"weights"}
    if plan.defers_kernel_gradient:
        return names - {"kernel"} | {"g_logits", "live_hidden"}
    return names


def _loop(
    run: Runner, plan: Plan, wanted: tuple[str, ...], parameters: Values, per_token: _Tokens
) -> dict[str, Array]:
    names, has_one_token = _result_names(plan, wanted), per_token.hidden.ndim == 1
    if has_one_token:
        per_token = jax.tree.map(lambda array: array[None], per_token)
    # A zero that depends on the tokens stays inside a scan around this call, as in ``select``.
    zero = per_token.hidden[..., :0].sum(dtype=per_token.g.dtype)
    zero = vary_over(zero, varying_axes(jax.tree.leaves((parameters, per_token))))
    totals = {n: jnp.broadcast_to(zero, parameters[n].shape) for n in parameters if n in names}
    step = functools.partial(_chunk_step, run, plan.classes, names, parameters)
    chunks = Chunks.plan(per_token.hidden.shape[:-1], plan.chunk_size)
    totals, results = chunks.scan(step, totals, per_token)
    return totals | {name: part[0] if has_one_token else part for name, part in results.items()}


def _chunk_step(
    run: Runner,
    class_axes: tuple[str, ...],
    names: set[str],
    parameters: Values,
    totals: Values,
    chunk: _Tokens,
) -> tuple[Values, Values]:
    """Adds to the gradients that sum over tokens, and returns what belongs to each token."""
    kernel, bias, wide = parameters["kernel"], parameters["bias"], chunk.g.dtype
    hidden = _masked(chunk.weights, cast(chunk.hidden, kernel.dtype))
    hidden = entropy.zero_where_ignored(chunk.labels, hidden)
    logits = products.project(hidden, kernel, wide)
    operands = {
        "logits": logits if bias is None else logits + bias,
        "labels": cast(chunk.labels, wide) if is_float(chunk.labels) else chunk.labels,
        **{name: parameters[name] for name in _SCALARS},
    }
    types = {"loss": jax.ShapeDtypeStruct(chunk.g.shape, wide)}
    rows: Any = {"axes": (-1,), "row_values": ("loss",), "axis_names": class_axes}
    run = evaluate if class_axes else run  # A row that spans devices needs XLA's collectives.
    if names == {"loss"}:
        return totals, fuse(run, entropy.losses, operands, types, **rows)
    types |= {n: jax.ShapeDtypeStruct(operands[n].shape, wide) for n in operands if n in names}
    types["logits"] = jax.ShapeDtypeStruct(logits.shape, kernel.dtype)
    operands |= {"g": chunk.g, "weights": chunk.weights}
    found = fuse(run, entropy.losses_and_gradients, operands, types, **rows)
    g_logits = found.pop("logits")
    if "g_logits" in names:
        g_logits = lax.optimization_barrier(g_logits)  # Or XLA makes a copy for each product.
        found |= {"g_logits": g_logits, "live_hidden": hidden}
    if "kernel" in names:
        found["kernel"] = products.kernel_gradient(g_logits, hidden, wide)
    if "bias" in names:
        found["bias"] = sum_to_shape(cast(g_logits, wide), bias.shape)
    if "hidden" in names:
        found["hidden"] = products.input_gradient(g_logits, kernel, wide)
    results = {name: part for name, part in found.items() if name not in totals}
    return {name: total + found[name] for name, total in totals.items()}, results
