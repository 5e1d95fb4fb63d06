"""Image models from Hugging Face Transformers, Diffusers and Haiku."""

from typing import Any
from unittest import mock

import diffusers
import haiku as hk
import jax
import jax.numpy as jnp
import optax
import transformers
from diffusers.models import attention_flax, resnet_flax, vae_flax
from jax import Array
from transformers.models.clip import modeling_flax_clip as clip
from transformers.models.vit import modeling_flax_vit as vit

from benchmarks.public.program import Loss, Program, checkpointing, compute_dtype, with_noise

cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def _with_checkpoints(loss: Loss, *blocks: Any) -> Loss:
    return checkpointing(*blocks)(loss)


def _images(key: Array, batch: int, size: int) -> tuple[Array, Array]:
    return jax.random.normal(key, (batch, size, size, 3)), jax.random.randint(key, (batch,), 0, 10)


def vit_base(small: bool) -> Program:
    batch, size, sizes = (4, 64, (24, 2, 2, 96)) if small else (256, 224, (768, 4, 12, 3072))
    config = transformers.ViTConfig(*sizes, image_size=size, num_labels=1000)
    module = vit.FlaxViTForImageClassificationModule(config, compute_dtype(small))

    def loss(parameters: Any, images: Array, labels: Array) -> Array:
        logits = module.apply(parameters, images).logits
        return cross_entropy(logits.astype(jnp.float32), labels).mean()

    def arguments(key: Array) -> tuple[Any, ...]:
        images, labels = _images(key, batch, size)
        return module.init(key, images), images, labels

    return Program(loss, _with_checkpoints(loss, vit.FlaxViTLayer), arguments)


def clip_contrastive(small: bool) -> Program:
    batch, size = (8, 64) if small else (1024, 224)
    narrow = {"hidden_size": 24, "intermediate_size": 96, "num_attention_heads": 2}
    tower = {"num_hidden_layers": 2, **narrow} if small else {"num_hidden_layers": 4}
    config = transformers.CLIPConfig(tower, tower | {"image_size": size})
    module = clip.FlaxCLIPModule(config, compute_dtype(small))

    def inputs(images: Array, tokens: Array) -> tuple[Array, ...]:
        return tokens, images, tokens > 0, jnp.broadcast_to(jnp.arange(77), tokens.shape)

    def loss(parameters: Any, *data: Array) -> Array:
        logits = module.apply(parameters, *inputs(*data)).logits_per_text.astype(jnp.float32)
        labels = jnp.arange(batch)
        return (cross_entropy(logits, labels) + cross_entropy(logits.T, labels)).mean() / 2

    def arguments(key: Array) -> tuple[Any, ...]:
        data = _images(key, batch, size)[0], jax.random.randint(key, (batch, 77), 1, 49408)
        return module.init(key, *inputs(*data)), *data

    return Program(loss, _with_checkpoints(loss, clip.FlaxCLIPEncoderLayer), arguments)


def resnet50(small: bool) -> Program:
    batch, size = (8, 64) if small else (128, 224)
    block = hk.nets.ResNet.BlockV1

    @hk.transform_with_state
    def network(images: Array) -> Array:
        if small:
            channels = 16, 32, 48, 64
            return hk.nets.ResNet((2, 1, 1, 1), 10, channels_per_group=channels)(images, True)
        return hk.nets.ResNet50(1000)(images, True)

    def loss(parameters: Any, state: Any, images: Array, labels: Array) -> Array:
        return cross_entropy(network.apply(parameters, state, None, images)[0], labels).mean()

    call = block.__call__

    def checkpointed(self: Any, x: Array, *args: Any) -> Array:
        return hk.remat(lambda x: call(self, x, *args))(x)

    def arguments(key: Array) -> tuple[Any, ...]:
        images, labels = _images(key, batch, size)
        parameters, state = network.init(key, images)
        return with_noise(parameters, key), state, images, labels

    return Program(loss, mock.patch.object(block, "__call__", checkpointed)(loss), arguments)


def diffusion_unet(small: bool) -> Program:
    """The two outer levels of Stable Diffusion's."""
    batch, size, channels = (2, 8, (32, 64)) if small else (8, 64, (320, 640))
    module = diffusers.FlaxUNet2DConditionModel(
        size,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=channels,
        layers_per_block=1,
        cross_attention_dim=768,
        dtype=compute_dtype(small),
    )

    def loss(parameters: Any, noise: Array, *inputs: Array) -> Array:
        return optax.l2_loss(module.apply(parameters, *inputs).sample.astype("f"), noise).mean()

    def arguments(key: Array) -> tuple[Any, ...]:
        noise, latents = jax.random.normal(key, (2, batch, 4, size, size))
        inputs = latents, jnp.arange(batch), jax.random.normal(key, (batch, 77, 768))
        return module.init(key, *inputs), noise, *inputs

    blocks = resnet_flax.FlaxResnetBlock2D, attention_flax.FlaxTransformer2DModel
    return Program(loss, _with_checkpoints(loss, *blocks), arguments)


def autoencoder(small: bool) -> Program:
    """Three levels of Stable Diffusion's."""
    batch, size, channels = (2, 16, (32, 32, 64)) if small else (8, 256, (128, 256, 512))
    module = diffusers.FlaxAutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=channels,
        dtype=compute_dtype(small),
    )

    def loss(parameters: Any, images: Array) -> Array:
        return optax.l2_loss(module.apply(parameters, images).sample.astype("f"), images).mean()

    def arguments(key: Array) -> tuple[Any, ...]:
        images = jax.random.normal(key, (batch, 3, size, size))
        return module.init(key, images), images

    blocks = vae_flax.FlaxResnetBlock2D, vae_flax.FlaxAttentionBlock
    return Program(loss, _with_checkpoints(loss, *blocks), arguments)
