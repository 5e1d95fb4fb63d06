"""How the rows of a matrix are shared out among blocks and threads."""

import math
from dataclasses import dataclass

from jaxops._fusion import Fusion, Values
from jaxops._types import is_float

THREADS = 128  # one warpgroup per block
WARP = 32
VECTOR_BYTES = 16  # the widest load
BLOCK_ELEMENTS = 2048  # of an elementwise kernel
REGISTER_VALUES = 128  # what a thread holds of a row at once, of its 255 registers
STREAM_VALUES = 32  # per thread, array and step, of a row too wide for that
ROWS_PER_PARTIAL_SUM = 32  # keeps the partial sums of a column small beside the matrix
MIN_BLOCKS = 132  # the SMs of an H100


@dataclass(frozen=True)
class Segment:
    """``repeats`` consecutive runs of ``width`` columns. The first ``skip`` belong to another."""

    start: int
    width: int
    repeats: int = 1
    skip: int = 0


@dataclass(frozen=True)
class Tiling:
    rows: int
    width: int
    threads_per_row: int
    vector: int  # consecutive elements per thread and load
    segments: tuple[Segment, ...]
    tiles_per_block: int = 1
    run: int = 0  # if set, the matrix is one column, and a tile is a run of this many elements

    @classmethod
    def flat(cls, size: int, run: int) -> "Tiling":
        return cls(size, 1, THREADS, min(8, run // THREADS), (Segment(0, run),), run=run)

    @property
    def tile_rows(self) -> int:
        return self.run or THREADS // self.threads_per_row

    @property
    def blocks(self) -> int:
        return self.rows // (self.tile_rows * self.tiles_per_block)

    @property
    def covered_rows(self) -> int:
        return self.blocks * self.tile_rows * self.tiles_per_block

    @property
    def streams(self) -> bool:
        return self.segments[0].repeats > 1


def plan(fusion: Fusion, arrays: Values) -> Tiling:
    rows, width = fusion.shape(arrays)
    wide = [array for array in arrays.values() if array.shape[1] == width]
    column_sums = [o for o in fusion.outputs.values() if o.shape[0] == 1 < rows and o.shape[1] > 1]
    narrowest = min(p.dtype.itemsize for p in (*wide, *fusion.outputs.values()) if is_float(p))
    # A load must be aligned, and every row starts a multiple of the width into the array.
    vector = math.gcd(width, VECTOR_BYTES // narrowest)
    budget = REGISTER_VALUES // max(len(wide) + len(column_sums), 2)

    # Rows that one warp can hold share a block; their sums then need no shared memory.
    threads = min(WARP, 2 ** ((width // vector).bit_length() - 1))
    if width >= THREADS and (width > WARP * min(budget, 32) or rows < THREADS // threads):
        threads = THREADS
        while threads * vector > width:
            vector //= 2

    tiles = 1
    if column_sums:
        tiles = max(1, min(ROWS_PER_PARTIAL_SUM, rows * threads // THREADS // MIN_BLOCKS))
    run = threads * STREAM_VALUES // (2 if len(wide) + len(column_sums) > 3 else 1)
    segments = _segments(width, threads * vector, run if width > threads * budget else None)
    return Tiling(rows, width, threads, vector, segments, tiles)


def _segments(width: int, unit: int, run: int | None) -> tuple[Segment, ...]:
    """Cover ``width`` columns in multiples of ``unit``, with a loop over ``run`` if given."""
    segments, done = [], 0
    if run is not None and width >= run:
        segments.append(Segment(0, run, width // run))
        done = width // run * run
    if whole := (width - done) // unit * unit:
        segments.append(Segment(done, whole))
    if ragged := width % unit:
        # There is no masked load, so the last columns are read with some that came before.
        segments.append(Segment(width - unit, unit, skip=unit - ragged))
    return tuple(segments)
