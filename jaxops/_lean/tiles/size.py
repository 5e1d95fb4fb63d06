"""How many tiles an axis is worth."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from jaxops._lean.cost.target import Target
from jaxops._lean.graph.graph import Step, Value
from jaxops._lean.graph.rules import Total, iterations
from jaxops._lean.tiles.passes import Tiling
from jaxops._lean.tiles.spread import parts_of
from jaxops._lean.tiles.stages import Loop
from jaxops._lean.tiles.ways import Place, Ways, shards, total_bytes

_ALIGNMENT = 128  # A GPU's products work on blocks of about this many rows.
_FEW_TILES = 4  # This many are allowed even if each has few rows.
_NEAR = 1.42  # Some power of 2 is always within this factor.
_ARRAYS_IN_A_TILE = 3  # About so many of the largest size are in memory together.


@dataclasses.dataclass(frozen=True)
class Sized:
    """A tiling with tiles of ``size`` entries.

    Attributes:
        tiled_bytes: what the large arrays need if they are whole. This shrinks with the tiles.
        whole_bytes: what is whole in any case.
        moved_by_each: the bytes that one more tile would move, as it reads the weights again.
    """

    tiling: Tiling
    size: int
    tiled_bytes: int
    whole_bytes: int
    moved_by_each: float

    @property
    def count(self) -> int:
        return -(-self.tiling.length // self.size)

    @property
    def tile_bytes(self) -> float:
        return self.tiled_bytes * self.size / self.tiling.length

    @property
    def bytes(self) -> float:
        return self.tile_bytes + self.whole_bytes

    def within(self, tile_bytes: float) -> "Sized":
        """With tiles that are doubled as often as fits, but at least two of them."""
        size, most = self.size, self.tiling.length * min(tile_bytes / self.tiled_bytes, 0.5)
        while 2 * size <= most:
            size *= 2
        return self if size == self.size else self.in_tiles(self.tiling.length / size)

    def in_tiles(self, count: float) -> "Sized":
        return dataclasses.replace(self, size=tile_size(self.tiling.length, count))


def smallest_efficient(tiling: Tiling, target: Target, is_wide: bool) -> Sized:
    """With the most tiles that add little to the time of the loops. A wide one has many layers."""
    overhead = target.overhead_of_wide_tiles if is_wide else target.overhead_of_tiles
    once = for_each_tile = 0.0
    largest, whole, rows = 0, 0, math.inf
    for stages in tiling.stages:
        totals = set(stages.totals)
        for stage in stages.in_order:
            whole += sum(total_bytes(v) if v in totals else v.bytes for v in stage.outputs)
            if not isinstance(stage, Loop):
                continue
            for shared, own in _traffic(stage.steps, stages.ways, target):
                once, for_each_tile = once + shared, for_each_tile + own
            tiled = (each for step in stage.steps for each in parts_of(step, stages.ways[step]))
            largest = max(largest, *(v.bytes * isinstance(part, Place) for v, part in tiled))
            rows = min([rows, *_summed_rows(stage.steps, stages.ways)])
    # The backward pass of a deep area holds about one array for each product.
    tiled_bytes = max(_ARRAYS_IN_A_TILE * largest, _product_bytes(tiling.passes.forward.steps))
    count = min(
        overhead * once / max(for_each_tile, 1),
        tiled_bytes / (_ARRAYS_IN_A_TILE * target.smallest_tile),
        max(rows / target.fewest_rows, _FEW_TILES),
    )
    count *= target.finer_tiles if count > 1 else 1
    return Sized(tiling, tiling.length, tiled_bytes, whole, for_each_tile).in_tiles(count)


def _product_bytes(steps: Sequence[Step]) -> int:
    inner = (iterations(s.equation) * _product_bytes(b.steps) for s in steps for b in s.bodies)
    return sum(inner) + sum(step.outputs[0].bytes for step in steps if step.rule.flops)


def _summed_rows(steps: Sequence[Step], ways: Ways) -> Iterator[float]:
    """For each product that gives a weight's gradient, the rows that a device sums."""
    for step in steps:
        if step.name == "dot_general" and ways[step].outputs == (Total.SUM,):
            (summed, _), (shared, _) = step.params["dimension_numbers"]
            left = step.inputs[0]
            if not shared:
                yield math.prod(left.shape[axis] / shards(left, axis) for axis in summed)


def _traffic(steps: Sequence[Step], ways: Ways, target: Target) -> Iterator[tuple[float, float]]:
    """For each kernel, the time that the tiles share and that each adds, in bytes moved."""
    for step in steps:
        if (way := ways.get(step)) is None or step.is_fusible:
            continue
        for body, inner in zip(step.bodies, way.bodies, strict=True):
            times = iterations(step.equation)
            yield from ((times * a, times * b) for a, b in _traffic(body.steps, inner, target))
        if step.bodies:
            continue
        parts = [*parts_of(step, way)]
        tiled = [value for value, part in parts if isinstance(part, Place)]
        flops = step.flops * min((v.size_per_device / max(v.size, 1) for v in tiled), default=1)
        whole = (_bytes_for_each_tile(v, part) for v, part in parts if not isinstance(part, Place))
        again = 0 if step.rule.is_update else sum(whole)  # A scatter touches only its own rows.
        shared = flops / target.flops_per_byte + sum(value.bytes for value in tiled)
        yield shared, again + target.launch_bytes


def _bytes_for_each_tile(value: Value, part: Total | None) -> int:
    """A weight is read again, and a total is read and written in float32."""
    return value.bytes if part is None else 2 * total_bytes(value)


def tile_size(length: int, count: float) -> int:
    """A divisor near the wanted size, since a shorter tile compiles the loop's body twice."""
    wanted = length / min(max(count, 1), length)
    near = range(math.ceil(wanted / _NEAR), min(int(wanted * _NEAR), length) + 1)
    if divisors := [size for size in near if length % size == 0]:
        return min(divisors, key=lambda size: (-math.gcd(size, _ALIGNMENT), abs(size - wanted)))
    unit = math.gcd(2 ** int(math.log2(max(wanted / 4, 1))), _ALIGNMENT)
    return min(math.ceil(wanted / unit) * unit, length)
