"""Blocks with ops placed by hand. The stock side uses Flax's own layers."""

import dataclasses
import functools
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax import Array

import jaxops
from jaxops.linen import LSQ
from tests.support.workloads import STOCK, Style, Workload, pooled_blocks


def _flax_batch_norm(x: Array, scale: Array, bias: Array) -> tuple[Array, ...]:
    running = {"mean": jnp.zeros(scale.shape), "var": jnp.ones(scale.shape)}
    variables = {"params": {"scale": scale, "bias": bias}, "batch_stats": running}
    y, state = linen.BatchNorm(use_running_average=False, momentum=0.0).apply(
        variables, x, mutable=True
    )
    return y, state["batch_stats"]["mean"], state["batch_stats"]["var"]


def _flax(module: linen.Module, x: Array, **parameters: Any) -> Any:
    return module.apply({"params": parameters}, x)


_WEIGHTS, _INPUTS = LSQ(4), LSQ(4, signed=False)


def _quantized_conv(x: Array, **parameters: Any) -> Array:
    features = len(parameters["bias"])
    layer = jaxops.linen.QuantizedConv(features, (3, 3), weights=_WEIGHTS, inputs=_INPUTS)
    return _flax(layer, x, **parameters)


def _stock_quantized_conv(
    x: Array, kernel: Array, bias: Array, input_quantizer: Any, weight_quantizer: Any
) -> Array:
    def rounded(array: Array, quantizer: Any, lsq: LSQ, count: int) -> Array:
        grid = {"qmin": lsq.qmin, "qmax": lsq.qmax, "grad_scale": (count * lsq.qmax) ** -0.5}
        return STOCK.lsq_quantize(array, quantizer["step"], **grid)

    x = rounded(x, input_quantizer, _INPUTS, x.size // len(x))
    kernel = rounded(kernel, weight_quantizer, _WEIGHTS, kernel.size)
    return STOCK.conv(x, kernel, bias, padding="SAME")


FLAX = SimpleNamespace(
    **vars(STOCK)
    | {
        "layer_norm": functools.partial(_flax, linen.LayerNorm()),
        "rms_norm": functools.partial(_flax, linen.RMSNorm()),
        "batch_norm": _flax_batch_norm,
        "quantized_conv": _stock_quantized_conv,
    }
)

# A norm that feeds a dense layer saves its output for free.
LEAN = SimpleNamespace(
    **{name: getattr(jaxops, name) for name in jaxops.__all__}
    | {
        "layer_norm": functools.partial(jaxops.layer_norm, residual="output"),
        "rms_norm": functools.partial(jaxops.rms_norm, residual="output"),
        "quantized_conv": _quantized_conv,
    }
)


def _dense(inputs: int, outputs: int) -> dict[str, tuple[int, ...]]:
    return {"kernel": (inputs, outputs), "bias": (outputs,)}


def _norm(width: int) -> dict[str, tuple[int, ...]]:
    return {"scale": (width,), "bias": (width,)}


def _linear(x: Array, layer: Any) -> Array:
    return x @ layer["kernel"] + layer["bias"]


def _mlp(ops: Any, x: Array, layer: Any) -> Array:
    hidden = _linear(ops.layer_norm(x, **layer["norm"]), layer["up"])
    out = ops.activation_linear(x=hidden, **layer["down"], activation=jaxops.gelu)
    return x + ops.dropout(layer["key"], out, 0.1)


def _mlp_shapes(width: int) -> dict[str, Any]:
    key = jax.ShapeDtypeStruct((2,), jnp.uint32)
    return {
        "norm": _norm(width),
        "up": _dense(width, 4 * width),
        "down": _dense(4 * width, width),
        "key": key,
    }


def _stacked(block: Any, shapes: Any, inputs: tuple[int, ...], depth: int) -> Workload:
    def loss(style: Style, layers: Any, x: Array) -> Array:
        return style.energy(style.stack(functools.partial(block, style.ops), x, layers))

    return Workload(loss, [shapes] * depth, inputs, repeats=True)


def mlp(inputs: tuple[int, ...] = (8, 512, 512), depth: int = 12) -> Workload:
    return _stacked(_mlp, _mlp_shapes(inputs[-1]), inputs, depth)


def resnet(inputs: tuple[int, ...] = (32, 56, 56, 64), depth: int = 6) -> Workload:
    def block(ops: Any, x: Array, layer: Any) -> Array:
        def normed(x: Array, part: Any) -> Array:
            return ops.batch_norm(ops.conv(x, part["kernel"], padding="SAME"), **part["norm"])[0]

        return ops.relu(x + normed(ops.relu(normed(x, layer[0])), layer[1]))

    width = inputs[-1]
    return _stacked(
        block, [{"kernel": (3, 3, width, width), "norm": _norm(width)}] * 2, inputs, depth
    )


def lsq(inputs: tuple[int, ...] = (32, 32, 32, 64), depth: int = 6) -> Workload:
    """The pooled blocks, with every kernel and every convolution's input at 4 bits."""
    workload = pooled_blocks(inputs, depth, lambda ops: ops.quantized_conv)
    steps = {"input_quantizer": {"step": ()}, "weight_quantizer": {"step": ()}}
    layers = [[conv | steps for conv in block] for block in workload.layers]
    return dataclasses.replace(workload, layers=layers)


def lm_head(tokens: int = 4096, width: int = 512, classes: int = 32000) -> Workload:
    def loss(style: Style, layers: Any, labels: Array) -> Array:
        hidden, kernel = layers[0]["hidden"], layers[0]["kernel"]
        if style.policy is None or style.ops is LEAN:
            return style.ops.linear_cross_entropy(hidden, kernel, labels)

        # Checkpointing helps here only together with a loop over chunks.
        def chunk(total: Array, part: Any) -> Array:
            return total + style.ops.linear_cross_entropy(part[0], kernel, part[1]) / 16

        parts = hidden.reshape(16, -1, width), labels.reshape(16, -1)
        return dataclasses.replace(style, scan=True).stack(chunk, jnp.float32(0), [parts])

    layers = [{"hidden": (tokens, width), "kernel": (width, classes)}]
    return Workload(loss, layers, jax.ShapeDtypeStruct((tokens,), jnp.int32))
