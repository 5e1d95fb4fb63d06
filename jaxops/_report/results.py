"""A report and a comparison, and how they show in a terminal, a notebook and a plot."""

import html
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from jaxops._base.extras import import_extra
from jaxops._base.public import public
from jaxops._report.saved import SavedArrays

_SHOWN = 15  # rows in a table or a plot; the report's attributes have them all
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def _unit(size: float) -> tuple[str, int]:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return _UNITS[power], 1024**power


def _size(size: int) -> str:
    name, scale = _unit(size)
    return f"{size / scale:.{1 if scale > 1 else 0}f} {name}"


def _type(row: SavedArrays) -> str:
    return f"{row.dtype}[{','.join(map(str, row.shape))}]"


def _short(text: str) -> str:
    return text if len(text) <= 28 else text[:27] + "…"


class _Shown:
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


def _bars(axes: Any, labels: list[str], series: Mapping[str, list[int]], step: float) -> Any:
    """Horizontal bars of bytes; each series is ``step`` below the last."""
    pyplot = import_extra("matplotlib.pyplot", "plot", "plotting")
    if axes is None:
        height = 1.5 + len(labels) * 0.42
        axes = pyplot.subplots(figsize=(9, height), layout="constrained")[1]
    unit, scale = _unit(max((size for sizes in series.values() for size in sizes), default=0))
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


@public
@dataclass(frozen=True, repr=False)
class Report(_Shown):
    """What ``jaxops.report`` found.

    Attributes:
        saved_bytes: the size of ``arrays``.
        temp_bytes: the compiled peak of ``value_and_grad``, besides its arguments and results.
        total_bytes: that peak with the arguments and results.
        flops: of ``value_and_grad``, or None if the compiler gives no count.
        arrays: what the function computes and keeps for its backward pass, largest first.
        parameters: the arguments and constants that it keeps, which are in memory anyway.
    """

    name: str
    target: str
    temp_bytes: int
    total_bytes: int
    flops: float | None
    arrays: tuple[SavedArrays, ...]
    parameters: tuple[SavedArrays, ...]
    caveats: tuple[str, ...]

    @property
    def saved_bytes(self) -> int:
        return sum(row.bytes for row in self.arrays)

    def _notes(self) -> list[str]:
        total = _size(self.total_bytes)
        apart = _size(sum(row.bytes for row in self.parameters))
        return [
            f"{self.name}, with its gradient, compiled for {self.target}",
            f"Saved: {_size(self.saved_bytes)}, and {apart} of parameters and other arguments",
            f"Peak:  {_size(self.temp_bytes)}, or {total} with arguments and results",
            f"FLOPs: {_flops(self.flops)}",
            *self.caveats,
        ]

    def _columns(self) -> dict[str, list[str]]:
        header = (">Size", ">Count", "Array", "Saved for", "At", "Leaner")
        rows = [
            (_size(row.bytes), str(row.count), _type(row), row.op, row.source, row.leaner or "")
            for row in self.arrays[:_SHOWN]
        ]
        if rest := self.arrays[_SHOWN:]:
            size, count = sum(row.bytes for row in rest), sum(row.count for row in rest)
            rows.append((_size(size), str(count), "smaller ones", "", "", ""))
        columns = {name: [row[index] for row in rows] for index, name in enumerate(header)}
        return {name: cells for name, cells in columns.items() if any(cells)}

    def plot(self, axes: Any = None) -> Any:
        """Draw the largest saved arrays, and return the Matplotlib axes."""
        rows = [row for row in self.arrays[:_SHOWN] if row.bytes >= self.saved_bytes / 200]
        labels = [
            f"{_short(row.op)}: {row.count} × {_type(row)}\n{_short(row.source)}" for row in rows
        ]
        series = {
            "No leaner op": [row.bytes * (not row.leaner) for row in rows],
            "jaxops has a leaner op": [row.bytes * bool(row.leaner) for row in rows],
        }
        axes = _bars(axes, labels, series, step=0)
        title = f"{self.name} saves {_size(self.saved_bytes)} for its backward pass"
        axes.set_title(title, parse_math=False)
        return axes


def _flops(count: float | None) -> str:
    return "not counted by this compiler" if count is None else f"{count:.3g}"


def _relative(value: float | None, first: float | None) -> str:
    return f"{value / first:.2f}×" if value is not None and first else ""


@public
class Comparison(_Shown, Mapping[str, Report]):
    """What ``jaxops.compare`` found: each variant's ``Report``, by name."""

    def __init__(self, reports: Mapping[str, Report]) -> None:
        self._reports = dict(reports)

    def __getitem__(self, name: str) -> Report:
        return self._reports[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._reports)

    def __len__(self) -> int:
        return len(self._reports)

    def _notes(self) -> list[str]:
        targets = " and ".join(dict.fromkeys(report.target for report in self.values()))
        caveats = dict.fromkeys(note for report in self.values() for note in report.caveats)
        return [f"Compiled for {targets}. Ratios are to {next(iter(self))}.", *caveats]

    def _columns(self) -> dict[str, list[str]]:
        reports = list(self.values())
        columns = {
            "Variant": list(self),
            ">Saved": [_size(report.saved_bytes) for report in reports],
            ">Peak": [_size(report.temp_bytes) for report in reports],
            ">Peak ratio": [_relative(r.temp_bytes, reports[0].temp_bytes) for r in reports],
            ">FLOPs ratio": [_relative(r.flops, reports[0].flops) for r in reports],
        }
        return {name: cells for name, cells in columns.items() if any(cells)}

    def plot(self, axes: Any = None) -> Any:
        """Draw each variant's peak and saved bytes, and return the Matplotlib axes."""
        series = {
            "Compiled peak": [report.temp_bytes for report in self.values()],
            "Saved for the backward pass": [report.saved_bytes for report in self.values()],
        }
        return _bars(axes, list(self), series, step=0.4)
