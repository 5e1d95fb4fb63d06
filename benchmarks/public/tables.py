"""The tables of other people's models, from the JSON. They need none of those packages."""

import json
from collections.abc import Iterator
from statistics import geometric_mean
from typing import Any

from benchmarks.tables import RESULTS, ROOT, markdown

JSON = ROOT / RESULTS / "public.json"
PAGE = f"{RESULTS}/public.md"
Figures = dict[str, Any]  # These are one model's.

_TITLES = {"stock": "Stock", "lean": "`lean`", "third": "`recompute=1/3`", "by hand": "By hand"}


def stored() -> dict[str, Figures]:
    return json.loads(JSON.read_text("utf-8")) if JSON.exists() else {}


def extra_flops(found: Figures, contender: str) -> float:
    """It is 0 for a model with no matrix product."""
    stock = found["stock"]["flops"]
    return (found[contender]["flops"] - stock) / max(stock, 1)


def _cell(found: Figures, contender: str) -> str:
    extra = round(extra_flops(found, contender), 2)
    return f"{found[contender]['peak'] / 2**20:,.0f}" + (f" ({extra:+.0%})" if extra > 0 else "")


def _share(found: Figures) -> float:
    return float(found["third"]["peak"] / found["by hand"]["peak"])


def tables(results: dict[str, Figures]) -> Iterator[tuple[str, str, str]]:
    """The page, the place in it and the text of each table."""
    peaks = (
        [name, found["package"], *(_cell(found, contender) for contender in _TITLES)]
        for name, found in results.items()
    )
    yield "README.md", "public", markdown(["Model", "From", *_TITLES.values()], peaks)
    rows = [
        [
            name,
            found["size"],
            f"{_share(found):.2f}×",
            ", ".join(found["third"]["means"]),
            ", ".join(found["check"]["means"]),
            f"{found['check']['error']:.0e}",
        ]
        for name, found in results.items()
    ]
    rows.append(
        ["Geometric mean", "", f"{geometric_mean(map(_share, results.values())):.2f}×", "", "", ""]
    )
    header = ["Model", "Size", "Peak at 1/3, over that by hand", "It uses", "Checked with", "Error"]
    yield PAGE, "details", markdown(header, rows)
