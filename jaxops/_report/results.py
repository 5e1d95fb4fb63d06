"""A report, a comparison and remedies, and what each of them shows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxops._base.public import public
from jaxops._base.sizes import size_text, type_text, unit_of
from jaxops._report.display import Shown, axes_or_new, plot_bars
from jaxops._report.plan import PlanSummary
from jaxops._report.saved import SavedArrays

_COPIED = "jaxops: a copied report has no function; call jaxops.report again"
_SHOWN = 15  # rows in a table or a plot; the report's attributes have them all


def _type(row: SavedArrays) -> str:
    return type_text(row.dtype, row.shape)


def array_text(row: SavedArrays) -> str:
    return f"{row.count} × {_type(row)}"


def variable_name(name: str) -> str:
    return name if name.isidentifier() else "fn"


def _short(text: str) -> str:
    return text if len(text) <= 28 else text[:27] + "…"


@public
@dataclass(frozen=True, repr=False)
class Report(Shown):
    """What ``jaxops.report`` found.

    Attributes:
        saved_bytes: the size of ``arrays``.
        temp_bytes: the compiled peak of ``value_and_grad``, or with an optimiser of the whole step,
            besides its arguments and results.
        total_bytes: that peak with the arguments and results.
        flops: of the step, or None if the compiler gives no count.
        arrays: what the function computes and keeps for its backward pass, largest first.
        parameters: the arguments and constants that it keeps, which are in memory anyway.
        product_flops: those of the step's matrix products and convolutions, on all devices.
        moved_bytes: what its launches read and write on a GPU. It is None on a CPU, or if a branch
            or a loop's length is unknown.
        plan: what ``lean`` did and what it left. It is None without ``lean``.
        host_bytes: the pinned host memory that the step needs for each device.
        breakdown: with an optimiser, the parts of ``total_bytes``. The gradients count in full,
            though XLA may hold fewer at a time, and the rest of the peak counts as activations.
        undonated_bytes: with an optimiser, ``total_bytes`` if nothing were donated. It takes a
            second compile, which ``compare`` and ``remedies`` leave out.
    """

    name: str
    target: str
    temp_bytes: int
    total_bytes: int
    flops: float | None
    arrays: tuple[SavedArrays, ...]
    parameters: tuple[SavedArrays, ...]
    caveats: tuple[str, ...]
    product_flops: int = 0
    moved_bytes: int | None = None
    plan: PlanSummary | None = None
    host_bytes: int = 0
    breakdown: dict[str, int] | None = None
    undonated_bytes: int | None = None
    _lean_variants: Callable[[], Mapping[str, "Report"]] | None = field(default=None, compare=False)
    _timeline: Callable[[], np.ndarray] | None = field(default=None, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        # The user's function may not pickle.
        return vars(self) | {"_lean_variants": None, "_timeline": None}

    @property
    def saved_bytes(self) -> int:
        return sum(row.bytes for row in self.arrays)

    def remedies(self) -> "Comparison":
        """Compile the function under ``lean`` with a few budgets, and rank the plans by peak.

        The result maps each line that you would write to its report. It prints as a table with
        the extra work and the host memory, and its ``plot()`` shows peak against cost.
        """
        if self._lean_variants is None:
            raise ValueError(_COPIED)
        return _Remedies({variable_name(self.name): self, **self._lean_variants()})

    def timeline(self) -> np.ndarray:
        """Compile again, and give the temporary bytes in use at each instruction of the step.

        A loop's body counts once. Gaps between arrays are left out, so the highest figure can be
        below ``temp_bytes``.
        """
        if self._timeline is None:
            raise ValueError(_COPIED)
        return self._timeline()

    def _notes(self) -> list[str]:
        total = size_text(self.total_bytes)
        update = " and update" * bool(self.breakdown)
        apart = size_text(sum(row.bytes for row in self.parameters))
        return [
            f"{self.name}, with its gradient{update}, compiled for {self.target}",
            f"Saved: {size_text(self.saved_bytes)}, and {apart} of parameters and other arguments",
            f"Peak:  {size_text(self.temp_bytes)}, or {total} with arguments and results",
            *self._parts(),
            f"FLOPs: {_flops(self.flops)}",
            *self.caveats,
            "To find what lowers the peak, call remedies()."
            + " To see what lean did, print its plan." * (self.plan is not None),
        ]

    def _parts(self) -> Iterator[str]:
        if self.breakdown:
            parts = (f"{size_text(size)} of {name}" for name, size in self.breakdown.items())
            yield f"Total: {', '.join(parts)}"
        if self.undonated_bytes:
            undonated = size_text(self.undonated_bytes)
            yield f"Without donation of the parameters and the state, the total is {undonated}."
        if self.host_bytes:
            yield f"Host:  {size_text(self.host_bytes)} of pinned memory"

    def _columns(self) -> dict[str, list[str]]:
        header = (">Size", ">Count", "Array", "Saved for", "At", "Leaner")
        rows = [
            (size_text(row.bytes), str(row.count), _type(row), row.op, row.source, row.leaner or "")
            for row in self.arrays[:_SHOWN]
        ]
        if rest := self.arrays[_SHOWN:]:
            size, count = sum(row.bytes for row in rest), sum(row.count for row in rest)
            rows.append((size_text(size), str(count), "smaller ones", "", "", ""))
        columns = {name: [row[index] for row in rows] for index, name in enumerate(header)}
        return {name: cells for name, cells in columns.items() if any(cells)}

    def plot(self, axes: Any = None) -> Any:
        """Draw the largest saved arrays, and return the Matplotlib axes."""
        rows = [row for row in self.arrays[:_SHOWN] if row.bytes >= self.saved_bytes / 200]
        labels = [f"{_short(row.op)}: {array_text(row)}\n{_short(row.source)}" for row in rows]
        series = {
            "No single op frees it": [row.bytes * (not row.leaner) for row in rows],
            "A jaxops op frees it": [row.bytes * bool(row.leaner) for row in rows],
        }
        axes = plot_bars(axes, labels, series, step=0)
        title = f"{self.name} saves {size_text(self.saved_bytes)} for its backward pass"
        axes.set_title(title, parse_math=False)
        return axes


def _flops(count: float | None) -> str:
    return "not counted by this compiler" if count is None else f"{count:.3g}"


def _host(report: Report) -> str:
    return size_text(report.host_bytes) if report.host_bytes else ""


def _waiting(report: Report) -> str:
    return f"{report.plan.waiting:+.1%}" if report.plan and report.plan.offloaded else ""


def _other_work(report: Report) -> str:
    return f"{report.plan.other_work:+.1%}" if report.plan and report.plan.other_work else ""


def _relative(value: float | None, first: float | None) -> str:
    return f"{value / first:.2f}×" if value is not None and first else ""


@public
class Comparison(Shown, Mapping[str, Report]):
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
        return [f"Compiled for {targets}. Ratios are to {self._baseline()}.", *caveats]

    def _baseline(self) -> str:
        return next(iter(self))

    def _columns(self) -> dict[str, list[str]]:
        reports = list(self.values())
        columns = {
            "Variant": list(self),
            ">Saved": [size_text(report.saved_bytes) for report in reports],
            ">Peak": [size_text(report.temp_bytes) for report in reports],
            ">Peak ratio": [_relative(r.temp_bytes, reports[0].temp_bytes) for r in reports],
            ">Total": [size_text(r.total_bytes) if r.breakdown else "" for r in reports],
            ">Host": [*map(_host, reports)],
            ">FLOPs ratio": [_relative(r.flops, reports[0].flops) for r in reports],
        }
        return {name: cells for name, cells in columns.items() if any(cells)}

    def plot(self, axes: Any = None) -> Any:
        """Draw each variant's peak and saved bytes, and return the Matplotlib axes."""
        series = {
            "Compiled peak": [report.temp_bytes for report in self.values()],
            "Saved for the backward pass": [report.saved_bytes for report in self.values()],
        }
        return plot_bars(axes, list(self), series, step=0.4)

    def plot_timeline(self, axes: Any = None) -> Any:
        """Draw each variant's ``timeline()``, and return the Matplotlib axes."""
        axes = axes_or_new(axes, 4)
        unit, scale = unit_of(max(report.temp_bytes for report in self.values()))
        for name, report in self.items():
            live = report.timeline()
            axes.plot(np.linspace(0, 100, len(live)), live / scale, label=name)
        axes.set(xlabel="Instructions of the step, %", ylabel=f"Live memory, {unit}")
        axes.set_ylim(bottom=0)
        axes.grid(alpha=0.3)
        axes.legend()
        return axes


class _Remedies(Comparison):
    """The variants from the lowest peak, beside the first that was given."""

    def __init__(self, reports: Mapping[str, Report]) -> None:
        self._plain_name, self._plain = next(iter(reports.items()))
        ranked = sorted(reports.items(), key=lambda item: (item[1].temp_bytes, self._cost(item[1])))
        super().__init__(dict(ranked))

    def _cost(self, report: Report) -> float:
        return (
            report.product_flops / self._plain.product_flops - 1 if self._plain.product_flops else 0
        )

    def _baseline(self) -> str:
        return f"{self._plain_name} as it is"

    def _columns(self) -> dict[str, list[str]]:
        reports, plain = list(self.values()), self._plain
        columns = {
            "Write": list(self),
            ">Peak": [size_text(report.temp_bytes) for report in reports],
            ">Peak ratio": [_relative(report.temp_bytes, plain.temp_bytes) for report in reports],
            ">Total": [size_text(report.total_bytes) for report in reports],
            ">Extra FLOPs": [f"{self._cost(report):+z.1%}" for report in reports],
            ">Other work": [*map(_other_work, reports)],
            ">Host": [*map(_host, reports)],
            ">Waiting": [*map(_waiting, reports)],
            ">Bytes moved": [
                _relative(report.moved_bytes, plain.moved_bytes) for report in reports
            ],
        }
        return {name: cells for name, cells in columns.items() if any(cells)}

    def plot(self, axes: Any = None) -> Any:
        """Draw each variant's peak against its extra FLOPs, and return the Matplotlib axes."""
        axes = axes_or_new(axes, 4.5)
        unit, scale = unit_of(max(report.temp_bytes for report in self.values()))
        # Variants may coincide, so each has a hollow marker of its own.
        for (line, report), marker in zip(reversed(self._reports.items()), "osD^vp", strict=False):
            point = 100 * self._cost(report), report.temp_bytes / scale
            label = f"{line}: {size_text(report.temp_bytes)}"
            axes.plot(*point, marker, label=label, markersize=10, fillstyle="none", mew=2)
        axes.set(xlabel="Extra FLOPs in products, %", ylabel=f"Compiled peak, {unit}")
        axes.margins(0.08)
        axes.set_ylim(bottom=0)
        axes.set_title(f"Peak against cost, for {self._plain.target}")
        axes.grid(alpha=0.3)
        axes.legend()
        return axes
