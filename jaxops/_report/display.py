"""Tables and bars for a terminal, a notebook and a plot."""

import html
from collections.abc import Mapping
from typing import Any

from jaxops._base.extras import import_extra
from jaxops._base.sizes import unit_of


class Shown:
    """Shows as some lines of text, then a table."""

    def _notes(self) -> list[str]:
        raise NotImplementedError

    def _columns(self) -> dict[str, list[str]]:
        """A name that starts with ">" is for a column that is aligned to the right."""
        raise NotImplementedError

    def _table(self, style: str) -> str:
        from tabulate import tabulate

        columns = self._columns()
        if not any(columns.values()):
            return ""
        sides = ["right" if name.startswith(">") else "left" for name in columns]
        named = {name.lstrip(">"): cells for name, cells in columns.items()}
        return str(tabulate(named, "keys", style, disable_numparse=True, colalign=sides))

    def __repr__(self) -> str:
        return "\n".join([*self._notes(), "", self._table("simple")]).rstrip()

    def _repr_html_(self) -> str:
        return f"<p>{'<br>'.join(map(html.escape, self._notes()))}</p>{self._table('html')}"


def axes_or_new(axes: Any, height: float) -> Any:
    pyplot = import_extra("matplotlib.pyplot", "plot", "plotting")
    return pyplot.subplots(figsize=(9, height), layout="constrained")[1] if axes is None else axes


def plot_bars(axes: Any, labels: list[str], series: Mapping[str, list[int]], step: float) -> Any:
    """Horizontal bars of bytes; each series is ``step`` below the last."""
    axes = axes_or_new(axes, 1.5 + len(labels) * 0.42)
    unit, scale = unit_of(max((size for sizes in series.values() for size in sizes), default=0))
    for number, (name, sizes) in enumerate(series.items()):
        if any(sizes):
            places = [row + step * (number - 0.5) for row in range(len(sizes))]
            widths = [size / scale for size in sizes]
            bars = axes.barh(places, widths, step or 0.7, label=name, color=f"C{number}")
            axes.bar_label(bars, [f"{w:.3g}" if w else "" for w in widths], padding=2)
    axes.set_yticks(range(len(labels)), labels, parse_math=False, fontsize="small")
    axes.set_xlabel(f"Memory, {unit}")
    axes.margins(x=0.1, y=0.02)
    axes.invert_yaxis()
    if axes.containers:
        axes.legend(loc="best")
    return axes
