"""Distil a larger Llama into a smaller one on a text file: python -m examples.distil FILE

The defaults are Hugging Face's SmolLM2-360M and SmolLM2-135M. The loss is Hinton, Vinyals and
Dean's, in plain optax, and ``lean`` is the only change.
"""

import argparse
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax import Array

import jaxops
from examples.common import difference, print_peaks
from examples.llama import PADDING, Llama, Variant, load
from examples.text import parse_options, read_batches, save, train

TEMPERATURE = 2.0


def loss_function(configs: list[dict[str, Any]], dtype: Any) -> Callable[..., Array]:
    def graph_of(config: dict[str, Any]) -> Any:
        return nnx.graphdef(nnx.eval_shape(lambda: Llama(Variant(dtype=dtype), config, 0)))

    student, teacher = map(graph_of, configs)

    def loss(trained: nnx.State, frozen: nnx.State, tokens: Array, targets: Array) -> Array:
        logits = nnx.merge(student, trained).logits(tokens)
        taught = jax.nn.softmax(nnx.merge(teacher, frozen).logits(tokens) / TEMPERATURE)
        counts = targets != PADDING
        soft = optax.kl_divergence(jax.nn.log_softmax(logits / TEMPERATURE), taught)
        hard = optax.softmax_cross_entropy_with_integer_labels(logits, targets * counts)
        return (TEMPERATURE**2 * soft + hard).mean(where=counts)

    return loss


def check_gradients(loss: Callable[..., Array], recompute: float, *arguments: Any) -> None:
    with jax.default_matmul_precision("highest"):
        losses = jaxops.lean(loss, recompute=recompute), loss
        apart = difference(*(jax.jit(jax.grad(each))(*arguments) for each in losses))
    print(f"In float32, lean's gradients differ from stock's by {apart:.0e}.\n", flush=True)
    if not apart <= 1e-3:
        raise SystemExit("That is more than rounding.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="with the same tokenizer"
    )
    parser.add_argument("--recompute", type=float, default=0.2, help="as lean takes it")
    parser.add_argument("--only-train", action="store_true", help="do not compare with stock")
    options = parse_options(parser)
    data = read_batches(options)
    (student, trained, _), (teacher, frozen, _) = load(options.model, 0), load(options.teacher, 0)
    if student["vocab_size"] != teacher["vocab_size"]:
        sizes = f"{student['vocab_size']} and {teacher['vocab_size']}"
        raise SystemExit(f"The two models must share a vocabulary, and theirs have {sizes} tokens.")

    loss = loss_function([student, teacher], jnp.bfloat16)
    lean_loss = jaxops.lean(loss, recompute=options.recompute)
    if not options.only_train:
        # Stock JAX may not fit a whole batch, so the check takes the start of one row.
        batch, exact = next(data), loss_function([student, teacher], jnp.float32)
        check_gradients(exact, options.recompute, trained, frozen, *(x[:1, :1024] for x in batch))
        print_peaks({"stock": loss, "lean": lean_loss}, trained, frozen, *batch)
    trained = train(lean_loss, trained, frozen, [next(data) for _ in range(options.steps)], 3e-5)
    if options.output:
        save(trained, options.output)


if __name__ == "__main__":
    main()
