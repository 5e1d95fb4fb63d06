"""The table and the plot of ``benchmarks.peer``, from its JSON."""

import json
from statistics import median
from typing import Any

from benchmarks.speed.timing import quartiles
from benchmarks.tables import RESULTS, ROOT, markdown, publish

JSON = ROOT / RESULTS / "peer.json"
PAGE = f"{RESULTS}/peer.md"
Results = dict[str, Any]  # This is keyed by program, and then by contender.
_CURVES = {"torch": "torch.compile, by budget", "lean": "lean, by recompute", "stock": "stock JAX"}


def stored() -> Results:
    return {
        name: found
        for name, found in json.loads(JSON.read_text("utf-8")).items()
        if name != "versions"
    }


def table(results: Results) -> str:
    def cell(found: Results, label: str) -> str:
        seconds = found[label]["seconds"]
        share = "{1:.2f}× ({0:.2f}–{2:.2f})".format(
            *quartiles(seconds, found["torch 1"]["seconds"])
        )
        return f"{found[label]['peak'] / 2**20:,.0f} MiB, {1e3 * median(seconds):,.0f} ms, {share}"

    labels = next(iter(results.values()))
    rows = ([label, *(cell(found, label) for found in results.values())] for label in labels)
    return markdown(["", *results], rows)


def write() -> None:
    from matplotlib.figure import Figure

    results = stored()
    publish(PAGE, "peer", table(results), write=True)
    figure = Figure((11, 3.6), layout="constrained")
    for axes, (name, found) in zip(figure.subplots(1, len(results)), results.items(), strict=True):
        for kind, title in _CURVES.items():
            points = {
                label.removeprefix(kind): (median(each["seconds"]), each["peak"] / 2**20)
                for label, each in found.items()
                if label.startswith(kind)
            }
            axes.plot(*zip(*points.values(), strict=True), "o-", label=title)
            # Only the ends have labels, one above and one below, as the points can coincide.
            ends = [*points.items()]
            axes.annotate(*ends[0], (-4, 6), textcoords="offset points", fontsize=8)
            axes.annotate(*ends[-1], (-4, -12), textcoords="offset points", fontsize=8)
        axes.set(title=name, xlabel="Step time, s", ylabel="Measured peak, MiB")
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.grid(alpha=0.3)
    figure.axes[0].legend(fontsize=8)
    figure.savefig(JSON.with_suffix(".png"), dpi=100)
