"""A matrix product and the cross-entropy of its result, without holding all the logits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops._base.checks import (
    as_array,
    as_int,
    check_broadcasts_to,
    reject,
)
from jaxops._base.dtypes import cast, compute_dtype, is_float
from jaxops._base.options import check_choice
from jaxops._base.sharding import explicit_spec, free_entry, with_auto_sharding
from jaxops._dispatch.choice import WIDE_ROWS, GpuKernels
from jaxops._formula.fusion import Runner, Values, evaluate
from jaxops.vjp.core.apply import apply
from jaxops.vjp.core.call import Call
from jaxops.vjp.core.record import Draw, Math, Op, Residual, Saved, register
from jaxops.vjp.dense import products
from jaxops.vjp.loss import entropy
from jaxops.vjp.loss.cross_entropy import stock as stock_cross_entropy
from jaxops.vjp.loss.head import KernelFactors, Operands, Settings, has_few_tokens, sweep

_NAME = "linear_cross_entropy"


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

    For a mean or a sum the gradients are formed along with the loss, and are what is saved. With
    so few tokens that their logits are smaller than ``kernel``, the gradient of the logits is
    saved in place of the kernel's. ``reduction="none"`` saves the operands, and computes each
    chunk's logits a second time.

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
    limit = None if chunk_size is None else as_int(_NAME, "chunk_size", chunk_size, minimum=1)
    operands = {"hidden": hidden, "kernel": kernel, **operands}
    settings = Settings(reduction, limit, ignored)
    return apply(_LINEAR_CROSS_ENTROPY, operands, residual, implementation, settings=settings)


def _run(
    operands: Operands, settings: Settings, call: Call | None = None, g: Any = 1.0
) -> tuple[Array, dict[str, Any]]:
    """The loss, and the gradients that ``call`` wants."""
    specs: dict[str, Any] = {} if call is None else {name: call.spec(name) for name in call.wanted}
    tokens = explicit_spec(operands.hidden)[:-1]
    if "kernel" in specs and has_few_tokens(operands.hidden, operands.kernel):
        classes = free_entry(explicit_spec(operands.kernel)[1], tokens)
        specs["kernel"] = KernelFactors(jax.P(*tokens, classes), jax.P(*tokens), jax.P())  # type: ignore[arg-type]
    out_specs = jax.P(*tokens) if settings.reduction == "none" else jax.P(), specs
    run: Runner = evaluate
    if call is not None:
        run = call.run_backward if settings.reduction == "none" else call.run_forward
    function = functools.partial(sweep, run, settings, tuple(specs))
    return with_auto_sharding(function, operands, g, out_specs=out_specs)


def _forward(settings: Settings, **operands: Any) -> Array:
    return _run(Operands(**operands), settings)[0]


def _save(call: Call, settings: Settings, **operands: Any) -> Saved:
    if settings.reduction == "none":
        return Saved(_forward(settings, **operands), operands)
    # One number scales every gradient, so they are formed now, while each chunk's logits exist.
    # They count as reused, since a barrier would only stop XLA from dropping a scale of 1.
    return Saved(*_run(Operands(**operands), settings, call))


def _backward(call: Call, g: Array, settings: Settings, **saved: Any) -> Values:
    if settings.reduction == "none":
        # Without this XLA may hold the logits of both passes at once.
        saved["hidden"], g = lax.optimization_barrier((saved["hidden"], g))
        unscaled, scale = _run(Operands(**saved), settings, call, g)[1], 1.0
    else:
        unscaled, scale = saved, g  # type: ignore[assignment]
    return {
        name: _kernel_gradient(call, part, scale)
        if isinstance(part, KernelFactors)
        else scale * part
        for name, part in unscaled.items()
    }


def _kernel_gradient(call: Call, factors: KernelFactors, scale: ArrayLike) -> Any:
    def product(g_logits: Array, hidden: Array) -> Array:
        wide = functools.partial(products.kernel_gradient, dtype=compute_dtype(g_logits.dtype))
        return with_auto_sharding(wide, g_logits, hidden, out_specs=call.spec("kernel"))

    g_logits, hidden, divisor = factors
    if "kernel" not in call.shared:
        return product(g_logits, hidden) * (scale / divisor)
    # Each example of a vmap has a scale of its own, which must come before the sum over them.
    scaled = cast(g_logits * (scale / divisor), g_logits.dtype)
    return call.sum_over_batch("kernel", product, scaled, hidden)


def _check(hidden: Array, kernel: Array, labels: Array, weights: Array | None, **_: Any) -> None:
    shape = jnp.shape(hidden)
    products.check_kernel(_NAME, "hidden", shape, kernel)
    if kernel.shape[1] == 0:
        reject(_NAME, "kernel", "a matrix with a column per class", f"shape {kernel.shape}")
    entropy.check_labels(_NAME, labels, (*shape[:-1], kernel.shape[1]))
    if weights is not None:
        check_broadcasts_to(_NAME, "weights", weights, shape[:-1])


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
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    ignore_index = options.get("ignore_index", -100)
    counted = jnp.ones_like(losses) if is_float(labels) else labels != ignore_index
    return losses.sum() / (weights * counted).sum()


_HEAD = {
    "hidden": Draw(("batch", 3, "features"), -1, 1),
    "kernel": Draw(("features", 11), -0.5, 0.5),
    "weights": Draw(("batch", 3), 0.5, 2),
}
_FEW_TOKENS = {
    "hidden": Draw(("batch", "features"), -1, 1),
    "kernel": Draw(("features", 128), -0.5, 0.5),
    "labels": Draw(("batch",), 0, 128, "int"),
}

_LINEAR_CROSS_ENTROPY = register(
    Op(
        linear_cross_entropy,
        _forward,
        {"input": Residual(_save, _backward)},
        _check,
        optional=("weights", "label_smoothing", "z_loss"),
        gpu_kernels=GpuKernels(WIDE_ROWS, WIDE_ROWS),
        tuning_sample={
            "hidden": Draw(("batch", 8), -1, 1),
            "kernel": Draw((8, "features"), -1, 1),
            "labels": Draw(("batch",), 0, 8, "int"),
            "chunk_size": 2**30,
        },
        samples=[
            {
                **_HEAD,
                "labels": Draw(("batch", 3), 0, 11, "int"),
                "ignore_index": 3,
                "z_loss": Draw((), 0.01, 0.02),
            },
            {
                **_HEAD,
                "kernel": Draw(("features", 128), -0.5, 0.5),
                "labels": Draw(("batch", 3, 128), 0, 0.02),
                "reduction": "none",
                "label_smoothing": 0.1,
                "chunk_size": 9,
            },
            _FEW_TOKENS,
        ],
        stock=_stock,
        math=Math(
            "out = sum(weights * cross_entropy(hidden @ kernel, labels)) / sum(weights)",
            "dhidden = dlogits @ kernel.T; dkernel = hidden.T @ dlogits",
        ),
    )
)
