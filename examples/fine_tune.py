"""Fine-tune a Llama on a text file, in full or with LoRA: python -m examples.fine_tune FILE

The default weights are Hugging Face's SmolLM2. Each paragraph of the file is one example.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jaxops
from examples.common import difference, positive, print_peaks
from examples.llama import Variant, fused_head, load, loss_function
from examples.text import parse_options, read_batches, save, train

STOCK, OURS, LEAN = Variant(), Variant(jaxops.nnx, fused_head), Variant(recompute=0.1)
VARIANTS = {
    "stock": STOCK,
    "stock under lean, recompute=0.1": LEAN,
    "jaxops layers and head": OURS,
    "stock, each layer checkpointed": dataclasses.replace(STOCK, checkpoint=True),
    "jaxops, each layer checkpointed": dataclasses.replace(OURS, checkpoint=True),
}


def check_gradients(make_loss: Callable[[Variant], Any], *arguments: Any) -> None:
    """In float32 all must agree. In bfloat16 jaxops must be about as close to that as stock."""

    def gradients(variant: Variant, dtype: Any) -> Any:
        with jax.default_matmul_precision("highest" if dtype == jnp.float32 else None):
            return jax.jit(jax.grad(make_loss(dataclasses.replace(variant, dtype=dtype))))(
                *arguments
            )

    expected = gradients(STOCK, jnp.float32)
    stock = difference(gradients(STOCK, jnp.bfloat16), expected)
    print(f"Relative distance from stock's float32 gradients. In bfloat16 its own is {stock:.3f}.")
    for name, variant in (("jaxops layers", OURS), ("lean", LEAN)):
        wide, narrow = (
            difference(gradients(variant, dtype), expected) for dtype in (jnp.float32, jnp.bfloat16)
        )
        print(f"{name}: {wide:.0e} in float32, and {narrow:.3f} in bfloat16", flush=True)
        if not (wide <= 1e-3 and narrow <= 2 * stock):
            raise SystemExit("The gradients differ by more than rounding.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--lora", type=positive, default=0, metavar="RANK", help="train adapters only"
    )
    parser.add_argument("--no-peaks", action="store_true", help="skip the slow table of peaks")
    options = parse_options(parser)
    data = read_batches(options)
    config, trained, frozen = load(options.model, options.lora)
    make_loss = functools.partial(loss_function, config=config, rank=options.lora)

    # Stock JAX may not fit a whole batch, so the check takes the start of one row.
    batch = next(data)
    check_gradients(make_loss, trained, frozen, *(part[:1, :512] for part in batch))
    if not options.no_peaks:
        losses = {name: make_loss(each) for name, each in VARIANTS.items()}
        print_peaks(losses, trained, frozen, *batch)
    rate = 3e-4 if options.lora else 3e-5
    trained = train(
        make_loss(OURS), trained, frozen, [next(data) for _ in range(options.steps)], rate
    )
    if options.output:
        save(trained, options.output)


if __name__ == "__main__":
    main()
