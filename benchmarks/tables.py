"""Markdown tables, and the marked places in the docs and results that they fill."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).parent.parent
RESULTS = "benchmarks/results"
PLANNER = f"{RESULTS}/planner.md"


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def filled(page: str, name: str, table: str) -> str:
    """The text of ``page`` with ``table`` between ``<!-- name -->`` and ``<!-- end -->``."""
    pattern = re.compile(f"(<!-- {name} -->\n).*?(<!-- end -->)", re.DOTALL)
    text, count = pattern.subn(lambda m: m[1] + table + m[2], (ROOT / page).read_text("utf-8"))
    if count != 1:
        raise ValueError(f"{page} has {count} places for the table {name!r}")
    return text


def publish(page: str, name: str, table: str, write: bool) -> None:
    print(table)
    if write:
        (ROOT / page).write_text(filled(page, name, table), "utf-8")
