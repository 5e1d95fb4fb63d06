"""A Llama in Flax NNX, written once for stock layers and for jaxops, and its pretrained weights.

The architecture is from Touvron et al., and LoRA from Hu et al.
"""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array
from safetensors.flax import load_file

import jaxops
from examples.common import fetch

PADDING = -100  # A target with this value does not count.


def stock_head(hidden: Array, kernel: Array, targets: Array) -> Array:
    logits, counts = (hidden @ kernel).astype(jnp.float32), targets != PADDING
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets * counts)
    return losses.mean(where=counts)


def fused_head(hidden: Array, kernel: Array, targets: Array) -> Array:
    return jaxops.linear_cross_entropy(hidden, kernel, targets, dtype=jnp.float32)


@dataclasses.dataclass(frozen=True)
class Variant:
    """All that differs between the contenders."""

    layers: Any = nnx
    head: Callable[[Array, Array, Array], Array] = stock_head
    checkpoint: bool = False
    recompute: float | None = None  # If it is set, the loss goes through jaxops.lean.
    dtype: Any = jnp.bfloat16


class Projection(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rank: int, dtype: Any, rngs: nnx.Rngs) -> None:
        self.weight, self.dtype = nnx.Param(jnp.zeros((outputs, inputs))), dtype
        self.lora = nnx.LoRA(inputs, rank, outputs, dtype=dtype, rngs=rngs) if rank else None

    def __call__(self, x: Array) -> Array:
        y = x @ self.weight[...].astype(self.dtype).T
        return y if self.lora is None else y + self.lora(x)


class Block(nnx.Module):
    """The attributes have the names that the checkpoint uses."""

    def __init__(self, variant: Variant, config: dict[str, Any], rank: int, rngs: nnx.Rngs) -> None:
        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.variant, self.rope_theta = variant, config["rope_theta"]
        self.head_size = config.get("head_dim") or width // config["num_attention_heads"]
        queries = self.head_size * config["num_attention_heads"]
        keys = self.head_size * config["num_key_value_heads"]

        def projections(**sizes: tuple[int, int]) -> nnx.Dict:
            return nnx.Dict(
                {n: Projection(*s, rank, variant.dtype, rngs) for n, s in sizes.items()}
            )

        self.self_attn = projections(
            q_proj=(width, queries),
            k_proj=(width, keys),
            v_proj=(width, keys),
            o_proj=(queries, width),
        )
        self.mlp = projections(
            gate_proj=(width, hidden), up_proj=(width, hidden), down_proj=(hidden, width)
        )
        self.input_layernorm = _norm(variant, config, rngs)
        self.post_attention_layernorm = _norm(variant, config, rngs)

    def __call__(self, x: Array) -> Array:
        layers, normed = self.variant.layers, self.input_layernorm(x)
        query, key, value = (
            self.self_attn[name](normed).reshape(*x.shape[:2], -1, self.head_size)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        # Padding comes last in each row, so the causal mask already hides it.
        mixed = layers.dot_product_attention(
            self.rotate(query), self.rotate(key), value, is_causal=True
        )
        x += self.self_attn["o_proj"](mixed.reshape(*x.shape[:2], -1))
        normed = self.post_attention_layernorm(x)
        gate, up = self.mlp["gate_proj"](normed), self.mlp["up_proj"](normed)
        return x + self.mlp["down_proj"](layers.silu(gate) * up)

    def rotate(self, x: Array) -> Array:
        rates = self.rope_theta ** -jnp.linspace(0, 1, self.head_size // 2, endpoint=False)
        angles = jnp.arange(x.shape[1])[:, None, None] * rates
        (first, second), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        rotated = jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1)
        return rotated.astype(x.dtype)


def _norm(variant: Variant, config: dict[str, Any], rngs: nnx.Rngs) -> nnx.RMSNorm:
    settings = {"epsilon": config["rms_norm_eps"], "dtype": variant.dtype, "rngs": rngs}
    return variant.layers.RMSNorm(config["hidden_size"], **settings)


class Llama(nnx.Module):
    """The blocks are stacked along a first axis and scanned, which compiles one block only."""

    def __init__(self, variant: Variant, config: dict[str, Any], rank: int) -> None:
        self.variant = variant
        self.embed_tokens = nnx.Param(jnp.zeros((config["vocab_size"], config["hidden_size"])))
        keys = jax.random.split(jax.random.key(0), config["num_hidden_layers"])
        self.layers = jax.vmap(lambda key: Block(variant, config, rank, nnx.Rngs(key)))(keys)
        self.norm = _norm(variant, config, nnx.Rngs(0))

    def logits(self, tokens: Array) -> Array:
        return jnp.matmul(*self.before_the_head(tokens)).astype(jnp.float32)

    def loss(self, tokens: Array, targets: Array) -> Array:
        return self.variant.head(*self.before_the_head(tokens), targets)

    def before_the_head(self, tokens: Array) -> tuple[Array, Array]:
        """The last hidden states, and the head's kernel."""

        def step(x: Array, block: Block) -> tuple[Array, None]:
            return block(x), None

        table = self.embed_tokens[...].astype(self.variant.dtype)
        body = jax.checkpoint(step, prevent_cse=False) if self.variant.checkpoint else step
        x, _ = jax.lax.scan(body, table[tokens], self.layers)
        return self.norm(x), table.T


def load(source: str, rank: int) -> tuple[dict[str, Any], nnx.State, nnx.State]:
    """The configuration, the weights to train in float32, and the frozen ones as stored."""
    config = json.loads(Path(fetch(source, "config.json")).read_text("utf-8"))
    served = {"model_type": "llama", "tie_word_embeddings": True, "rope_scaling": None}
    served |= {"attention_bias": False, "mlp_bias": False, "hidden_act": "silu"}
    for name, value in served.items():
        if (config.get(name) or None) != (value or None):
            raise SystemExit(f"This example needs {name}={value}; {source} has {config.get(name)}.")
    if "rope_theta" not in config:
        raise SystemExit(f"This example needs rope_theta in the config.json of {source}.")
    stored = load_file(fetch(source, "model.safetensors"))

    def pretrained(path: tuple[Any, ...]) -> Array:
        name = ".".join(part for part in path if part not in ("layers", "weight", "scale"))
        if path[0] != "layers":
            return stored[f"model.{name}.weight"]
        depth = config["num_hidden_layers"]
        return jnp.stack([stored[f"model.layers.{i}.{name}.weight"] for i in range(depth)])

    adapters = jax.jit(lambda: nnx.state(Llama(Variant(), config, rank), nnx.LoRAParam))()
    weights = nnx.state(nnx.eval_shape(lambda: Llama(Variant(), config, 0)))
    for path, variable in nnx.to_flat_state(weights):
        variable.set_value(pretrained(path) if rank else pretrained(path).astype(jnp.float32))
    return (config, adapters, weights) if rank else (config, weights, adapters)


def loss_function(variant: Variant, config: dict[str, Any], rank: int) -> Callable[..., Array]:
    """Of the trained weights, the frozen ones, the tokens and their targets."""
    graph = nnx.graphdef(nnx.eval_shape(lambda: Llama(variant, config, rank)))

    def loss(trained: nnx.State, frozen: nnx.State, *batch: Array) -> Array:
        return nnx.merge(graph, trained, frozen).loss(*batch)

    return loss if variant.recompute is None else jaxops.lean(loss, recompute=variant.recompute)
