"""A matrix product and the cross-entropy of its result, without holding all the logits."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops._base.checks import (
    as_array,
    as_int,
    as_positive_scalar,
    check_broadcasts_to,
    is_number,
    reject,
)
from jaxops._base.dtypes import cast, is_float, widen
from jaxops._base.options import check_choice
from jaxops._base.sharding import explicit_spec, with_auto_sharding
from jaxops._dispatch.choice import WIDE_ROWS, GpuKernels
from jaxops._formula.fusion import Runner, Values, evaluate
from jaxops.vjp.core.apply import apply
from jaxops.vjp.core.call import Call
from jaxops.vjp.core.record import Draw, Math, Op, Residual, Saved, register
from jaxops.vjp.dense import products
from jaxops.vjp.loss import entropy
from jaxops.vjp.loss.cross_entropy import stock as stock_cross_entropy
from jaxops.vjp.loss.head import KernelFactors, Operands, Settings, product_dtype, sweep
from jaxops.vjp.loss.plan import make_plan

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
    bias: ArrayLike | None = None,
    softcap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    dtype: DTypeLike | None = None,
    residual: str | None = None,
    implementation: str | None = None,
) -> Array:
    """``cross_entropy((hidden @ kernel + bias) / temperature, labels)``, weighted and reduced.

    It takes a chunk of tokens at a time. For a mean or a sum the gradients are formed along with
    the loss, and are what is saved; with few tokens, the gradient of the logits is saved in place
    of the kernel's. ``reduction="none"`` and float16 save the operands instead, and compute each
    chunk's logits a second time.

    Args:
        hidden: ``(..., D)``.
        kernel: ``(D, classes)``.
        weights: one per token. A weight of 0 masks its token.
        reduction: ``"sum"``, ``"none"``, or ``"mean"``, which divides the sum by the total weight
            of the tokens that are not ignored, and is 0 if there are none.
        chunk_size: the most tokens in a chunk. Only the longest token axis is split. The default
            follows from the sizes and the device.
        bias: ``(classes,)``.
        softcap: as in ``cross_entropy``, and so after the bias and the temperature.
        dtype: of the loss, which otherwise has the promoted dtype of the arrays. Ask for float32
            with 16-bit activations.

    >>> print(jaxops.linear_cross_entropy(jnp.ones((3, 8)), jnp.ones((8, 4)), [0, 3, -100]))
    1.3862944
    """
    check_choice(_NAME, "reduction", reduction, ("mean", "sum", "none"))
    operands, shared = entropy.loss_arguments(
        _NAME, labels, ignore_index, label_smoothing, z_loss, softcap, dtype
    )
    operands["weights"] = None if weights is None else as_array(_NAME, "weights", weights)
    temperature = as_positive_scalar(_NAME, "temperature", temperature)
    operands["temperature"] = None if is_number(temperature) and temperature == 1 else temperature
    limit = None if chunk_size is None else as_int(_NAME, "chunk_size", chunk_size, minimum=1)
    operands = {"hidden": hidden, "kernel": kernel, "bias": bias, **operands}
    settings = Settings(reduction, limit, **shared)
    return apply(_LINEAR_CROSS_ENTROPY, operands, residual, implementation, settings=settings)


def _run(
    operands: Operands,
    settings: Settings,
    run: Runner = evaluate,
    call: Call | None = None,
    g: Any = 1.0,
) -> tuple[Any, dict[str, Any]]:
    """The loss, and the gradients that ``call`` wants."""
    specs: dict[str, Any] = {} if call is None else {name: call.spec(name) for name in call.wanted}
    on_gpu = call is not None and call.request.device.is_gpu
    plan = make_plan(*operands[:3], settings.chunk_size, "kernel" in specs, on_gpu)
    if plan.defers_kernel_gradient:
        factors: Any = plan.explicit_spec(per_class=True), plan.explicit_spec()
        specs["kernel"] = KernelFactors(*factors)
    tokens = jax.P(*explicit_spec(operands.hidden)[:-1])
    loss_spec = tokens if settings.reduction == "none" else jax.P()
    function = functools.partial(sweep, run, settings, plan, tuple(specs))
    return with_auto_sharding(function, operands, g, out_specs=(loss_spec, specs))


def _forward(settings: Settings, **operands: Any) -> Array:
    return _run(Operands(**operands), settings)[0]


def _save(call: Call, settings: Settings, **arrays: Any) -> Saved:
    operands = Operands(**arrays)
    # These need the cotangent first: one per token, or a loss scale that keeps float16 in range.
    if settings.reduction == "none" or product_dtype(operands) == jnp.float16:
        return Saved(_run(operands, settings, call.run_forward)[0], {"operands": operands})
    # One number scales every gradient, so they are formed now, while each chunk's logits exist.
    # They count as reused, since a barrier would only stop XLA from dropping a scale of 1.
    return Saved(*_run(operands, settings, call.run_forward, call))


def _backward(
    call: Call, g: Any, settings: Settings, operands: Operands | None = None, **unscaled: Any
) -> Values:
    scale = g
    if operands is not None:
        # Without this XLA may hold the logits of both passes at once.
        hidden, g = lax.optimization_barrier((operands.hidden, g))
        operands, scale = operands._replace(hidden=hidden), 1.0
        unscaled = _run(operands, settings, call.run_backward, call, g)[1]
    return {
        name: _kernel_gradient(call, part, scale)
        if isinstance(part, KernelFactors)
        else scale * part
        for name, part in unscaled.items()
    }


def _kernel_gradient(call: Call, factors: KernelFactors, scale: ArrayLike) -> Any:
    def product(g_logits: Array, hidden: Array) -> Array:
        contract = functools.partial(products.kernel_gradient, dtype=call.types["kernel"].dtype)
        return with_auto_sharding(contract, g_logits, hidden, out_specs=call.spec("kernel"))

    # The scale goes into a factor: each example of a vmap has its own, and a 16-bit product then
    # needs no float32 copy.
    scaled = cast(widen(factors.g_logits) * scale, factors.g_logits.dtype)
    return call.sum_over_batch("kernel", product, scaled, factors.hidden)


def _check(
    hidden: Array, kernel: Array, labels: Array, weights: Array | None, bias: Array | None, **_: Any
) -> None:
    shape = jnp.shape(hidden)
    products.check_kernel(_NAME, "hidden", shape, kernel)
    if kernel.shape[1] == 0:
        reject(_NAME, "kernel", "a matrix with a column per class", f"shape {kernel.shape}")
    entropy.check_labels(_NAME, labels, (*shape[:-1], kernel.shape[1]))
    if bias is not None and jnp.shape(bias) != kernel.shape[1:]:
        accepted = f"of shape {kernel.shape[1:]}, one per class"
        reject(_NAME, "bias", accepted, f"shape {jnp.shape(bias)}")
    if weights is not None:
        check_broadcasts_to(_NAME, "weights", weights, shape[:-1])


def _stock(
    hidden: Array,
    kernel: Array,
    labels: Array,
    weights: Any = 1.0,
    reduction: str = "mean",
    chunk_size: int | None = None,
    bias: Any = None,
    temperature: Any = 1.0,
    **options: Any,
) -> Array:
    logits = hidden @ kernel if bias is None else hidden @ kernel + bias
    losses = weights * stock_cross_entropy(logits / temperature, labels, **options)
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
        optional=Operands._fields[3:],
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
                "bias": Draw((128,), -1, 1),
                "softcap": Draw((), 2, 3),
                "temperature": Draw((), 0.6, 0.8),
            },
            _FEW_TOKENS,
        ],
        stock=_stock,
        math=Math(
            "logits = (hidden @ kernel + bias) / temperature; "
            "out = sum(weights * cross_entropy(logits, labels)) / sum(weights)",
            "d = dlogits / temperature; dhidden = d @ kernel.T; dkernel = hidden.T @ d; dbias = d",
        ),
    )
)
