"""Finding pretrained weights, and running one model as it is, on jaxops's layers and under lean."""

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

import jaxops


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
    ours: nnx.Module,
    loss: Callable[..., Array],
    batch: tuple[Any, ...],
    repeats: int,
) -> None:
    """Print the peak and time of each gradient step, and fail unless they agree."""
    steps: dict[str, Any] = {}
    results: dict[str, Any] = {}
    for name, model in (("stock", stock), ("layers", ours), ("lean", stock)):
        graph, params, *rest = nnx.split(model, nnx.Param, ...)

        def objective(params: Any, rest: Any, batch: Any, graph: Any = graph) -> Array:
            return loss(nnx.merge(graph, params, *rest, copy=True), *batch)

        arguments = params, rest, batch
        chosen = jaxops.lean(objective) if name == "lean" else objective
        step: Any = jax.jit(jax.value_and_grad(chosen)).lower(*arguments).compile()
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
    for name in ("layers", "lean"):
        for what, got, expected in zip(limits, results[name], results["stock"], strict=True):
            print(f"{name:7} differs in the {what} by {(apart := difference(got, expected)):.0e}")
            if not apart <= limits[what]:
                raise SystemExit(f"That is more than {limits[what]:.0e}.")


def print_peaks(losses: dict[str, Any], *arguments: Any) -> None:
    for target in (None, "h100"):
        try:
            print(jaxops.compare(losses, *arguments, target=target), "\n", flush=True)
        except ImportError as error:
            print(f"No figures for an H100. {error}\n")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)
