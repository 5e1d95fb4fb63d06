"""Llama 3.1 8B with LoRA on all seven projections, in plain JAX, for one long sequence."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

fused_attention = functools.partial(
    jax.nn.dot_product_attention, is_causal=True, implementation="cudnn"
)


def _rms_norm(x: Array, scale: Array) -> Array:
    wide = x.astype(jnp.float32)
    wide *= lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)
    return wide.astype(x.dtype) * scale


def _rotated(x: Array) -> Array:
    half = x.shape[-1] // 2
    angles = jnp.outer(jnp.arange(x.shape[1]), 500_000 ** (-jnp.arange(half) / half))[:, None]
    real, imaginary = x[..., :half].astype(jnp.float32), x[..., half:].astype(jnp.float32)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    turned = real * cos - imaginary * sin, imaginary * cos + real * sin
    return jnp.concatenate(turned, -1).astype(x.dtype)


@dataclass(frozen=True)
class Llama:
    width: int = 4096
    hidden: int = 14336
    depth: int = 32
    classes: int = 128256
    head_size: int = 128
    rank: int = 32
    attention: Callable[..., Array] = fused_attention
    is_checkpointed: bool = False

    def _layer(self, x: Array, weights: Any) -> tuple[Array, None]:
        frozen, adapters = weights

        def project(name: str, x: Array) -> Array:
            return x @ frozen[name] + (x @ adapters[name]["a"]) @ adapters[name]["b"]

        normed = _rms_norm(x, frozen["attention_norm"])
        query, key, value = (
            project(name, normed).reshape(*x.shape[:2], -1, self.head_size)
            for name in ("query", "key", "value")
        )
        x += project("out", self.attention(_rotated(query), _rotated(key), value).reshape(x.shape))
        normed = _rms_norm(x, frozen["mlp_norm"])
        return x + project(
            "down", jax.nn.silu(project("gate", normed)) * project("up", normed)
        ), None

    def loss(self, adapters: Any, frozen: Any, tokens: Array, labels: Array) -> Array:
        layer = self._layer
        if self.is_checkpointed:
            layer = jax.checkpoint(layer, prevent_cse=False)
        x, _ = lax.scan(layer, frozen["embedding"][tokens], (frozen["layers"], adapters))
        logits = (_rms_norm(x, frozen["norm"]) @ frozen["head"]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    def argument_types(self, length: int, dtype: Any = jnp.bfloat16) -> tuple[Any, ...]:
        def weight(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype)

        width, depth = self.width, self.depth
        shapes = dict.fromkeys(["query", "out"], (width, width))
        shapes |= dict.fromkeys(["key", "value"], (width, width // 4))
        shapes |= dict.fromkeys(["gate", "up"], (width, self.hidden))
        shapes["down"] = self.hidden, width
        adapters = {
            name: {"a": weight(depth, rows, self.rank), "b": weight(depth, self.rank, columns)}
            for name, (rows, columns) in shapes.items()
        }
        layers = {name: weight(depth, *shape) for name, shape in shapes.items()}
        layers |= dict.fromkeys(["attention_norm", "mlp_norm"], weight(depth, width))
        frozen = {
            "embedding": weight(self.classes, width),
            "layers": layers,
            "norm": weight(width),
            "head": weight(width, self.classes),
        }
        tokens = jax.ShapeDtypeStruct((1, length), jnp.int32)
        return adapters, frozen, tokens, tokens
