"""The tables of whole models, from the JSON of ``benchmarks.memory``."""

from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

from benchmarks.speed.timing import quartiles
from benchmarks.tables import RESULTS, markdown
from tests.support.models import FULL

Results = dict[str, Any]  # This is keyed by "place: model", or within one of those by contender.
Row = Callable[[Results], dict[str, str]]

_HEADLINE = {
    "stock": "Stock",
    "lean": "`lean`",
    "import": "Import changed",
    "lean 1/3": "`lean`, `recompute=1/3`",
}


def _mib(figures: Results) -> str:
    return f"{figures['peak_bytes'] / 2**20:,.0f}"


def _share(found: Results, name: str, figure: str) -> float:
    return float(found[name][figure] / found["stock"][figure])


def _speeds(found: Results, name: str) -> list[float]:
    return quartiles(found["stock"]["seconds"], found[name]["seconds"])


def _compiled_row(found: Results) -> dict[str, str]:
    stock, *others = found.values()
    moved, flops = stock["moved_bytes"] / 1e9, stock["product_flops"] / 1e12
    cells = {"stock": f"{_mib(stock)} ({moved:.1f} GB, {flops:.1f} TFLOP)"}
    for name, figures in zip([*found][1:], others, strict=True):
        moved, flops = (_share(found, name, figure) for figure in ("moved_bytes", "product_flops"))
        cells[name] = f"{_mib(figures)} ({moved:.2f}×, {flops:.2f}×)"
    return cells


def _timed_row(found: Results) -> dict[str, str]:
    cells = {}
    for name in (name for name in found if name != "device"):
        low, middle, high = _speeds(found, name)
        peak = f"{_mib(found[name])} MiB, " if "peak_bytes" in found[name] else ""
        speed = f"{middle:.2f}× ({low:.2f}–{high:.2f})"
        cells[name] = peak + (
            f"{1e3 * median(found[name]['seconds']):.0f} ms" if name == "stock" else speed
        )
    return cells | {"device": found["device"]}


def _h100_headline(found: Results) -> dict[str, str]:
    """By hand is the lowest of the checkpointed forms, which for a language model has our head."""
    cells, titles = {}, dict(_HEADLINE)
    by_hand = (name for name in found if name.startswith("saving"))
    titles[min(by_hand, key=lambda name: found[name]["peak_bytes"])] = "By hand"
    for name, title in titles.items():
        extra = round(_share(found, name, "product_flops") - 1, 2)
        cells[title] = _mib(found[name]) + (f" ({extra:+.0%})" if extra > 0 else "")
    return cells


def tables(results: Results) -> Iterator[tuple[str, str, str]]:
    """The page, the place in it and the text of each table."""

    def table(place: str, row: Row) -> str:
        rows = {name: row(results[key]) for name in FULL if (key := f"{place}: {name}") in results}
        header = [*max(rows.values(), key=len)]
        cells = ([name, *(row.get(title, "") for title in header)] for name, row in rows.items())
        return markdown(["Model", *header], cells)

    places = dict.fromkeys(key.partition(":")[0] for key in results)
    for place in places:
        row = _timed_row if place in ("cpu", "gpu") else _compiled_row
        yield f"{RESULTS}/models.md", place, table(place, row)
    if "h100" in places:
        yield "docs/benchmarks.md", "h100", table("h100", _h100_headline)
