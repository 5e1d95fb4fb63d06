"""A diffusion model's U-Net, and the stack of GroupNorm, SiLU and convolution that it repeats."""

from collections.abc import Sequence

import flax.linen
import jax.numpy as jnp
from jax import Array

from tests.support.models.style import Model, Style


def _norm_silu_conv(style: Style, x: Array, width: int) -> Array:
    x = style.nn.silu(style.nn.GroupNorm(32, dtype=style.dtype)(x))
    return style.nn.Conv(width, (3, 3), dtype=style.dtype)(x)


def _squared_error(x: Array, noise: Array) -> Array:
    return jnp.mean(jnp.square(x.astype(jnp.float32) - noise))


class ResidualBlock(flax.linen.Module):
    style: Style
    width: int

    @flax.linen.compact
    def __call__(self, x: Array, time: Array) -> Array:
        style, nn = self.style, self.style.nn
        y = _norm_silu_conv(style, x, self.width)
        y += nn.Dense(self.width, dtype=style.dtype)(nn.silu(time))[:, None, None]
        y = _norm_silu_conv(style, y, self.width)
        return y + (x if x.shape == y.shape else nn.Conv(self.width, (1, 1), dtype=style.dtype)(x))


class SelfAttention(flax.linen.Module):
    style: Style

    @flax.linen.compact
    def __call__(self, x: Array) -> Array:
        nn, dtype, width = self.style.nn, self.style.dtype, x.shape[-1]
        pixels = nn.GroupNorm(32, dtype=dtype)(x).reshape(len(x), -1, width)
        query, key, value = (nn.Dense(width, dtype=dtype)(pixels) for _ in range(3))
        mixed = nn.softmax(query @ key.mT * width**-0.5) @ value
        return x + nn.Dense(width, dtype=dtype)(mixed).reshape(x.shape)


class UNet(flax.linen.Module):
    style: Style
    widths: Sequence[int]
    blocks: int

    @flax.linen.compact
    def __call__(self, images: Array, noise: Array) -> Array:
        style, nn, dtype = self.style, self.style.nn, self.style.dtype
        block = style.block(ResidualBlock)
        times = jnp.linspace(0, 1000, len(images))[:, None]
        time = nn.Dense(512, dtype=dtype)(jnp.sin(times * 1e4 ** -jnp.linspace(0, 1, 128)))
        skips = [nn.Conv(self.widths[0], (3, 3), dtype=dtype)(images + noise)]
        for level, width in enumerate(self.widths):
            if level:
                skips.append(nn.Conv(skips[-1].shape[-1], (3, 3), 2, dtype=dtype)(skips[-1]))
            for _ in range(self.blocks):
                skips.append(block(style, width)(skips[-1], time))
        x = block(style, self.widths[-1])(style.block(SelfAttention)(style)(skips[-1]), time)
        for width in reversed(self.widths):
            for _ in range(self.blocks + 1):
                x = block(style, width)(jnp.concatenate([x, skips.pop()], -1), time)
            if skips:
                x = nn.Conv(width, (3, 3), dtype=dtype)(x.repeat(2, 1).repeat(2, 2))
        return _squared_error(_norm_silu_conv(style, x, noise.shape[-1]), noise)


class StackLayer(flax.linen.Module):
    style: Style

    @flax.linen.compact
    def __call__(self, x: Array) -> Array:
        return _norm_silu_conv(self.style, x, x.shape[-1])


class GroupNormStack(flax.linen.Module):
    style: Style
    depth: int

    @flax.linen.compact
    def __call__(self, x: Array, noise: Array) -> Array:
        for _ in range(self.depth):
            x = self.style.block(StackLayer)(self.style)(x)
        return _squared_error(x, noise)


class ResidualStack(flax.linen.Module):
    style: Style

    @flax.linen.compact
    def __call__(self, x: Array, noise: Array) -> Array:
        style, width = self.style, x.shape[-1]
        for _ in range(2):
            x += _norm_silu_conv(style, _norm_silu_conv(style, x, width), width)
        return _squared_error(x, noise)


def residual_stack(shape: tuple[int, ...]) -> Model:
    return Model(ResidualStack, (shape, "bfloat16"), (shape, "bfloat16"))


def unet(
    batch: int = 32, size: int = 64, widths: Sequence[int] = (128, 256, 256, 256), blocks: int = 2
) -> Model:
    images = (batch, size, size, 3), "bfloat16"
    return Model(lambda style: UNet(style, widths, blocks), images, images)


def group_norm_stack(batch: int = 32, size: int = 64, depth: int = 8) -> Model:
    images = (batch, size, size, 128), "bfloat16"
    return Model(lambda style: GroupNormStack(style, depth), images, images)
