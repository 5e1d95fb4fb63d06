"""Whole models: stock, the changed import and checkpointing. ``python -m benchmarks.memory``

Each is compiled at full size for an H100 and an A100, and timed at a small size on the CPU. Where
there is a GPU, it is timed at full size on that too. PyTorch and Liger are timed if installed.
"""

import argparse
import dataclasses
import functools
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp

import jaxops
from benchmarks.speed.timing import in_turns, keep_memory, quartiles
from benchmarks.tables import markdown, publish
from benchmarks.twins import twin_steps
from jaxops._report.compiler import peak_bytes
from tests.support.models import FULL, SMALL
from tests.support.models.costs import cost
from tests.support.models.style import Model, Style

RESULTS = Path(__file__).parent / "results" / "models.json"
Results = dict[str, Any]  # This is keyed by "place: model".

_POLICIES = jax.checkpoint_policies
CONTENDERS = {
    "stock": Style(),
    "import": Style(jaxops.linen),
    "saving nothing": Style(policy=_POLICIES.nothing_saveable),
    "saving dots": Style(policy=_POLICIES.dots_saveable),
}
_STOCK_AND_OURS = {name: CONTENDERS[name] for name in ("stock", "import")}
_TIMED = (*_STOCK_AND_OURS, "PyTorch", "Liger")


def _compiled(model: Model, target: str) -> dict[str, Any]:
    contenders = CONTENDERS if target == "h100" else _STOCK_AND_OURS
    return {name: cost(model, style, target)._asdict() for name, style in contenders.items()}


def _timed(model: Model, device: Any, budget: float) -> dict[str, Any]:
    """A CPU computes in float32, and a GPU in bfloat16 with cuDNN's attention."""
    cudnn = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    changes: Any = (
        {"dtype": jnp.float32} if device.platform == "cpu" else {"fused_attention": cudnn}
    )
    styles = {name: dataclasses.replace(s, **changes) for name, s in _STOCK_AND_OURS.items()}
    with jax.default_device(device):
        key = jax.random.PRNGKey(0)
        batch = [
            (8 * jax.random.uniform(key, like.shape)).astype(like.dtype) for like in model.batch()
        ]
        arguments = (
            *jax.jit(model.init, static_argnums=0)(styles["stock"], key, *batch),
            key,
            *batch,
        )
        lowered = [jax.jit(model.step(style)).lower(*arguments) for style in styles.values()]
    with ThreadPoolExecutor() as pool:
        steps = dict(zip(styles, pool.map(lambda step: step.compile(), lowered), strict=True))

    def run(name: str) -> float:
        return float(jax.block_until_ready(steps[name](*arguments))[0][0])

    if abs(run("import") / run("stock") - 1) > (1e-3 if device.platform == "cpu" else 2e-2):
        raise AssertionError(f"the losses differ: {run('import')} and {run('stock')}")
    twins = twin_steps(model, on_gpu=device.platform == "gpu")
    for twin in twins.values():
        twin()  # The first call creates the weights and compiles Liger's kernels.
    seconds = in_turns({name: functools.partial(run, name) for name in steps} | twins, budget)
    found: Results = {n: {"seconds": [round(s, 5) for s in times]} for n, times in seconds.items()}
    for name, step in steps.items():
        found[name]["peak_bytes"] = peak_bytes(step)
    return found | {"device": device.device_kind}


def _jobs(budget: float) -> Iterator[tuple[str, Any]]:
    for target in ("h100", "a100"):
        for name, model in FULL.items():
            yield f"{target}: {name}", functools.partial(_compiled, model, target)
    for name, model in SMALL.items():
        yield f"cpu: {name}", functools.partial(_timed, model, jax.devices("cpu")[0], budget)
    if jax.default_backend() == "gpu":
        for name, model in FULL.items():
            yield f"gpu: {name}", functools.partial(_timed, model, jax.devices()[0], budget)


def _mib(found: Mapping[str, Any]) -> str:
    return f"{found['peak_bytes'] / 2**20:,.0f}"


def _share(found: Results, contender: str, figure: str) -> str:
    return f"{found[contender][figure] / found['stock'][figure]:.2f}×"


def _compiled_row(found: Results) -> list[str]:
    stock = found["stock"]
    cells = [
        _mib(stock),
        f"{stock['moved_bytes'] / 1e9:.1f}",
        f"{stock['product_flops'] / 1e12:.1f}",
    ]
    for name in list(found)[1:]:
        shares = (_share(found, name, figure) for figure in ("moved_bytes", "product_flops"))
        cells.append(f"{_mib(found[name])} ({', '.join(shares)})")
    return cells


def _timed_row(found: Results, timed: Sequence[str] = _TIMED[:3]) -> list[str]:
    stock, ours = (found[name]["seconds"] for name in _STOCK_AND_OURS)
    low, middle, high = quartiles(stock, ours)
    peaks = (_mib(found[name]) for name in _STOCK_AND_OURS)
    times = (f"{1e3 * median(found[n]['seconds']):.0f}" if n in found else "" for n in timed)
    return [*peaks, *times, f"{middle:.2f}× ({low:.2f}–{high:.2f})"]


def _card_row(found: Results) -> list[str]:
    return [*_timed_row(found, _TIMED), found["device"]]


def _headline_row(found: Results) -> list[str]:
    ours, checkpointed = found["import"], found["saving nothing"]
    extra_flops = checkpointed["product_flops"] / found["stock"]["product_flops"] - 1
    return [
        _mib(found["stock"]),
        f"{_mib(ours)} ({_share(found, 'import', 'peak_bytes')})",
        _share(found, "import", "moved_bytes"),
        f"{_mib(checkpointed)} ({extra_flops:+.0%})",
    ]


def tables(results: Results) -> Iterator[tuple[str, str, str]]:
    """The page, the place in it and the text of each table."""
    places: dict[str, Results] = {}
    for key, found in results.items():
        place, _, model = key.partition(": ")
        places.setdefault(place, {})[model] = found

    def table(place: str, header: list[str], row: Any) -> str:
        rows = ([name, *row(places[place][name])] for name in FULL if name in places[place])
        return markdown(["Model", *header], rows)

    for place, models in places.items():
        if place in ("h100", "a100"):
            others = [name.capitalize() for name in list(next(iter(models.values())))[1:]]
            header = ["Stock: MiB", "GB moved", "TFLOP", *others]
            yield "memory.md", place, table(place, header, _compiled_row)
        elif place == "cpu":
            header = ["Peak, MiB: stock", "import", "Step, ms: stock", *_TIMED[1:3], "Speed"]
            yield "memory.md", place, table(place, header, _timed_row)
        else:
            header = ["Peak, MiB: stock", "import", "Step, ms: stock", *_TIMED[1:], "Speed", "Card"]
            yield "memory.md", place, table(place, header, _card_row)
    if "h100" in places:
        header = ["Stock", "Import changed", "Bytes moved", "Checkpointed (FLOPs)"]
        yield "../README.md", "models", table("h100", header, _headline_row)


def stored() -> Results:
    return json.loads(RESULTS.read_text("utf-8")) if RESULTS.exists() else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", help='a pattern for "place: model", such as "h100: V"'
    )
    parser.add_argument("--seconds", type=float, default=20, help="of timing for each model")
    parser.add_argument("--write", action="store_true", help="update these rows in the docs")
    options = parser.parse_args()
    jobs = {key: job for key, job in _jobs(options.seconds) if re.search(options.only, key, re.I)}
    if not jobs:
        models = ", ".join(FULL)
        parser.error(
            f"{options.only!r} matches no place (h100, a100, cpu, gpu) and model ({models})"
        )
    keep_memory()
    results = {}
    for number, (key, job) in enumerate(jobs.items(), 1):
        print(f"{number} of {len(jobs)}: {key}", file=sys.stderr)
        results[key] = job()
        jax.clear_caches()
        if len(jobs) > 1:  # A run that is cut short has still shown what it measured.
            print(next(tables({key: results[key]}))[2].splitlines()[-1], file=sys.stderr)
        if options.write:
            RESULTS.parent.mkdir(exist_ok=True)
            RESULTS.write_text(json.dumps(stored() | {key: results[key]}) + "\n", "utf-8")
    for page, place, table in tables(stored() if options.write else results):
        print(place)
        publish(page, place, table, options.write)


if __name__ == "__main__":
    main()
