"""The ops in eager PyTorch, with jaxops's signatures and layouts."""

import importlib.util
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from jaxops._base.windows import window_geometry


def installed() -> bool:
    return importlib.util.find_spec("torch") is not None


def tensor(array: Any) -> Any:
    if array.dtype == np.uint32 or jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        return array  # a key stays JAX's
    return importlib.import_module("torch").from_dlpack(array).clone()


def ops(jax_masks: bool) -> SimpleNamespace:
    """With ``jax_masks``, dropout draws as JAX does, so that results can be compared."""
    torch = importlib.import_module("torch")
    nn = torch.nn.functional

    def windowed(run: Any, x: Any, window: Any, strides: Any, padding: str) -> Any:
        """PyTorch pads both sides alike, so pad for the larger side and drop what that adds."""
        geometry = window_geometry("conv", "x", tuple(x.shape), window, strides, padding, 1, True)
        shifts = [-(-(s.after - s.before) // s.stride) for s in geometry]
        pads = [s.before + shift * s.stride for s, shift in zip(geometry, shifts, strict=True)]
        out = run(x.permute(0, 3, 1, 2), pads).permute(0, 2, 3, 1)
        rows, columns = (slice(n, n + s.outputs) for s, n in zip(geometry, shifts, strict=True))
        return out[:, rows, columns]

    def conv(
        x: Any,
        kernel: Any,
        bias: Any = None,
        strides: int = 1,
        padding: str = "SAME",
        groups: int = 1,
    ) -> Any:
        weight = kernel.permute(3, 2, 0, 1)
        return windowed(
            lambda x, pads: nn.conv2d(x, weight, bias, strides, pads, 1, groups),
            x,
            kernel.shape[:2],
            strides,
            padding,
        )

    def max_pool(inputs: Any, window_shape: Any, strides: Any, padding: str = "VALID") -> Any:
        geometry = window_geometry(
            "pool", "x", tuple(inputs.shape), window_shape, strides, padding, 1, True
        )
        pads, uneven = [s.before for s in geometry], any(s.after > s.before for s in geometry)
        out = nn.max_pool2d(
            inputs.permute(0, 3, 1, 2), window_shape, strides, pads, ceil_mode=uneven
        )
        return out.permute(0, 2, 3, 1)

    def rounded(x: Any, quantizer: Any, low: int, high: int, count: int) -> Any:
        step = quantizer["step"] * (count * high) ** -0.5
        step = step + (quantizer["step"] - step).detach()
        position = (x / step).clamp(low, high)
        return (position + (position.round() - position).detach()) * step

    def quantized_conv(
        x: Any, kernel: Any, bias: Any, input_quantizer: Any, weight_quantizer: Any
    ) -> Any:
        x = rounded(x, input_quantizer, 0, 15, x[0].numel())
        return conv(x, rounded(kernel, weight_quantizer, -8, 7, kernel.numel()), bias)

    def dropout(key: Any, x: Any, rate: float) -> Any:
        if not jax_masks:
            return nn.dropout(x, rate)
        return x * tensor(jax.random.bernoulli(key, 1 - rate, tuple(x.shape))) / (1 - rate)

    def gelu(x: Any, approximate: bool = True) -> Any:
        return nn.gelu(x, approximate="tanh" if approximate else "none")

    def channels_first(run: Any, x: Any) -> Any:
        return run(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    def of_x(function: Any) -> Any:
        return lambda x, **settings: function(x, *settings.values())

    activations = ("celu", "elu", "leaky_relu", "mish", "relu", "relu6", "selu", "silu", "softplus")
    plain = ("abs", "cos", "exp", "log", "negative", "sigmoid", "sin", "sqrt", "square", "tanh")
    binary = ("add", "subtract", "multiply", "divide")
    renamed = {"hard_sigmoid": "hardsigmoid", "hard_silu": "hardswish", "hard_tanh": "hardtanh"}
    renamed |= {"log_sigmoid": "logsigmoid"} | {name: name for name in activations}
    return SimpleNamespace(
        **{name: of_x(getattr(nn, theirs)) for name, theirs in renamed.items()},
        **{name: of_x(getattr(torch, name)) for name in (*plain, *binary, "clip")},
        power=of_x(torch.pow),
        conv=conv,
        max_pool=max_pool,
        quantized_conv=quantized_conv,
        dropout=dropout,
        gelu=gelu,
        softmax=lambda x: x.softmax(-1),
        log_softmax=lambda x: x.log_softmax(-1),
        layer_norm=lambda x, scale, bias: nn.layer_norm(x, scale.shape, scale, bias, 1e-6),
        rms_norm=lambda x, scale: nn.rms_norm(x, scale.shape, scale, 1e-6),
        group_norm=lambda x, scale, bias, num_groups: channels_first(
            lambda x: nn.group_norm(x, num_groups, scale, bias, 1e-6), x
        ),
        batch_norm=lambda x, scale, bias: channels_first(
            lambda x: nn.batch_norm(x, None, None, scale, bias, training=True), x
        ),
        gated=lambda gate, up: nn.silu(gate) * up,
        gated_linear=lambda gate, up, kernel, bias: (nn.silu(gate) * up) @ kernel + bias,
        activation_linear=lambda x, kernel, bias, activation: gelu(x) @ kernel + bias,
        cross_entropy=lambda logits, labels: nn.cross_entropy(
            logits, labels.long(), reduction="none"
        ),
        linear_cross_entropy=lambda hidden, kernel, labels: nn.cross_entropy(
            hidden @ kernel, labels.long()
        ),
    )


def serves(case: str) -> bool:
    return case not in ("lsq_quantize", "masked_fill", "nans_to", "value_mask")


def gradients(out: Any, leaves: list[Any], g: Any) -> Any:
    return importlib.import_module("torch").autograd.grad(out, leaves, g)
