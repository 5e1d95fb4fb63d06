"""lean's compile time, and per-example gradients: ``python -m benchmarks.lean``."""

import argparse
import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen

import jaxops
from benchmarks.speed.timing import quartiles
from benchmarks.tables import RESULTS, markdown, publish
from jaxops._report.compiler import lower_for, peak_bytes
from tests.support.models import transformers
from tests.support.models.costs import cost
from tests.support.models.style import Model, Style, classification_loss

_DEPTH, _ROUNDS = 48, 3
_DEEP = {
    "GPT-2": transformers.gpt2(batch=2, length=256, depth=_DEPTH, classes=4096),
    "Llama": transformers.llama(batch=2, length=256, width=512, depth=_DEPTH, classes=4096),
}


def _compile_seconds(model: Model, options: dict[str, Any]) -> float:
    style = Style(dtype=jnp.float32, **options)
    arguments = model.argument_types(style)
    jax.clear_caches()
    start = time.perf_counter()
    lower_for("cpu", model.step(style), *arguments).compile()
    return time.perf_counter() - start


def _compile_rows() -> Iterator[list[str]]:
    for name, model in _DEEP.items():
        budget = 0.6 * cost(model, Style(dtype=jnp.float32, recompute=0), "cpu").peak_bytes
        options: Any = {}, {"recompute": 0}, {"recompute": 1 / 3}, {"memory": budget}
        rounds = [[_compile_seconds(model, each) for each in options] for _ in range(_ROUNDS)]
        stock, *others = map(list, zip(*rounds, strict=True))
        ratios = ("{1:.2f}× ({0:.2f}–{2:.2f})".format(*quartiles(times, stock)) for times in others)
        yield [name, f"{median(stock):.1f} s", *ratios]


def _per_example_peak(target: str, nn: Any, use_lean: bool = False) -> int:
    def pool(x: jax.Array) -> Any:
        return nn.max_pool(nn.relu(x), (2, 2), (2, 2))

    layers = nn.Conv(32, (3, 3)), pool, nn.Conv(64, (3, 3)), pool, jnp.ravel, nn.Dense(10)
    model = nn.Sequential(layers)

    def loss(variables: Any, image: jax.Array, label: jax.Array) -> jax.Array:
        return classification_loss(model.apply(variables, image), label)

    images = jax.ShapeDtypeStruct((128, 28, 28, 1), jnp.float32)
    labels = jax.ShapeDtypeStruct((128,), jnp.int32)
    variables = jax.eval_shape(model.init, jax.random.key(0), images.update(shape=(28, 28, 1)))
    step = jax.vmap(jax.grad(jaxops.lean(loss) if use_lean else loss), (None, 0, 0))
    return peak_bytes(lower_for(target, step, variables, images, labels).compile())


def _per_example_rows() -> Iterator[list[str]]:
    contenders = (linen, False), (linen, True), (jaxops.linen, False)
    for target in ("cpu", "h100"):
        peaks = (_per_example_peak(target, *contender) for contender in contenders)
        yield [target.upper(), *(f"{peak / 2**20:.1f}" for peak in peaks)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="update results/models.md")
    page, write = f"{RESULTS}/models.md", parser.parse_args().write
    header = ["For", "Stock", "lean", "import"]
    publish(page, "per example", markdown(header, _per_example_rows()), write)
    header = ["Model", "Stock", "lean", "lean 1/3", "lean, with 0.6 of its peak as memory"]
    publish(page, "compile", markdown(header, _compile_rows()), write)
