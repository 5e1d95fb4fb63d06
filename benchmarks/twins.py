"""The whole models in PyTorch, to time beside ours. The language models can use Liger's kernels."""

import functools
import importlib.util
import math
from collections.abc import Callable
from typing import Any

import jax

from benchmarks.speed.pytorch import tensor
from benchmarks.speed.timing import Run
from tests.support.models.style import Model, Style
from tests.support.models.transformers import HEAD_SIZE, LanguageModel

_DENSE = "query", "key", "value", "out", "up", "down"
_IN_FLAX = {"first": "LayerNorm_0", "second": "LayerNorm_1"}
_IN_FLAX |= {name: f"Dense_{index}" for index, name in enumerate(_DENSE)}


class LanguageTwin:
    """A ``LanguageModel`` with weights of its own: float32, with bfloat16 compute on a GPU."""

    def __init__(self, module: LanguageModel, tokens: tuple[int, ...], device: str) -> None:
        self.torch = importlib.import_module("torch")
        self.nn, self.module, self.device = self.torch.nn.functional, module, device
        self.tokens, self.labels = self.torch.randint(module.classes, (2, *tokens), device=device)
        self.parameters: dict[str, Any] = {}

    def step(self, liger: Any) -> float:
        with self.torch.autocast(self.device, self.torch.bfloat16, self.device == "cuda"):
            loss = self.loss(liger)
        self.torch.autograd.grad(loss, [*self.parameters.values()])
        return loss.item()  # This waits for the gradients, which are on the same stream.

    def adopt(self, parameters: Any, tokens: Any, labels: Any) -> None:
        """Takes the weights of Flax's GPT-2 and its batch, so that the two can be compared."""
        self.tokens, self.labels = tensor(tokens).long(), tensor(labels).long()
        layers = {"last": parameters["LayerNorm_0"]}
        for index in range(self.module.depth):
            block = parameters[f"GeluBlock_{index}"]
            layers |= {f"{index} {ours}": block[theirs] for ours, theirs in _IN_FLAX.items()}
        arrays = {"embedding": parameters["Embed_0"]["embedding"]}
        arrays["positions"] = parameters["Embed_1"]["embedding"]
        for name, layer in layers.items():
            arrays[name] = layer["kernel"].T if "kernel" in layer else layer["scale"]
            arrays[f"{name} bias"] = layer["bias"]
        self.parameters = {name: tensor(array).requires_grad_() for name, array in arrays.items()}

    def _parameter(self, name: str, *shape: int) -> Any:
        if name not in self.parameters:
            values = 0.02 * self.torch.randn(shape, device=self.device)
            self.parameters[name] = values.requires_grad_()
        return self.parameters[name]

    def _dense(self, name: str, x: Any, width: int) -> Any:
        bias = None if self.module.is_llama else self._parameter(f"{name} bias", width)
        return self.nn.linear(x, self._parameter(name, width, x.shape[-1]), bias)

    def _norm(self, liger: Any, name: str, x: Any) -> Any:
        shape = x.shape[-1:]
        scale = self._parameter(name, *shape).to(x.dtype)
        if self.module.is_llama:
            return (
                liger.liger_rms_norm(x, scale, 1e-6) if liger else self.nn.rms_norm(x, shape, scale)
            )
        bias = self._parameter(f"{name} bias", *shape).to(x.dtype)
        if liger:
            return liger.liger_layer_norm(x, scale, bias, 1e-6)
        return self.nn.layer_norm(x, shape, scale, bias, 1e-6)

    def _rotary(self, x: Any) -> Any:
        count = functools.partial(self.torch.arange, device=self.device)
        angles = count(x.shape[2])[:, None] * 1e4 ** (count(0, HEAD_SIZE, 2) / -HEAD_SIZE)
        (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
        return self.torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(
            x.dtype
        )

    def _attention(self, layer: int, x: Any) -> Any:
        width, groups = x.shape[-1], 4 if self.module.is_llama else 1
        query, key, value = (
            self._dense(f"{layer} {name}", x, size).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
            for name, size in (
                ("query", width),
                ("key", width // groups),
                ("value", width // groups),
            )
        )
        if self.module.is_llama:
            query, key = self._rotary(query), self._rotary(key)
        mixed = self.nn.scaled_dot_product_attention(
            query, key, value, is_causal=True, enable_gqa=groups > 1
        )
        return self._dense(f"{layer} out", mixed.transpose(1, 2).flatten(2), width)

    def _mlp(self, liger: Any, layer: int, x: Any) -> Any:
        hidden = self._dense(f"{layer} up", x, 4 * x.shape[-1])
        if self.module.is_llama:
            gate = self._dense(f"{layer} gate", x, 4 * x.shape[-1])
            hidden = liger.liger_swiglu(gate, hidden) if liger else self.nn.silu(gate) * hidden
        else:
            hidden = self.nn.gelu(hidden, approximate="tanh")
        return self._dense(f"{layer} down", hidden, x.shape[-1])

    def loss(self, liger: Any = None) -> Any:
        width, labels = self.module.width, self.labels.flatten()
        embedding = self._parameter("embedding", self.module.classes, width)
        x = self.nn.embedding(self.tokens, embedding)
        if not self.module.is_llama:
            x = x + self._parameter("positions", x.shape[1], width)
        x = x.bfloat16() if self.device == "cuda" else x
        for layer in range(self.module.depth):
            x = x + self._attention(layer, self._norm(liger, f"{layer} first", x))
            x = x + self._mlp(liger, layer, self._norm(liger, f"{layer} second", x))
        x = self._norm(liger, "last", x).flatten(0, 1)
        if liger:
            return liger.liger_fused_linear_cross_entropy(x, embedding, labels)
        return self.nn.cross_entropy(self.nn.linear(x, embedding), labels)


class ResNetTwin:
    """Flax's ResNet-50, with its weights. The channels are last in memory, as PyTorch advises."""

    def __init__(self, parameters: Any, images: Any, labels: Any) -> None:
        self.nn = importlib.import_module("torch.nn.functional")
        self.images, self.labels = tensor(images).permute(0, 3, 1, 2), tensor(labels).long()
        self.parameters = jax.tree.map(self._leaf, parameters)

    @staticmethod
    def _leaf(array: Any) -> Any:
        if array.ndim < 4:
            return tensor(array).requires_grad_()
        return tensor(array.transpose(3, 0, 1, 2)).permute(0, 3, 1, 2).detach().requires_grad_()

    def _padded(self, x: Any, size: int, stride: int, fill: float) -> Any:
        """With a stride, Flax pads one side more than the other."""
        padding = size - 1 - (x.shape[-1] - 1) % stride
        return self.nn.pad(x, (padding // 2, padding - padding // 2) * 2, value=fill)

    def _conv_norm(self, block: Any, index: int, x: Any, stride: int = 1) -> Any:
        kernel, norm = block[f"Conv_{index}"]["kernel"], block[f"BatchNorm_{index}"]
        size = kernel.shape[-1]
        if stride > 1 and size > 1:
            x = self.nn.conv2d(self._padded(x, size, stride, 0), kernel, stride=stride)
        else:
            x = self.nn.conv2d(x, kernel, stride=stride, padding=size // 2)
        return self.nn.batch_norm(x, None, None, norm["scale"], norm["bias"], training=True)

    def loss(self) -> Any:
        x = self._conv_norm(self.parameters, 0, self.images, 2).relu()
        x = self.nn.max_pool2d(self._padded(x, 3, 2, -math.inf), 3, 2)
        for index in range(sum(name.startswith("Bottleneck") for name in self.parameters)):
            block = self.parameters[f"Bottleneck_{index}"]
            widens = "Conv_3" in block
            stride = 2 if widens and index else 1
            y = self._conv_norm(block, 1, self._conv_norm(block, 0, x).relu(), stride).relu()
            y = self._conv_norm(block, 2, y)
            x = (y + (self._conv_norm(block, 3, x, stride) if widens else x)).relu()
        head = self.parameters["Dense_0"]
        return self.nn.cross_entropy(x.mean((2, 3)) @ head["kernel"] + head["bias"], self.labels)


def twin_steps(model: Model, on_gpu: bool) -> dict[str, Run]:
    """By contender, for those that are installed and can run this model here."""
    module, is_installed = model.module(Style()), importlib.util.find_spec
    if not isinstance(module, LanguageModel) or not is_installed("torch"):
        return {}
    if on_gpu and not importlib.import_module("torch").cuda.is_available():
        return {}
    twin = LanguageTwin(module, model.inputs[0], "cuda" if on_gpu else "cpu")
    steps: dict[str, Callable[[], float]] = {"PyTorch": functools.partial(twin.step, None)}
    if on_gpu and is_installed("liger_kernel"):
        liger = importlib.import_module("liger_kernel.transformers.functional")
        steps["Liger"] = functools.partial(twin.step, liger)
    return steps
