"""Finding pretrained weights, and running one model with stock layers and with jaxops."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from huggingface_hub import errors, hf_hub_download
from jax import Array


def fetch(source: str, name: str) -> str:
    """The path of the file ``name`` from a local folder, or from a model on Hugging Face."""
    if (Path(source) / name).is_file():
        return str(Path(source) / name)
    if Path(source).is_dir():
        raise SystemExit(f"The folder {source} has no {name}.")
    try:
        return hf_hub_download(source, name)
    except (OSError, errors.HFValidationError) as error:
        raise SystemExit(f"{source} is no folder, and the hub gave no {name}: {error}") from error


def difference(got: Any, expected: Any) -> float:
    """The distance between two pytrees, relative to the size of the second."""
    apart = jax.tree.map(jnp.subtract, got, expected)
    return float(jax.jit(lambda a, b: optax.tree.norm(a) / optax.tree.norm(b))(apart, expected))


def compare(
    stock: nnx.Module,
    lean: nnx.Module,
    loss: Callable[..., Array],
    batch: tuple[Any, ...],
    repeats: int,
) -> None:
    """Print the peak and time of each model's gradient step, and fail unless the two agree."""
    steps: dict[str, Any] = {}
    results: dict[str, Any] = {}
    for name, model in (("stock", stock), ("jaxops", lean)):
        graph, params, *rest = nnx.split(model, nnx.Param, ...)

        def objective(params: Any, rest: Any, batch: Any, graph: Any = graph) -> Array:
            return loss(nnx.merge(graph, params, *rest, copy=True), *batch)

        arguments = params, rest, batch
        step: Any = jax.jit(jax.value_and_grad(objective)).lower(*arguments).compile()
        logits = nnx.jit(lambda model, x: model(x))(nnx.clone(model), batch[0])
        steps[name] = step, arguments
        results[name] = [logits, *step(*arguments)]

    jax.block_until_ready(results)
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(repeats):  # in turns, so that a busy machine slows both alike
        for name, (step, arguments) in steps.items():
            start = time.perf_counter()
            jax.block_until_ready(step(*arguments))
            seconds[name].append(time.perf_counter() - start)
    for name, (step, _) in steps.items():
        peak = step.memory_analysis().temp_size_in_bytes / 2**20
        print(f"{name:7} peak {peak:6.0f} MiB, step {statistics.median(seconds[name]):.2f} s")

    # In float32 a ReLU within rounding of 0 falls either way, and each moves a deep gradient.
    limits = {"logits": 1e-4, "loss": 1e-4, "gradients": 3e-2}
    if results["stock"][0].dtype == jnp.float64:
        limits = dict.fromkeys(limits, 1e-10)
    for (what, limit), got, expected in zip(
        limits.items(), results["jaxops"], results["stock"], strict=True
    ):
        print(f"Relative difference in the {what}: {(apart := difference(got, expected)):.0e}")
        if not apart <= limit:
            raise SystemExit(f"That is more than {limit:.0e}.")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
