"""What one block of the kernel template does: its loop over tiles, and its passes over each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._formula.graph import REDUCTIONS, Node
from jaxops._formula.passes import Pass
from jaxops.pallas.arithmetic import Arithmetic, Chunk, Known
from jaxops.pallas.buffers import Extent
from jaxops.pallas.tiling import Home, Segment, Tiling

GRID = "jaxops_block"
Loaded = dict[str, list[Array]]  # By input, this has each chunk as stored, or one value per row.
ColumnSums = dict[str, list[Array]]  # By output, this has a sum for each chunk.


class Program(NamedTuple):
    tiling: Tiling
    nodes: list[Node]  # These are all of the graph, operands first.
    passes: list[Pass]
    per_row: Mapping[str, Node]  # These outputs have a value for each row.
    inputs: Mapping[str, Extent]
    outputs: Mapping[str, Extent]

    def loads(self, *extents: Extent) -> list[Node]:
        return [n for n in self.nodes if n.kind == "load" and self.inputs[n.value] in extents]

    def staged(self) -> list[str]:
        """The inputs that wait in shared memory."""
        if not self.tiling.chunks_in(Home.SHARED):
            return []
        extents = (Extent.WHOLE, Extent.COLUMN) if self.tiling.prefetches else (Extent.WHOLE,)
        return [node.value for node in self.loads(*extents)]


@dataclass
class Block:
    program: Program
    arithmetic: Arithmetic
    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]
    shared: Mapping[str, Any]

    def __post_init__(self) -> None:
        self.tiling, self.tile = self.program.tiling, self.arithmetic.tile
        self.group = lax.axis_index(GRID)
        self.origin: Any = 0
        if self.tiling.strips > 1:
            self.group, strip = divide(self.group, self.tiling.strips)
            self.origin = strip * self.tiling.span

    def run(self) -> None:
        tiling = self.tiling
        fixed = self.fetch(self.group, Extent.COLUMN, Extent.SCALAR)
        if not tiling.groups:
            loaded = fixed | self.fetch(self.group, Extent.WHOLE, Extent.ROW)
            _TileWork(self, self.group, loaded, {}).run()
            return
        fixed = self.stage(fixed)

        def step(turn: Array, carry: tuple[Loaded, ColumnSums]) -> tuple[Loaded, ColumnSums]:
            number = self.group + turn * tiling.groups
            work = _TileWork(self, number, fixed | self.stage(carry[0]), carry[1])
            # The last turn loads its own tile again, which the L2 cache still has.
            ahead = jnp.where(turn + 1 < turns, number + tiling.groups, number)
            prefetched = self.fetch(ahead, Extent.WHOLE, Extent.ROW)
            work.run()
            return prefetched, work.sums

        sums = {
            name: [self.tile.spread(jnp.zeros((), self.outputs[name].dtype))] * tiling.chunks
            for name, kind in self.program.outputs.items()
            if kind is Extent.COLUMN and tiling.prefetches
        }
        turns, _ = divide(tiling.tiles + tiling.groups - 1 - self.group, tiling.groups)
        first = self.fetch(self.group, Extent.WHOLE, Extent.ROW)
        _, sums = lax.fori_loop(jnp.int32(0), turns, step, (first, sums))
        for name, totals in sums.items():
            for position, total in enumerate(totals):
                of_block = total if self.tile.is_vector else total.sum(0)
                self.tile.store(self.outputs[name], self.sum_index(position), of_block)

    def fetch(self, number: Array, *extents: Extent) -> Loaded:
        """Start the loads of these inputs. Those of a streamed row are left to its passes."""
        is_held = self.tiling.prefetches or self.tiling.chunks_in(Home.REGISTERS)
        return {
            node.value: [
                self.load(node, number, i) for i in range(self.tiling.chunks if node.varies else 1)
            ]
            for node in self.program.loads(*extents)
            if is_held or not node.varies
        }

    def stage(self, loaded: Loaded) -> Loaded:
        """Move what belongs in shared memory there, and return the rest."""
        for name in self.shared:
            for position, chunk in enumerate(loaded.get(name, ())):
                self.shared[name][self.slot(position)] = chunk
        return {name: chunks for name, chunks in loaded.items() if name not in self.shared}

    def load(self, node: Node, number: Array, position: Any) -> Array:
        """An input's part of a chunk, from global memory."""
        match self.program.inputs[node.value]:
            case Extent.WHOLE:
                index, axis = self.element_index(number, position), None
            case Extent.ROW:
                index, axis = (self.rows(number),), 0
            case Extent.COLUMN:
                index, axis = (jax.ds(self.start(position), self.tiling.chunk),), 1
            case Extent.SCALAR:
                index, axis = (0,), None
        return self.tile.load(self.inputs[node.value], index, axis)

    def overlap(self, position: Any) -> int:
        """A position is traced only inside a loop, which never reaches a chunk that overlaps."""
        is_last = isinstance(position, int) and position == self.tiling.chunks - 1
        return self.tiling.overlap if is_last else 0

    def start(self, position: Any) -> Any:
        return self.origin + (position * self.tiling.chunk - self.overlap(position))

    def slot(self, position: Any) -> Any:
        """A chunk's place in shared memory, which no other chunk overlaps."""
        return jax.ds(position * self.tiling.chunk, self.tiling.chunk)

    def rows(self, number: Array) -> Any:
        count = self.tiling.tile_rows
        return number if self.tile.is_vector else jax.ds(number * count, count)

    def element_index(self, number: Array, position: Any) -> tuple[Any, ...]:
        if self.tiling.run:
            return (jax.ds(number * self.tiling.run + self.start(position), self.tiling.chunk),)
        return self.rows(number), jax.ds(self.start(position), self.tiling.chunk)

    def sum_index(self, position: Any) -> tuple[Any, ...]:
        return self.group, jax.ds(self.origin + position * self.tiling.chunk, self.tiling.chunk)


class _TileWork:
    """The passes over one tile."""

    def __init__(self, block: Block, number: Array, loaded: Loaded, sums: ColumnSums) -> None:
        self.block, self.number, self.loaded = block, number, loaded
        self.program, self.arithmetic, self.tile = block.program, block.arithmetic, block.tile
        self.sums = {name: [*totals] for name, totals in sums.items()}
        per_row = self.program.loads(Extent.ROW, Extent.SCALAR)
        self.rows = {node: self._as_operand(node, loaded[node.value][0]) for node in per_row}
        self.in_registers: dict[int, Known] = {}
        self.in_shared = {*block.shared} if block.tiling.prefetches else set()

    def run(self) -> None:
        for trip in self.program.passes:
            self._complete_rows()
            totals = self.arithmetic.start(trip)
            for segment in self.block.tiling.segments:
                totals = self._loop(trip, segment, totals)
            self.rows |= self.arithmetic.finish(trip, totals, self.rows)
            self.in_shared |= {node.value for node in trip.loads()} & {*self.block.shared}
        self._complete_rows()
        for name, node in self.program.per_row.items():
            index = (self.block.rows(self.number),)
            self.tile.store(self.block.outputs[name], index, self.tile.per_row(self.rows[node]))

    def _complete_rows(self) -> None:
        """Compute, once and outside any loop, what now follows for a whole row."""
        for node in self.program.nodes:
            is_ready = all(operand in self.rows for operand in node.operands)
            if is_ready and not node.varies and node.kind not in REDUCTIONS:
                self.arithmetic.evaluate(node, self.rows)

    def _loop(self, trip: Pass, segment: Segment, totals: Known) -> Known:
        def step(repeat: Any, values: list[Array]) -> list[Array]:
            first = segment.first + repeat * segment.chunks
            positions = [first + offset for offset in range(segment.chunks)]
            chunks = self._chunks(trip, segment.home, positions)
            for position, chunk in zip(positions, chunks, strict=True):
                self._write(trip, position, chunk)
            before = dict(zip(totals, values, strict=True))
            return [*self.arithmetic.accumulate(trip, before, chunks, self.rows).values()]

        values = [*totals.values()]
        if segment.repeats == 1:
            values = step(0, values)
        else:
            values = lax.fori_loop(jnp.int32(0), jnp.int32(segment.repeats), step, values)
        return dict(zip(totals, values, strict=True))

    def _chunks(self, trip: Pass, home: Home, positions: list[Any]) -> list[Chunk]:
        # Every load of a step is under way before any is used.
        found = [{node: self._load(node, home, p) for node in trip.loads()} for p in positions]
        chunks = []
        for position, loads in zip(positions, found, strict=True):
            known = self.in_registers.setdefault(position, {}) if home is Home.REGISTERS else {}
            for node, value in loads.items():
                if home is Home.SHARED and node.value in self.block.shared.keys() - self.in_shared:
                    self.block.shared[node.value][self.block.slot(position)] = value
                if node not in known:
                    known[node] = self.tile.spread(self._as_operand(node, value), axis=1)
            for node in self.program.nodes:
                if node.kind == "index":
                    known[node] = self.tile.index() + self.block.start(position)
            known |= self.rows
            chunks.append(Chunk(known, self.block.overlap(position)))
        return chunks

    def _load(self, node: Node, home: Home, position: Any) -> Array:
        if node.value in self.loaded:
            return self.loaded[node.value][position]
        if home is Home.SHARED and node.value in self.in_shared:
            return self.tile.load(self.block.shared[node.value], (self.block.slot(position),))
        return self.block.load(node, self.number, position)

    def _as_operand(self, node: Node, value: Array) -> Array:
        return value != 0 if node.dtype == jnp.bool_ else value.astype(node.dtype)

    def _write(self, trip: Pass, position: Any, chunk: Chunk) -> None:
        block = self.block
        for name, node in trip.writes.items():
            value = self.tile.spread(self.arithmetic.evaluate(node, chunk.known))
            if self.program.outputs[name] is Extent.WHOLE:
                # Where chunks overlap, two threads store the same value.
                self.tile.store(
                    block.outputs[name], block.element_index(self.number, position), value
                )
            elif name in self.sums:
                self.sums[name][position] += value
            else:
                # There are too many sums for registers, so a thread adds to memory of its own.
                earlier = self.tile.load(block.outputs[name], block.sum_index(position))
                value += jnp.where(self.number == block.group, 0, earlier)
                self.tile.store(block.outputs[name], block.sum_index(position), value)


def divide(number: Array, divisor: int) -> tuple[Array, Array]:
    return lax.div(number, jnp.int32(divisor)), lax.rem(number, jnp.int32(divisor))
