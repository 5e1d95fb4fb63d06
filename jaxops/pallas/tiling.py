"""How the rows of a matrix are shared out among blocks and threads."""

import math
from dataclasses import dataclass, replace

from jaxops._base.dtypes import is_float
from jaxops._formula.fusion import Fusion, Values
from jaxops.pallas.config import Config

THREADS = 128  # A block is one warpgroup.
WARP = 32
VECTOR_BYTES = 16  # This is the widest load.


class Unservable(ValueError):
    """No kernel fits; the message says what one would need."""


def check_indexable(*counts: int) -> None:
    """An index along one axis has 32 bits. The offsets made from several have 64."""
    if max(counts) >= 2**31:
        raise Unservable(f"needs fewer than 2**31 rows, columns and blocks; got {max(counts)}")


@dataclass(frozen=True)
class Segment:
    """``repeats`` consecutive runs of ``width`` columns. The first ``skip`` belong to another."""

    start: int
    width: int
    repeats: int = 1
    skip: int = 0
    shared: bool = False  # It stays in shared memory between passes.


@dataclass(frozen=True)
class Tiling:
    rows: int
    width: int
    threads_per_row: int
    vector: int  # A thread loads this many consecutive elements at once.
    segments: tuple[Segment, ...]
    tiles_per_block: int = 1
    run: int = 0  # If set, the matrix is one column, and a tile is a run of this many elements.
    reread_bytes: int = 0  # Later passes find these neither in shared memory nor in the L2 cache.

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


def plan(fusion: Fusion, arrays: Values, passes: int, config: Config) -> Tiling:
    rows, width = fusion.shape(arrays)
    wide = [array for array in arrays.values() if array.shape[1] == width]
    column_sums = [o for o in fusion.outputs.values() if o.shape[0] == 1 < rows and o.shape[1] > 1]
    narrowest = min(p.dtype.itemsize for p in (*wide, *fusion.outputs.values()) if is_float(p))
    live_arrays = len(wide) + len(column_sums)
    tiling = plan_rows(rows, width, narrowest, config, live_arrays)
    if column_sums and tiling.blocks < config.min_blocks * config.rows_per_partial_sum:
        # Each row of a tile has partial sums of its own, so with few rows take them one by one.
        tiling = plan_rows(rows, width, narrowest, config, live_arrays, share_blocks=False)
    if column_sums:
        most = min(config.rows_per_partial_sum, tiling.blocks // config.min_blocks)
        tiling = replace(tiling, tiles_per_block=max(most, 1))

    streamed, *others = tiling.segments
    if streamed.repeats == 1:
        return tiling
    # Per row, the bytes that a block comes back to, and how often it moves them again.
    partial_sums = 4 * width * len(column_sums) if tiling.tiles_per_block > 1 else 0
    revisited, again = partial_sums, 2 * partial_sums
    if passes > 1:
        step_bytes = streamed.width * sum(a.dtype.itemsize for a in wide if a.shape[0] == rows)
        held = min(streamed.repeats, config.shared_memory_bytes // step_bytes)
        if streamed.repeats - held == 1:
            held -= 1  # A segment of a single step would count as held in registers.
        segments = [replace(streamed, repeats=held, shared=True)]
        if rest := streamed.repeats - held:
            segments.append(Segment(held * streamed.width, streamed.width, rest))
        tiling = replace(tiling, segments=(*segments, *others))
        revisited, again = revisited + rest * step_bytes, again + (passes - 1) * rest * step_bytes
    # Either way an SM runs one block: its shared memory is full, or there are no more blocks.
    cached = min(tiling.blocks, config.min_blocks) * revisited <= config.l2_bytes
    return replace(tiling, reread_bytes=0 if cached else again * tiling.covered_rows)


def plan_rows(
    rows: int,
    width: int,
    itemsize: int,
    config: Config,
    live_arrays: int = 2,
    share_blocks: bool = True,
) -> Tiling:
    check_indexable(rows, width)
    # A load must be aligned, and every row starts a multiple of the width into the array.
    vector = math.gcd(width, VECTOR_BYTES // itemsize)
    budget = config.register_values // max(live_arrays, 2)

    # Rows that one warp can hold share a block; their sums then need no shared memory.
    threads = min(WARP, 2 ** ((width // vector).bit_length() - 1))
    share_blocks &= width <= WARP * min(budget, 32) and rows >= THREADS // threads
    if width >= THREADS and not share_blocks:
        threads = THREADS
        while threads * vector > width:
            vector //= 2

    # Every load has an address register of its own, so narrow ones leave room for fewer values.
    in_registers = width <= threads * min(budget, config.loads * vector)
    step = min(config.stream_values // (2 if live_arrays > 3 else 1), config.loads // 2 * vector)
    segments = _segments(width, threads * vector, None if in_registers else threads * step)
    return Tiling(rows, width, threads, vector, segments)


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
