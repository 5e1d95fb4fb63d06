"""Each model by name, with its package and its size."""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.public import language, science, vision
from benchmarks.public.program import Program


class Model(NamedTuple):
    """``build(small)`` gives it at the size for checking gradients, or at the one described."""

    package: str
    size: str
    build: Callable[[bool], Program]


MODELS = {
    "Qwen3": Model("Tunix", "0.6B, 4 layers, 4×2,048 tokens", language.qwen3),
    "Qwen3, distilled": Model("Tunix", "the same, from 1.7B", language.qwen3_distilled),
    "Llama on 8 GPUs": Model(
        "Transformers", "width 2,048, 4 layers, 8×2,048 tokens", language.llama_on_a_mesh
    ),
    "BERT": Model("Transformers", "base, 4 layers, 32×512 tokens", language.bert_masked),
    "T5": Model("Transformers", "base, 2+2 layers, 32×(512+256) tokens", language.t5_smoothed),
    "LSTM": Model("Flax", "width 512, 128×4,096 steps, float32", language.lstm),
    "ViT": Model("Transformers", "base, 4 layers, 256 images", vision.vit_base),
    "CLIP": Model("Transformers", "B/32, 4+4 layers, 1,024 pairs", vision.clip_contrastive),
    "ResNet-50": Model("Haiku", "128 images, float32", vision.resnet50),
    "Diffusion U-Net": Model("Diffusers", "2 levels, 8×64×64 latents", vision.diffusion_unet),
    "Autoencoder": Model("Diffusers", "3 levels, 8×256×256 pixels", vision.autoencoder),
    "Graph network": Model("Jraph", "6 blocks, 1,048,576 edges, float32", science.graph_network),
    "Equivariant network": Model("e3nn", "3 blocks, 262,144 edges, float32", science.equivariant),
    "Evoformer": Model("AlphaFold", "4 blocks, 128×256 residues, float32", science.evoformer),
    "Navier-Stokes": Model("JAX-CFD", "256×256 cells, 1,024 steps, float32", science.fluid),
}
