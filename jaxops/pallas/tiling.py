"""How the rows of a matrix are shared out among blocks and threads.

A block works on a tile: one row, or a few narrow ones. It goes along the tile in chunks, each one
load per thread and array.
"""

import enum
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxops._formula.fusion import Unservable
from jaxops.pallas.config import Config

THREADS = 128  # A block is one warpgroup.
WARP = 32
VECTOR_BYTES = 16  # This is the widest load.
REGISTERS_PER_CORE = 2**16
_INDICES = 2**31
_REGISTERS = 255  # A thread has this many.
_SPARE_REGISTERS = 64  # Addresses and the steps of a formula take about this many.
_STAGED_REGISTERS = 192  # Above this estimate, a thread that stages its rows can spill.
_LEAST_PREFETCHED = 16 * 2**10  # An SM must have this many bytes of loads under way.
_MOST_LOADS = 48  # A step has this many. Each takes a register, however narrow it is.
_LEAST_BYTES_PER_THREAD = 48  # With fewer, an SM runs out of threads before its loads add up.
_ROWS_PER_PARTIAL_SUM = 16  # This keeps a column's partial sums small beside the matrix.


def check_indexable(*counts: int) -> None:
    """An index along one axis has 32 bits. The offsets made from several have 64."""
    if max(counts) >= _INDICES:
        raise Unservable(f"needs fewer than 2**31 rows, columns and blocks; got {max(counts)}")


class Work(NamedTuple):
    """What the plan of a launch depends on."""

    rows: int
    width: int
    itemsize: int  # This is of the narrowest float that is loaded or stored along a row.
    inputs: tuple[int, ...] = ()  # These are the itemsizes of the inputs with a value per element.
    columns: tuple[int, ...] = ()  # And these are of the inputs with a value per column.
    column_sums: int = 0
    reduces_rows: bool = True
    revisits: bool = True  # It takes more than one pass over a row.


class Home(enum.Enum):
    """Where the passes after the first find a part of a row."""

    REGISTERS = enum.auto()
    SHARED = enum.auto()
    GLOBAL = enum.auto()


class Segment(NamedTuple):
    """A loop of ``repeats`` steps, each over ``chunks`` chunks, from the chunk ``first``."""

    first: int
    chunks: int
    repeats: int
    home: Home


@dataclass(frozen=True)
class Tiling:
    rows: int
    width: int
    threads_per_row: int
    vector: int  # A thread loads this many consecutive elements at once.
    segments: tuple[Segment, ...] = ()
    strips: int = 1  # A row is cut into this many parts, which go to different blocks.
    groups: int = 0  # If set, this many blocks per strip persist, and take the tiles in turn.
    prefetches: bool = False  # A block loads its next tile while it works on the present one.
    run: int = 0  # If set, the matrix is one column, and a tile is a run of this many elements.

    @classmethod
    def flat(cls, size: int, run: int) -> "Tiling":
        vector = min(8, run // THREADS)
        segment = Segment(0, run // (THREADS * vector), 1, Home.REGISTERS)
        return cls(size, 1, THREADS, vector, (segment,), run=run)

    @property
    def chunk(self) -> int:
        return self.threads_per_row * self.vector

    @property
    def span(self) -> int:
        """The columns of one tile."""
        return self.run or self.width // self.strips

    @property
    def chunks(self) -> int:
        return -(-self.span // self.chunk)

    @property
    def overlap(self) -> int:
        """There is no masked load, so the last chunk starts with this many columns of another."""
        return -self.span % self.chunk

    @property
    def tile_rows(self) -> int:
        return self.run or THREADS // self.threads_per_row

    @property
    def tiles(self) -> int:
        return self.rows // self.tile_rows

    @property
    def covered_rows(self) -> int:
        return self.tiles * self.tile_rows

    @property
    def blocks(self) -> int:
        return (self.groups or self.tiles) * self.strips

    def chunks_in(self, home: Home) -> int:
        return sum(s.chunks * s.repeats for s in self.segments if s.home is home)


def plan(work: Work, config: Config) -> Tiling:
    check_indexable(work.rows, work.width)
    tiling = _share_threads(work, config)
    if work.column_sums:
        return _persistent(tiling, work, config)
    if tiling.tile_rows > 1 or tiling.chunks * tiling.vector <= config.register_values:
        return _unrolled(tiling, Home.REGISTERS)
    return _streamed(tiling, work, config)


def keeps_memory_busy(work: Work, config: Config) -> bool:
    """Whether the launch has enough loads under way to be used without being asked for."""
    if max(work.rows, work.width) >= _INDICES:
        return False
    tiling = plan(work, config)
    if work.column_sums:
        is_staged = tiling.chunks_in(Home.SHARED) > 0
        may_spill = is_staged and _registers(tiling, work, Home.SHARED) > _STAGED_REGISTERS
        return tiling.prefetches and not may_spill
    # A load that does not fill its register leaves too few for inputs with a value per column.
    return not work.columns or tiling.vector * work.itemsize >= 4


def _share_threads(work: Work, config: Config) -> Tiling:
    """Chooses the strips, the threads per row and the width of a load."""
    strips = 1
    if not work.reduces_rows and work.width % THREADS == 0:
        strips = work.width // math.gcd(work.width, config.block_elements)
    span = work.width // strips
    # A load must be aligned, and every row starts a multiple of the width into the array.
    vector = math.gcd(span, VECTOR_BYTES // work.itemsize)

    def with_threads(threads: int) -> Tiling:
        tiling = Tiling(work.rows, work.width, threads, vector, strips=strips)
        # Narrower loads cost less than reading a large part of the row twice.
        while tiling.vector > 1 and (tiling.chunk > span or tiling.overlap > span // 4):
            tiling = replace(tiling, vector=tiling.vector // 2)
        return tiling

    # Rows that a warp can hold share a block; their sums then need no shared memory.
    lanes = min(WARP, span // vector)
    fits = span <= WARP * (config.register_values if work.reduces_rows else 8)
    if work.reduces_rows and work.inputs and not work.column_sums:
        fed_threads = span * sum(work.inputs) // _LEAST_BYTES_PER_THREAD
        lanes, fits = min(lanes, max(fed_threads, 8)), fits or fed_threads < THREADS
    narrow = with_threads(2 ** (lanes.bit_length() - 1))
    if work.column_sums:
        # Mosaic sums across warps at most four float32 values per thread at a time.
        narrow = replace(narrow, vector=min(narrow.vector, 4))
        fits &= _registers(narrow, work, Home.REGISTERS) <= _REGISTERS
    return narrow if span < THREADS or (fits and narrow.tiles) else with_threads(THREADS)


def _unrolled(tiling: Tiling, home: Home) -> Tiling:
    return replace(tiling, segments=(Segment(0, tiling.chunks, 1, home),))


def _streamed(tiling: Tiling, work: Work, config: Config) -> Tiling:
    """A loop along the row. As much as fits waits in shared memory for the later passes."""
    load_bytes = tiling.vector * max(sum(work.inputs), 1)
    step = max(min(config.step_bytes // load_bytes, _MOST_LOADS // max(len(work.inputs), 1)), 1)
    stages = work.revisits and tiling.tile_rows == 1
    room = config.shared_memory_bytes // (THREADS * load_bytes) if stages else 0
    held = tiling.chunks if tiling.chunks <= room else room // step * step
    segments = []
    for first, count, home in ((0, held, Home.SHARED), (held, tiling.chunks - held, Home.GLOBAL)):
        # A last chunk that overlaps needs a mask, and so stays outside the loop.
        repeats = max(count - (tiling.overlap > 0 and first + count == tiling.chunks), 0) // step
        segments.append(Segment(first, step, repeats, home))
        segments.append(Segment(first + step * repeats, count - step * repeats, 1, home))
    return replace(tiling, segments=tuple(s for s in segments if s.chunks and s.repeats))


def _persistent(tiling: Tiling, work: Work, config: Config) -> Tiling:
    """A few blocks per SM take all the tiles, so that few partial sums are left to add up."""
    staged_bytes = tiling.chunks * tiling.chunk * sum(work.inputs + work.columns)
    can_stage = tiling.tile_rows == 1 and staged_bytes <= config.shared_memory_bytes
    homes = [Home.REGISTERS, Home.SHARED] if can_stage else [Home.REGISTERS]
    home = next((home for home in homes if _registers(tiling, work, home) <= _REGISTERS), None)
    if home is None:
        tiling, per_core = _streamed(tiling, work, config), 1
    else:
        tiling = replace(_unrolled(tiling, home), prefetches=True)
        per_core = _blocks_per_core(tiling, work, home)
    resident = config.cores * min(per_core, config.persistent_blocks) // tiling.strips
    worthwhile = max(tiling.tiles // _ROWS_PER_PARTIAL_SUM, config.cores // tiling.strips)
    return replace(tiling, groups=max(min(resident, worthwhile, tiling.tiles), 1))


def _blocks_per_core(tiling: Tiling, work: Work, home: Home) -> int:
    """Of those that prefetch."""
    if home is Home.SHARED:
        return 2  # The compiler gives a thread that stages its rows nearly all of its registers.
    fitting = REGISTERS_PER_CORE / (THREADS * _registers(tiling, work, home))
    prefetched = THREADS * tiling.chunks * tiling.vector * max(sum(work.inputs), 1)
    needed = min(math.ceil(_LEAST_PREFETCHED / prefetched), int(fitting))
    # The compiler may take more registers, and a block that is not resident starts late.
    return max(int(fitting / 1.1), needed, 2)


def _registers(tiling: Tiling, work: Work, home: Home) -> int:
    """An estimate for a thread that sums columns and prefetches."""
    prefetched = sum(max(tiling.vector * itemsize // 4, 1) for itemsize in work.inputs)
    held = len(work.inputs + work.columns) if home is Home.REGISTERS else 0
    per_chunk = prefetched + tiling.vector * (work.column_sums + held)
    return _SPARE_REGISTERS + tiling.chunks * per_chunk
