"""Training a language model on a text file, of which each paragraph is one example."""

import argparse
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from safetensors.flax import save_file
from tokenizers import Tokenizer

from examples.common import fetch, positive
from examples.llama import PADDING

Batch = tuple[np.ndarray, np.ndarray]


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """With those that every such example takes."""
    parser.add_argument("file", type=Path, help="the text to train on")
    parser.add_argument("--encoding", default="utf-8-sig", help="of the file, if it is not UTF-8")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--batch", type=positive, default=4)
    parser.add_argument("--length", type=positive, default=256, help="tokens per row")
    parser.add_argument("--steps", type=int, default=10, help="of training; 0 only compares")
    parser.add_argument("--output", type=Path, help="a safetensors file for the trained weights")
    options = parser.parse_args()
    if options.output and not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent} for --output")
    return options


def read_batches(options: argparse.Namespace) -> Iterator[Batch]:
    paragraphs = read_paragraphs(options.file, options.encoding)
    tokenizer: Any = Tokenizer.from_file(fetch(options.model, "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from 1.0
    examples = [ids for text in paragraphs if len(ids := list(tokenizer.encode(text).ids)) > 1]
    if not examples:
        raise SystemExit(f"{options.file} has no paragraph of two tokens or more.")
    return batches(examples, options.batch, options.length)


def read_paragraphs(path: Path, encoding: str) -> list[str]:
    try:
        text = path.read_text(encoding)
    except (OSError, LookupError) as error:
        raise SystemExit(f"Cannot read {path}: {error}") from error
    except UnicodeError as error:
        hint = "Name its encoding, as in --encoding utf-16 or --encoding cp1252."
        raise SystemExit(f"{path}: {error}. {hint}") from error
    if "\0" in text:
        raise SystemExit(f"{path} has NUL characters. If it is text, try --encoding utf-16-le.")
    return [part.strip() for part in re.split(r"\n\s*\n", text) if part.strip()]


def batches(examples: list[list[int]], size: int, length: int) -> Iterator[Batch]:
    """Random rows of tokens and their targets. A long example is cut, and a short one padded."""
    rows = [ids[i : i + length + 1] for ids in examples for i in range(0, len(ids) - 1, length)]
    random = np.random.default_rng(0)
    while True:
        tokens, targets = (
            np.zeros((size, length), np.int32),
            np.full((size, length), PADDING, np.int32),
        )
        for place, number in enumerate(random.integers(len(rows), size=size)):
            row = rows[number]
            tokens[place, : len(row) - 1], targets[place, : len(row) - 1] = row[:-1], row[1:]
        yield tokens, targets


def train(loss: Any, trained: Any, frozen: Any, data: list[Batch], rate: float) -> Any:
    optimizer = optax.adamw(rate)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(trained: Any, state: Any, frozen: Any, batch: Batch) -> tuple[Any, Any, Any]:
        value, gradients = jax.value_and_grad(loss)(trained, frozen, *batch)
        updates, state = optimizer.update(gradients, state, trained)
        return optax.apply_updates(trained, updates), state, value

    state = optimizer.init(trained)
    for number, batch in enumerate(data, 1):
        trained, state, value = step(trained, state, frozen, batch)
        print(f"step {number}: loss {value:.3f}", flush=True)
    return trained


def save(weights: nnx.State, path: Path) -> None:
    save_file({".".join(map(str, key)): p[...] for key, p in nnx.to_flat_state(weights)}, path)
