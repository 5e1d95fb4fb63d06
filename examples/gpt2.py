"""Fine-tune GPT-2 on a text file, beside stock layers: python -m examples.gpt2 FILE

The architecture is from Radford et al., and the default weights are Hugging Face's DistilGPT2.
"""

import argparse
import codecs
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jaxops
from examples.common import compare, fetch, positive


class Block(nnx.Module):
    """The attributes have the names that the checkpoint uses."""

    def __init__(self, layers: Any, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        width, self.heads = config["n_embd"], config["n_head"]
        self.ln_1 = layers.LayerNorm(width, epsilon=config["layer_norm_epsilon"], rngs=rngs)
        self.ln_2 = layers.LayerNorm(width, epsilon=config["layer_norm_epsilon"], rngs=rngs)
        self.attn = nnx.Dict(
            c_attn=layers.Linear(width, 3 * width, rngs=rngs),
            c_proj=layers.Linear(width, width, rngs=rngs),
        )
        self.mlp = nnx.Dict(
            c_fc=layers.Linear(width, 4 * width, rngs=rngs),
            c_proj=layers.Linear(4 * width, width, rngs=rngs),
        )
        self.dropout = layers.Dropout(config["resid_pdrop"])
        self.softmax, self.gelu = layers.softmax, layers.gelu

    def __call__(self, x: Array, rngs: nnx.Rngs) -> Array:
        batch, length, _ = x.shape
        qkv = self.attn["c_attn"](self.ln_1(x)).reshape(batch, length, 3, self.heads, -1)
        query, key, value = qkv.transpose(2, 0, 3, 1, 4)
        scores = query @ key.mT / key.shape[-1] ** 0.5
        mixed = self.softmax(scores, where=jnp.tri(length, dtype=bool)) @ value
        x += self.dropout(self.attn["c_proj"](mixed.swapaxes(1, 2).reshape(x.shape)), rngs=rngs)
        hidden = self.gelu(self.mlp["c_fc"](self.ln_2(x)))
        return x + self.dropout(self.mlp["c_proj"](hidden), rngs=rngs)


class GPT2(nnx.Module):
    """``layers`` is ``flax.nnx`` or ``jaxops.nnx``, and ``head`` one of the two losses below."""

    def __init__(self, layers: Any, head: Any, config: dict[str, Any]) -> None:
        rngs, width, self.head = nnx.Rngs(0), config["n_embd"], head
        self.wte = layers.Embed(config["vocab_size"], width, rngs=rngs)
        self.wpe = layers.Embed(config["n_positions"], width, rngs=rngs)
        self.h = nnx.List(Block(layers, config, rngs) for _ in range(config["n_layer"]))
        self.ln_f = layers.LayerNorm(width, epsilon=config["layer_norm_epsilon"], rngs=rngs)

    def features(self, tokens: Array, seed: Array | int) -> Array:
        x, rngs = (
            self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1])),
            nnx.Rngs(jax.random.key(seed)),
        )
        for block in self.h:
            x = block(x, rngs)
        return self.ln_f(x)

    def __call__(self, tokens: Array) -> Array:
        return self.wte.attend(self.features(tokens, 0))

    def loss(self, tokens: Array, targets: Array, seed: Array | int = 0) -> Array:
        return self.head(self.features(tokens, seed), self.wte.embedding[...].T, targets)


def stock_head(hidden: Array, kernel: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ kernel, labels).mean()


def load(source: str) -> list[GPT2]:
    """The model with stock layers, and with jaxops."""
    config = json.loads(Path(fetch(source, "config.json")).read_text("utf-8"))
    stored = load_file(fetch(source, "model.safetensors"))
    weights = {name.removeprefix("transformer."): jnp.asarray(a) for name, a in stored.items()}

    def pretrained(layers: Any, head: Any) -> GPT2:
        graph, state = nnx.split(nnx.eval_shape(lambda: GPT2(layers, head, config)))
        for (*path, name), variable in nnx.to_flat_state(state):
            theirs = ".".join([*map(str, path), "bias" if name == "bias" else "weight"])
            variable.set_value(weights[theirs])
        return nnx.merge(graph, state)

    return [pretrained(nnx, stock_head), pretrained(jaxops.nnx, jaxops.linear_cross_entropy)]


def read_text(path: Path, encoding: str | None) -> str:
    """UTF-8, or the Unicode encoding that a byte order mark names. Line ends become newlines."""
    marks = {
        "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
        "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    }
    try:
        data = path.read_bytes()
        marked = next((name for name, bom in marks.items() if data.startswith(bom)), "utf-8")
        text = data.decode(encoding or marked).removeprefix("\ufeff")
    except (OSError, LookupError) as error:
        raise SystemExit(f"Cannot read {path}: {error}") from error
    except UnicodeError as error:
        raise SystemExit(f"{path}: {error}. Name its encoding, as in --encoding cp1252.") from error
    if "\0" in text:
        raise SystemExit(f"{path} has NUL characters. If it is text, try --encoding utf-16-le.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def fine_tune(model: GPT2, batches: list[tuple[Any, Any]]) -> None:
    optimizer = nnx.Optimizer(model, optax.adamw(5e-5), wrt=nnx.Param)

    @nnx.jit
    def step(model: GPT2, optimizer: Any, tokens: Array, targets: Array, seed: int) -> Array:
        loss, gradients = nnx.value_and_grad(GPT2.loss)(model, tokens, targets, seed)
        optimizer.update(model, gradients)
        return loss

    for number, batch in enumerate(batches):
        print(f"step {number + 1}: loss {step(model, optimizer, *batch, number):.3f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the text to fine-tune on")
    parser.add_argument("--encoding", help="of the file, if it is not Unicode")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--batch", type=positive, default=4)
    parser.add_argument("--length", type=positive, default=256, help="tokens per sequence")
    parser.add_argument("--steps", type=positive, default=10, help="of fine-tuning")
    parser.add_argument("--repeats", type=positive, default=3, help="timed steps")
    options = parser.parse_args()

    text = read_text(options.file, options.encoding)
    tokenizer: Any = Tokenizer.from_file(fetch(options.model, "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from 1.0
    tokens = np.array(tokenizer.encode(text).ids)
    if len(tokens) <= options.length:
        parser.error(
            f"{options.file} has {len(tokens)} tokens, too few for --length {options.length}"
        )
    stock, lean = load(options.model)
    if options.length > (longest := lean.wpe.num_embeddings):
        parser.error(f"--length must be at most {longest} for this model; got {options.length}")
    shape = options.steps, options.batch, 1
    starts = np.random.default_rng(0).integers(len(tokens) - options.length, size=shape)
    batches = [(w[:, :-1], w[:, 1:]) for w in tokens[starts + np.arange(options.length + 1)]]
    compare(stock, lean, GPT2.loss, batches[0], options.repeats)
    fine_tune(lean, batches)
