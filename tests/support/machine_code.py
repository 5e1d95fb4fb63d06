"""Whether a kernel can keep an H100's memory busy, judged from its plan and its machine code."""

import re
from pathlib import Path
from typing import NamedTuple

from jaxops.pallas.block import Program
from jaxops.pallas.tiling import REGISTERS_PER_CORE, THREADS, WARP, Home, Work

CORES, SHARED_BYTES_PER_CORE, THREADS_PER_CORE = 132, 228 * 2**10, 2048
# At 3 TB/s an SM must have 16 KB of loads under way, and a block loads half of the time.
NEEDED_IN_FLIGHT = 32 * 2**10
# While one byte moves, an SM has time for this many instructions, and special functions.
INSTRUCTIONS_PER_BYTE, SPECIAL_PER_BYTE = 9.5, 1.0

_LINE = re.compile(r"^(\.L\w+):|/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?([A-Z]\S*)(.*)", re.MULTILINE)


class Profile(NamedTuple):
    """Warps and bytes in flight are per SM; the last three are per element."""

    registers: int
    spilled_bytes: int
    warps: int
    is_all_resident: bool
    bytes_in_flight: int
    prefetches: bool
    instructions: float
    special_functions: float
    bytes_moved: int

    @property
    def instruction_budget(self) -> float:
        return INSTRUCTIONS_PER_BYTE * self.bytes_moved

    @property
    def special_budget(self) -> float:
        return SPECIAL_PER_BYTE * self.bytes_moved


def profile(program: Program, work: Work, bytes_moved: int, dump: Path) -> Profile:
    """Of the one kernel whose ptxas log and SASS Mosaic wrote to ``dump``."""
    ((log,), (sass,)) = ([p.read_text() for p in dump.glob(n)] for n in ("*.ptxas", "*.sass*"))
    registers, spilled = (
        int(re.findall(pattern, log)[0]) for pattern in (r"Used (\d+) reg", r"(\d+) bytes spill st")
    )
    tiling, blocks = program.tiling, _resident_blocks(program, work, registers)
    at_once = max(segment.chunks for segment in tiling.segments)
    turns = -(-tiling.tiles // tiling.groups) if tiling.groups else 1
    counts = executed(sass, _loop_trips(program, turns))
    elements = turns * tiling.span / tiling.threads_per_row
    return Profile(
        registers,
        spilled,
        blocks * THREADS // WARP,
        tiling.blocks <= blocks * CORES,
        blocks * THREADS * at_once * tiling.vector * sum(work.inputs),
        tiling.prefetches,
        sum(trips for _, trips in counts) / elements,
        sum(trips for opcode, trips in counts if opcode.startswith("MUFU")) / elements,
        bytes_moved,
    )


def _resident_blocks(program: Program, work: Work, registers: int) -> int:
    tiling = program.tiling
    staged = sum(work.inputs + work.columns * tiling.prefetches)
    # Mosaic keeps 2 KiB for reductions and CUDA 1 KiB. Registers are handed out in eights.
    shared_bytes = tiling.chunks_in(Home.SHARED) * tiling.chunk * staged + 3 * 2**10
    return min(
        REGISTERS_PER_CORE // (THREADS * -(-registers // 8) * 8),
        SHARED_BYTES_PER_CORE // shared_bytes,
        THREADS_PER_CORE // THREADS,
        -(-tiling.blocks // CORES),
    )


def _loop_trips(program: Program, turns: int) -> list[int]:
    """Of each loop of the plan, in the order in which they end."""
    along_row = [segment.repeats for segment in program.tiling.segments if segment.repeats > 1]
    return along_row * len(program.passes) + [turns] * (program.tiling.groups > 0)


def executed(sass: str, loop_trips: list[int]) -> list[tuple[str, int]]:
    """Each instruction and how often a thread runs it. Rare paths follow the exit, and are left."""
    opcodes: list[str] = []
    labels, loops = {}, []
    for label, opcode, operands in _LINE.findall(sass):
        if label:
            labels[label] = len(opcodes)
            continue
        opcodes.append(opcode)
        if opcode.startswith("BRA") and (target := re.findall(r"\.L\w+", operands)[0]) in labels:
            loops.append(range(labels[target], len(opcodes)))
    end = len(opcodes) - opcodes[::-1].index("EXIT")
    loops = [loop for loop in loops if loop.stop <= end]
    if len(loops) != len(loop_trips):
        raise NotImplementedError(f"the plan has loops {loop_trips}, and the code {len(loops)}")
    trips = [1] * end
    for loop, count in zip(loops, loop_trips, strict=True):
        for position in loop:
            trips[position] *= count
    return [*zip(opcodes, trips, strict=False)]
