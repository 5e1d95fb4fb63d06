"""GPT-2, a Llama of 1B parameters, and ViT-B."""

import functools
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxops
from tests.support.models.style import Model, Style, classification_loss

HEAD_SIZE = 64


@jax.custom_vjp
def opaque_attention(query: Array, key: Array, value: Array) -> Array:
    """Reads, writes and saves what cuDNN's attention does, which compiles only with a driver."""
    query, key, value = lax.optimization_barrier((query, key, value))
    groups = query.shape[2] // key.shape[2]
    return lax.optimization_barrier(query * jnp.repeat(key * value, groups, 2))


def _opaque_forward(query: Array, key: Array, value: Array) -> tuple[Array, Any]:
    operands = lax.optimization_barrier((query, key, value))
    out = opaque_attention(*operands)
    return out, (*operands, out)


def _opaque_backward(saved: Any, g: Array) -> tuple[Array, ...]:
    query, key, value, out, g = lax.optimization_barrier((*saved, g))
    # No tile passes through cuDNN, and none through this. XLA cancels it.
    g = jnp.flip(jnp.flip(g))
    dquery = query * out * g
    shared = dquery[:, :, : key.shape[2]]
    return lax.optimization_barrier((dquery, key * shared, value * shared))


opaque_attention.defvjp(_opaque_forward, _opaque_backward)


def _causal_attention(style: Style, query: Array, key: Array, value: Array) -> Array:
    if style.fused_attention is None:
        return jax.nn.dot_product_attention(query, key, value, is_causal=True)
    return style.fused_attention(query, key, value)


def _heads(style: Style, x: Array, width: int, use_bias: bool = True) -> Array:
    projected = style.nn.Dense(width, use_bias, style.dtype)(x)
    return projected.reshape(*x.shape[:2], -1, HEAD_SIZE)


def _rotary(x: Array) -> Array:
    rates = 1e4 ** -jnp.linspace(0, 1, HEAD_SIZE // 2, endpoint=False)
    angles = jnp.arange(x.shape[1])[:, None, None] * rates
    first, second = jnp.split(x.astype(jnp.float32), 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    rotated = jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1)
    return rotated.astype(x.dtype)


class GeluBlock(flax.linen.Module):
    """GPT-2's block with fused attention, or ViT's with plain attention and dropout."""

    style: Style
    is_causal: bool

    @flax.linen.compact
    def __call__(self, x: Array, _: None = None) -> tuple[Array, None]:
        nn, dtype, width = self.style.nn, self.style.dtype, x.shape[-1]
        dropout = nn.Dropout(0.0 if self.is_causal else 0.1, deterministic=False)
        normed = nn.LayerNorm(dtype=dtype)(x)
        query, key, value = (_heads(self.style, normed, width) for _ in range(3))
        if self.is_causal:
            mixed = _causal_attention(self.style, query, key, value)
        else:
            weights = nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", query * HEAD_SIZE**-0.5, key))
            mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, value)
        x += dropout(nn.Dense(width, dtype=dtype)(mixed.reshape(x.shape)))
        hidden = nn.gelu(nn.Dense(4 * width, dtype=dtype)(nn.LayerNorm(dtype=dtype)(x)))
        return x + dropout(nn.Dense(width, dtype=dtype)(hidden)), None


def _flax_attention(style: Style, query: Array, key: Array, value: Array) -> Array:
    key, value = (x.repeat(query.shape[2] // x.shape[2], 2) for x in (key, value))
    mask = style.nn.make_causal_mask(query[:1, :, 0, 0])
    return style.nn.dot_product_attention(query, key, value, mask=mask)


class LlamaBlock(flax.linen.Module):
    style: Style
    flax_attention: bool

    @flax.linen.compact
    def __call__(self, x: Array, _: None = None) -> tuple[Array, None]:
        nn, dtype, width = self.style.nn, self.style.dtype, x.shape[-1]
        dense = functools.partial(nn.Dense, use_bias=False, dtype=dtype)
        normed = nn.RMSNorm(dtype=dtype)(x)
        query, key, value = (_heads(self.style, normed, width // n, False) for n in (1, 4, 4))
        attention = _flax_attention if self.flax_attention else _causal_attention
        mixed = attention(self.style, _rotary(query), _rotary(key), value)
        x += dense(width)(mixed.reshape(x.shape))
        normed = nn.RMSNorm(dtype=dtype)(x)
        return x + dense(width)(nn.silu(dense(4 * width)(normed)) * dense(4 * width)(normed)), None


class LanguageModel(flax.linen.Module):
    style: Style
    is_llama: bool
    width: int
    depth: int
    classes: int
    scan: bool = False
    flax_attention: bool = False

    @flax.linen.compact
    def __call__(self, tokens: Array, labels: Array) -> Array:
        style, nn = self.style, self.style.nn
        embedding = nn.Embed(self.classes, self.width, dtype=style.dtype)
        x = embedding(tokens)
        if not self.is_llama:
            x += nn.Embed(tokens.shape[1], self.width, style.dtype)(jnp.arange(tokens.shape[1]))
        block = style.block(LlamaBlock if self.is_llama else GeluBlock, self.scan)
        settings = style, self.flax_attention if self.is_llama else True
        if self.scan:
            stack = nn.scan(
                block, variable_axes={"params": 0}, split_rngs={"params": True}, length=self.depth
            )
            x, _ = stack(*settings)(x, None)
        else:
            for _ in range(self.depth):
                x, _ = block(*settings)(x)
        x = (nn.RMSNorm if self.is_llama else nn.LayerNorm)(dtype=style.dtype)(x)
        if style.fused_head:
            kernel = embedding.embedding.astype(style.dtype).T
            return jaxops.linear_cross_entropy(x, kernel, labels, dtype=jnp.float32)
        return classification_loss(embedding.attend(x), labels)


class VisionTransformer(flax.linen.Module):
    style: Style
    depth: int

    @flax.linen.compact
    def __call__(self, images: Array, labels: Array) -> Array:
        nn, dtype = self.style.nn, self.style.dtype
        x = nn.Conv(768, (16, 16), 16, dtype=dtype)(images).reshape(len(images), -1, 768)
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:]).astype(dtype)
        for _ in range(self.depth):
            x, _ = self.style.block(GeluBlock)(self.style, False)(x)
        return classification_loss(nn.Dense(1000)(nn.LayerNorm(dtype=dtype)(x).mean(1)), labels)


def gpt2(
    batch: int = 16, length: int = 1024, depth: int = 12, classes: int = 50304, width: int = 768
) -> Model:
    tokens = (batch, length), "int32"
    return Model(lambda style: LanguageModel(style, False, width, depth, classes), tokens, tokens)


def llama(
    batch: int = 4,
    length: int = 2048,
    width: int = 2048,
    depth: int = 16,
    classes: int = 128256,
    scan: bool = False,
    flax_attention: bool = False,
) -> Model:
    tokens = (batch, length), "int32"
    settings = True, width, depth, classes, scan, flax_attention
    return Model(lambda style: LanguageModel(style, *settings), tokens, tokens)


def vit(batch: int = 128, depth: int = 12) -> Model:
    images, labels = ((batch, 224, 224, 3), "bfloat16"), ((batch,), "int32")
    return Model(lambda style: VisionTransformer(style, depth), images, labels)
