"""The demo's accuracy against bits: ``python -m benchmarks.quantization``."""

import argparse
import collections
import statistics

import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxops
from benchmarks.tables import RESULTS, markdown, publish
from examples import mnist

BITS, SEEDS, STEPS = (8, 4, 3, 2), (0, 1, 2), 250


def rounded(model: mnist.CNN, bits: int, images: np.ndarray) -> mnist.CNN:
    """Plain post-training rounding: each grid just spans the largest value that it was shown."""
    copy, x = mnist.quantized(model, bits, images), jnp.asarray(images[: mnist.BATCH])
    for name in ("conv1", "conv2", "head"):
        layer, kernel = getattr(copy, name), getattr(model, name).kernel[...]
        largest = jnp.abs(kernel).reshape(-1, kernel.shape[-1]).max(0)
        for quantizer, size in (
            (layer.input_quantizer, x.max()),
            (layer.weight_quantizer, largest),
        ):
            quantizer.step[...] = size / quantizer.lsq.qmax
        if name != "head":
            x = nnx.max_pool(nnx.relu(getattr(model, name)(x)), (2, 2), (2, 2))
    return copy


def table() -> str:
    data, held_out = mnist.load_digits()
    scores: dict[str, list[tuple[float, ...]]] = collections.defaultdict(list)

    def tuned(name: str, model: mnist.CNN) -> float:
        return mnist.train(name, model, data, held_out, STEPS // 2, rate=3e-4).accuracy

    for seed in SEEDS:
        model = mnist.CNN(jaxops.nnx, seed)
        before = mnist.train("float", model, data, held_out, STEPS, rate=3e-3).accuracy
        scores["float"].append((before, before, tuned("float", nnx.clone(model))))
        for bits in BITS:
            copy = mnist.quantized(model, bits, data[0])
            untrained = (mnist.accuracy(m, held_out) for m in (rounded(model, bits, data[0]), copy))
            scores[str(bits)].append((*untrained, tuned(f"{bits} bits", copy)))

    def cell(runs: tuple[float, ...]) -> str:
        return f"{100 * statistics.mean(runs):.1f} ({100 * min(runs):.1f} to {100 * max(runs):.1f})"

    header = ["Bits", "Plain rounding", "LSQ's first steps, untrained", "After fine-tuning"]
    rows = ([name, *map(cell, zip(*runs, strict=True))] for name, runs in scores.items())
    return markdown(header, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="update results/quantization.md")
    write = parser.parse_args().write
    publish(f"{RESULTS}/quantization.md", "accuracy", table(), write)
