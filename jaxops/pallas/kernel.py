"""The kernel template: a fusion over the rows of a matrix, a few rows per block."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._base import compat
from jaxops._base.dtypes import is_float
from jaxops._formula.fusion import Fusion
from jaxops.pallas.buffers import Extent, allocate, extent, finish, stored
from jaxops.pallas.passes import SUM, Pending, Reduction, TileBackend, reductions
from jaxops.pallas.tiles import Tile
from jaxops.pallas.tiling import Segment, Tiling

_GRID = "jaxops_block"
ColumnSums = dict[tuple[str, int], Array]  # by output and segment start


def call_kernel(
    body: Callable[..., None],
    outputs: Any,
    grid_name: str,
    blocks: int,
    interpret: bool,
    scratch: Any = (),
) -> Callable[..., Any]:
    plgpu = compat.mosaic()
    return plgpu.kernel(
        body,
        out_type=outputs,
        scratch_types=[plgpu.SMEM(shape, dtype) for shape, dtype in scratch],
        grid=(blocks,),
        grid_names=(grid_name,),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
        interpret=compat.interpreter() if interpret else None,
    )


def launch(
    fusion: Fusion, arrays: Mapping[str, Array], tiling: Tiling, interpret: bool
) -> dict[str, Array]:
    """Run a fusion of matrices over ``tiling.covered_rows``; later rows are left unwritten."""
    dtype, passes = fusion.dtype(arrays), reductions(fusion, arrays)
    types = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in arrays.items()}
    operands = {name: stored(array, tiling) for name, array in arrays.items()}
    first = tiling.segments[0]
    scratch = {
        name: ((first.repeats * first.width,), operand.dtype)
        for name, operand in operands.items()
        if first.shared and extent(types[name], tiling) is Extent.WHOLE
    }

    def jaxops_kernel(*refs: Any) -> None:
        remaining = iter(refs)
        named = [{name: next(remaining) for name in n} for n in (types, fusion.outputs, scratch)]
        _Block(fusion, passes, types, dtype, tiling, interpret, *named).run()

    outputs = [allocate(output, dtype, tiling) for output in fusion.outputs.values()]
    kernel = call_kernel(jaxops_kernel, outputs, _GRID, tiling.blocks, interpret, scratch.values())
    # A profile, or a count of bytes in the HLO, cannot otherwise see inside the kernel.
    with jax.named_scope(f"rereads_{tiling.reread_bytes}"):
        buffers = kernel(*operands.values())
    pairs = zip(fusion.outputs.items(), buffers, strict=True)
    return {name: finish(output, buffer, tiling) for (name, output), buffer in pairs}


@dataclass(frozen=True)
class _Block:
    """The work of one block of threads."""

    fusion: Fusion
    reductions: list[tuple[Reduction, int]]
    types: Mapping[str, jax.ShapeDtypeStruct]
    dtype: Any
    tiling: Tiling
    interpret: bool
    inputs: Mapping[str, Any]
    outputs: Mapping[str, Any]
    shared: Mapping[str, Any]

    def run(self) -> None:
        count, block = self.tiling.tiles_per_block, lax.axis_index(_GRID)
        held = [s for s in self.tiling.segments if s.repeats == 1]
        sums = {
            (name, s.start + s.skip): self.tile(s).spread(jnp.zeros((), self.dtype))
            for name in self.outputs_of(Extent.COLUMN)
            for s in held
        }

        def step(position: Any, sums: ColumnSums) -> ColumnSums:
            return _Rows(self, block, position).run(sums)

        sums = step(0, sums) if count == 1 else lax.fori_loop(0, count, step, sums)
        for name in self.outputs_of(Extent.COLUMN):
            for s in held:
                index = self.partial_index(block, s, s.start)
                self.tile(s).store(self.outputs[name], index, sums[name, s.start + s.skip])

    def tile(self, segment: Segment) -> Tile:
        return Tile(self.tiling, segment.width, self.interpret)

    def outputs_of(self, *extents: Extent) -> list[str]:
        return [n for n, o in self.fusion.outputs.items() if extent(o, self.tiling) in extents]

    def partial_index(self, block: Array, segment: Segment, start: Any) -> tuple[Any, ...]:
        # A segment that overlaps its neighbour gets columns of its own, past the others.
        return block, ..., jax.ds(start + segment.skip, segment.width)


class _Rows:
    """The passes over one tile's rows."""

    def __init__(self, block: _Block, block_index: Array, position: Any) -> None:
        self.block, self.block_index, self.position = block, block_index, position
        tiling = block.tiling
        self.number = block_index * tiling.tiles_per_block + position
        self.rows = (
            self.number
            if tiling.tile_rows == 1
            else jax.ds(self.number * tiling.tile_rows, tiling.tile_rows)
        )
        self.known: list[list[Array]] = []
        self.in_registers: dict[Segment, dict[str, Array]] = {}

    def run(self, column_sums: ColumnSums) -> ColumnSums:
        for reduction in self.block.reductions:
            self.known.append(self._reduce(*reduction, self._pending_terms))
        summed = self.block.outputs_of(Extent.ROW, Extent.SCALAR)
        column_sums = dict(column_sums)

        def write(segment: Segment, start: Any) -> tuple[Array, ...]:
            results = dict(self._evaluate(segment, start))
            for name in self.block.fusion.row_values:  # summed below, so counted only once
                is_first = self.block.tile(segment).index() + start == 0
                results[name] = jnp.where(is_first, results[name], 0)
            self._write(segment, start, results, column_sums)
            return tuple(results[name] for name in summed)

        tile = self.block.tile(self.block.tiling.segments[0])
        for name, total in zip(summed, self._reduce(SUM, len(summed), write), strict=True):
            index = self.number if tile.is_vector else self.rows
            tile.store(self.block.outputs[name], (index,), total)
        return column_sums

    def _pending_terms(self, segment: Segment, start: Any) -> tuple[Array, ...]:
        try:
            self._evaluate(segment, start)
        except Pending as pending:
            return pending.terms
        raise AssertionError("a formula must ask for the same reductions on every tile")

    def _reduce(
        self, reduction: Reduction, count: int, terms: Callable[[Segment, Any], tuple[Array, ...]]
    ) -> list[Array]:
        """One pass: reduce each of ``count`` terms along the rows."""
        totals: list[Array] = []
        for segment in self.block.tiling.segments:
            partial = [
                reduction.reduce(t, axis=-1)
                for t in self._accumulate(reduction, count, terms, segment)
            ]
            totals = list(map(reduction.combine, totals, partial)) if totals else partial
        return totals

    def _accumulate(
        self,
        reduction: Reduction,
        count: int,
        terms: Callable[[Segment, Any], tuple[Array, ...]],
        segment: Segment,
    ) -> list[Array]:
        tile = self.block.tile(segment)
        if segment.repeats == 1:
            found = list(terms(segment, segment.start))
            if segment.skip:
                return [
                    jnp.where(tile.index() < segment.skip, reduction.identity, t) for t in found
                ]
            return found

        def step(repeat: Array, totals: list[Array]) -> list[Array]:
            return list(
                map(
                    reduction.combine,
                    totals,
                    terms(segment, segment.start + repeat * segment.width),
                )
            )

        identity = tile.spread(jnp.full((), reduction.identity, self.block.dtype))
        return lax.fori_loop(0, segment.repeats, step, [identity] * count)

    def _evaluate(self, segment: Segment, start: Any) -> Mapping[str, Array]:
        block, tile = self.block, self.block.tile(segment)
        if segment.repeats > 1:
            values = self._load(segment, start)
        elif segment in self.in_registers:
            values = self.in_registers[segment]
        else:
            values = self.in_registers[segment] = self._load(segment, start)
        return block.fusion.formula(TileBackend(tile, start, list(self.known)), **values)

    def _load(self, segment: Segment, start: Any) -> dict[str, Array]:
        block, tile = self.block, self.block.tile(segment)
        constants = block.fusion.constants.items()
        values = {name: tile.spread(jnp.full((), value, block.dtype)) for name, value in constants}
        for name, ref in block.inputs.items():
            kind = block.types[name]
            where, axis = {
                Extent.WHOLE: (self._index(segment, start), None),
                Extent.ROW: ((self.rows,), 0),
                Extent.COLUMN: ((jax.ds(start, segment.width),), 1),
                Extent.SCALAR: ((0,), None),
            }[extent(kind, block.tiling)]
            shared = block.shared.get(name) if segment.shared else None
            columns = (jax.ds(start, segment.width),)
            if shared is not None and self.known:
                value = tile.load(shared, columns)
            else:
                value = tile.load(ref, where, axis)
                if shared is not None:
                    shared[columns] = value
            value = tile.spread(value.astype(block.dtype) if is_float(kind) else value, axis or 0)
            values[name] = value != 0 if kind.dtype == jnp.bool_ else value
        return values

    def _index(self, segment: Segment, start: Any) -> tuple[Any, ...]:
        return (self.rows,) if self.block.tiling.run else (self.rows, jax.ds(start, segment.width))

    def _write(
        self, segment: Segment, start: Any, results: Mapping[str, Array], column_sums: ColumnSums
    ) -> None:
        block, tile = self.block, self.block.tile(segment)
        for name in block.outputs_of(Extent.WHOLE):
            # Where segments overlap, two threads store the same value.
            tile.store(block.outputs[name], self._index(segment, start), results[name])
        for name in block.outputs_of(Extent.COLUMN):
            if segment.repeats == 1:
                column_sums[name, segment.start + segment.skip] += results[name]
                continue
            # Too many sums for registers: each thread adds to memory that only it touches.
            index = block.partial_index(self.block_index, segment, start)
            total = results[name]
            if block.tiling.tiles_per_block > 1:
                total += jnp.where(self.position == 0, 0, tile.load(block.outputs[name], index))
            tile.store(block.outputs[name], index, total)
