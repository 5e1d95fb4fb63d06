"""Tables of the fastest backend for each op on one card, as ``python -m jaxops tune`` writes them.

Nothing here times anything, so all hosts that read one table make the same choices.
"""

import functools
import json
import math
import os
import re
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax

from jaxops._dispatch.backends import BACKENDS, CONFIGS, XLA, Choice
from jaxops._dispatch.devices import Device

FORMAT = 1
VARIABLE = "JAXOPS_TUNING"
SHIPPED = Path(__file__).parent / "tables"
_POWERS_OF_TWO = ("block_elements", "tile_elements", "widest_held_row")


class Point(NamedTuple):
    """What a table knows a fusion by. The last two come from its largest array."""

    op: str
    stage: str
    copies: bool  # XLA would have to rearrange an operand for a kernel.
    width: int  # It is 0 if there are no rows.
    dtype: str
    elements: int

    def kind(self) -> tuple[Any, ...]:
        return self.op, self.stage, self.copies, self.width > 0, self.dtype

    def distance(self, other: "Point") -> float:
        """The width decides how a kernel is laid out, so it counts for more than the size."""
        widths = abs(math.log(max(self.width, 1) / max(other.width, 1)))
        return 4 * widths + abs(math.log(self.elements / other.elements))


class Tuning(Protocol):
    def lookup(self, point: Point) -> Choice | None:
        """The choice for ``point``, or None to leave it to the untuned rule."""

    def has_failed(self, op: str, backend: str) -> bool: ...

    def has_passed(self, point: Point, choice: Choice) -> bool:
        """Whether ``choice`` needs no proof at ``point``."""


@dataclass(frozen=True, eq=False)
class Table:
    """``failed`` has, by op, the backends that gave a wrong result or an error at any point."""

    card: str
    jax_version: str
    winners: Mapping[Point, Choice] = field(default_factory=dict)
    failed: Mapping[str, Collection[str]] = field(default_factory=dict)

    def lookup(self, point: Point) -> Choice | None:
        alike = [other for other in self.winners if other.kind() == point.kind()]
        # A time says little about an array that is much smaller or narrower than any timed.
        if not any(2 * point.elements >= p.elements and 2 * point.width >= p.width for p in alike):
            return None
        return self.winners[min(alike, key=point.distance)]

    def has_failed(self, op: str, backend: str) -> bool:
        return backend in self.failed.get(op, ())

    def has_passed(self, point: Point, choice: Choice) -> bool:
        """A pass under another JAX says nothing of what this one compiles."""
        return self.jax_version == jax.__version__ and any(
            other.kind() == point.kind() and winner == Choice(choice.backend, choice.config)
            for other, winner in self.winners.items()
        )

    def to_json(self) -> str:
        winners = [
            {**point._asdict(), "backend": c.backend, "config": c.config and c.config._asdict()}
            for point, c in sorted(self.winners.items())
        ]
        failed = {op: sorted(backends) for op, backends in sorted(self.failed.items())}
        header = {"format": FORMAT, "card": self.card, "jax": self.jax_version}
        return json.dumps({**header, "failed": failed, "winners": winners}, indent=1) + "\n"


# The tuner sets this to try a candidate.
override = jax.make_user_context(None)


def tuning_for(device: Device) -> Tuning | None:
    if override.value is not None:
        return override.value
    return _table_for(device.kind, os.environ.get(VARIABLE)) if device.is_gpu else None


@functools.cache
def _table_for(card: str, named: str | None) -> Table | None:
    if named:
        table = read(Path(named).expanduser())
        if table.card == card:
            return table
        warnings.warn(
            f"jaxops: {VARIABLE} names {named}, which was measured on {table.card}, so it is not "
            f"used for {card}. Run `python -m jaxops tune` on that card.",
            stacklevel=1,
        )
    shipped = SHIPPED / (re.sub(r"\W+", "_", card) + ".json")
    return read(shipped) if shipped.exists() else None


def read(path: Path) -> Table:
    try:
        return _parse(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(
            f"jaxops: cannot use the tuning file {path}: {error}. Write it again with "
            f"`python -m jaxops tune`, or unset {VARIABLE}."
        ) from None


def _parse(document: Any) -> Table:
    if (version := _field(document, "format", int)) != FORMAT:
        raise ValueError(f"it has format {version}, and this version of jaxops reads {FORMAT}")
    failed = _field(document, "failed", dict)
    return Table(
        _field(document, "card", str),
        _field(document, "jax", str),
        {_point(entry): _choice(entry) for entry in _field(document, "winners", list)},
        {op: [*map(_backend, _field(failed, op, list))] for op in failed},
    )


def _field(record: Any, name: str, kind: type) -> Any:
    value = record.get(name) if isinstance(record, dict) else None
    if type(value) is not kind:
        raise ValueError(f"{name!r} must be of type {kind.__name__}; got {value!r:.60}")
    return value


def _backend(name: Any) -> str:
    if name not in BACKENDS:
        raise ValueError(f"a backend must be one of {', '.join(BACKENDS)}; got {name!r:.60}")
    return name


def _point(entry: Any) -> Point:
    point = Point(*(_field(entry, name, kind) for name, kind in Point.__annotations__.items()))
    if point.elements < 1 or point.width < 0:
        raise ValueError(f"sizes must be positive; got {point}")
    return point


def _choice(entry: Any) -> Choice:
    if (backend := _backend(entry.get("backend"))) == "xla":
        return XLA
    settings = _field(entry, "config", dict)
    for name, value in settings.items():
        if value is None and name == "compute_capability":
            continue
        if _field(settings, name, int) < 1 or (name in _POWERS_OF_TWO and value.bit_count() != 1):
            kind = "a power of 2" if name in _POWERS_OF_TWO else "positive"
            raise ValueError(f"{name!r} must be {kind}; got {value}")
    if unknown := settings.keys() - CONFIGS[backend]._fields:
        raise ValueError(f"{backend} has no setting {min(unknown)!r}")
    return Choice(backend, CONFIGS[backend](**settings))
