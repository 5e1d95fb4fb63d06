"""How closely ``lean(memory=...)`` meets a budget: ``python -m benchmarks.budgets``.

Each model is compiled for an H100. The budgets lie between its peaks in ``benchmarks.memory``.
"""

import argparse
import sys

import jax

from benchmarks import memory
from benchmarks.tables import PLANNER, markdown, publish
from tests.support.models import FULL
from tests.support.models.costs import cost
from tests.support.models.style import Style

_PLACES = {"Tight": 0.1, "Loose": 0.7}  # These go from the peak at 1/3 to that at 0, geometrically.


def _row(name: str) -> list[str]:
    known, cells = memory.stored()[f"h100: {name}"], [name]
    low, high = (known[each]["peak_bytes"] for each in ("lean 1/3", "lean"))
    for place in _PLACES.values():
        budget = round(low * (high / low) ** place / 2**20)
        found = cost(FULL[name], Style(memory=budget * 2**20), "h100")
        extra = found.product_flops / known["stock"]["product_flops"] - 1
        cells += f"{budget:,}", f"{found.peak_bytes / 2**20 / budget:.2f}× ({extra:+z.0%})"
    print(cells, file=sys.stderr)
    jax.clear_caches()
    return cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="update results/planner.md")
    write = parser.parse_args().write
    header = ["Model", *(title for place in _PLACES for title in (f"{place} budget", "Peak"))]
    publish(PLANNER, "budgets", markdown(header, map(_row, FULL)), write)
