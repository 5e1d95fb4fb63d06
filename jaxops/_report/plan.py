"""What ``lean`` did to a function and what it left, in a few lines."""

import collections
import math
from collections.abc import Collection
from dataclasses import dataclass, field

from jaxops._base.public import public
from jaxops._base.sizes import size_text, type_text
from jaxops._lean import explain
from jaxops._lean.graph.rules import RULES
from jaxops._lean.graph.work import total
from jaxops._lean.loops.options import LoopOption
from jaxops._lean.plan import Fate, Plan
from jaxops._lean.tiles.options import TileOption
from jaxops._report.display import Shown

_SHOWN = 8  # At most this many kinds of array get a row.
_NOTHING = (
    "lean leaves the function as JAX compiles it, since no plan promised clearly less memory."
)


@public
@dataclass(frozen=True)
class RemainingArrays:
    """``count`` arrays of one type that a plan leaves in memory, for one reason."""

    type: str
    count: int
    bytes: int  # of them all, on one device
    op: str
    source: str
    reason: str


@public
@dataclass(frozen=True, repr=False)
class PlanSummary(Shown):
    """What ``lean`` did, over all its calls in a function. A loop's body counts once per iteration.

    Attributes:
        repeated: how many arrays each primitive makes again.
        replaced: how often each of our ops took the place of the code at a line.
        tiled: how many loops over tiles there are, by the largest array, its line and the tiles.
        not_tiled: the primitives that need a large array whole, with their lines.
        loops: how many loops run again, by their line, their steps and the lengths of the nest.
        packed: the number of masks that are saved as bits.
        extra_flops: the share of the product FLOPs that it spends again.
        remaining: the arrays that are saved or in memory at the estimated peak, largest first.
        other_work: the share of the work outside products that it spends again.
        offloaded: the bytes that wait on the host, for each device.
        waiting: the time of the copies that no work hides, as an estimated share of the step's.
    """

    repeated: dict[str, int]
    replaced: dict[tuple[str, str], int]
    packed: int
    extra_flops: float
    remaining: tuple[RemainingArrays, ...]
    tiled: dict[tuple[str, str, int], int] = field(default_factory=dict)
    not_tiled: tuple[tuple[str, str], ...] = ()
    loops: dict[tuple[str, int, tuple[int, ...]], int] = field(default_factory=dict)
    other_work: float = 0
    offloaded: int = 0
    waiting: float = 0

    def _notes(self) -> list[str]:
        blockers = ", ".join(f"{op}{_at(source)}" for op, source in self.not_tiled[:_SHOWN])
        whole = [f"No tiles: a large array is needed whole by {blockers}"] * bool(blockers)
        if not any(
            [self.repeated, self.replaced, self.packed, self.tiled, self.loops, self.offloaded]
        ):
            return [_NOTHING, *whole]
        tiled = [f"{n} × {a}{_at(at)} in {tiles} tiles" for (a, at, tiles), n in self.tiled.items()]
        common = collections.Counter(self.repeated).most_common()
        products = [f"{count} × {name}" for name, count in common if RULES[name].flops]
        others = sum(count for name, count in common if not RULES[name].flops)
        repeats = [*products, *[f"{others:,} cheaper steps"] * bool(others)]
        replaced = [f"{n} × {op}{_at(source)}" for (op, source), n in self.replaced.items()]
        loops = ", ".join(_loop_text(*loop, count) for loop, count in self.loops.items())
        host = f"{size_text(self.offloaded)}, and {self.waiting:+.1%} in time waiting for copies"
        return [
            *[f"Loops:    {loops}"] * bool(loops),
            f"Tiled:    {', '.join(tiled) or 'nothing'}",
            *whole,
            f"Repeated: {', '.join(repeats) or 'nothing'}",
            f"Replaced: {', '.join(replaced) or 'nothing'}",
            f"Packed:   {self.packed or 'no'} mask{'s' * (self.packed != 1)}",
            *[f"Host:     {host}"] * bool(self.offloaded),
            f"FLOPs:    {self.extra_flops:+.1%} in products",
        ]

    def _columns(self) -> dict[str, list[str]]:
        rows = [
            row for row in self.remaining[:_SHOWN] if 100 * row.bytes >= self.remaining[0].bytes
        ]
        return {
            ">Size": [size_text(row.bytes) for row in rows],
            ">Count": [str(row.count) for row in rows],
            "Array": [row.type for row in rows],
            "From": [row.op for row in rows],
            "At": [row.source for row in rows],
            "Why it remains": [row.reason for row in rows],
        }


def _loop_text(source: str, steps: int, lengths: tuple[int, ...], count: int) -> str:
    nest, tail = " × ".join(map(str, lengths)), steps - math.prod(lengths)
    return f"{count} × {steps:,} steps{_at(source)}, as {nest}" + f" + {tail}" * bool(tail)


def _at(source: str) -> str:
    return source and f" at {source}"


def summarise(plans: Collection[Plan]) -> PlanSummary | None:
    if not plans:
        return None
    repeated: collections.Counter[str] = collections.Counter()
    replaced: collections.Counter[tuple[str, str]] = collections.Counter()
    tiled: collections.Counter[tuple[str, str, int]] = collections.Counter()
    blockers: dict[tuple[str, str], None] = {}
    loops: collections.Counter[tuple[str, int, tuple[int, ...]]] = collections.Counter()
    packed, extra = 0, sum(plan.work.flops for plan in plans)
    for part, count in (each for plan in plans for each in explain.with_children(plan)):
        for value, fate in (part.fates or {}).items():
            packed += count * (fate is Fate.PACK)
            if fate is Fate.REPEAT:
                repeated[value.maker.name] += count
        for option in part.options:
            if isinstance(option, TileOption):
                array = option.area.largest
                text = type_text(array.aval.dtype, array.shape)
                tiled[text, explain.site(array.step).source, option.sized.count] += count
            elif isinstance(option, LoopOption):
                lengths, tail = split = option.split
                if split.repeated:
                    loops[explain.site(option.replaces).source, split.nested + tail, lengths] += (
                        count
                    )
                extra += count * option.uncharged_flops
            elif not option.children:
                replaced[option.name, explain.site(option.replaces).source] += count
        blockers |= {(step.name, explain.site(step).source): None for step in part.blockers}
    work, whole = total(plan.work for plan in plans), total(plan.region.plain for plan in plans)
    rows = (RemainingArrays(*row) for row in explain.grouped(plans))
    return PlanSummary(
        dict(repeated),
        dict(replaced),
        packed,
        extra / max(whole.flops, 1),
        tuple(rows),
        dict(tiled),
        (*blockers,),
        dict(loops),
        work.traffic / max(whole.traffic, 1),
        int(work.host),
        work.waiting / max(whole.time, 1),
    )
