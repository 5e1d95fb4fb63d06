"""Writes the Triton kernel for a fusion over the rows of a matrix.

A row that fits in registers is loaded once. A wider one is streamed, once for each round of
reductions and once more for the results. Sums down a column are left as one partial sum per
program, so no atomics are needed.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxops._base.dtypes import is_float
from jaxops._base.shapes import Shape
from jaxops._formula.fusion import Fusion, Values
from jaxops._formula.graph import Node, derived, trace
from jaxops._formula.passes import schedule
from jaxops._triton.config import Config
from jaxops._triton.expressions import expression


class Kernel(NamedTuple):
    source: str  # defines ``kernel``, of a pointer for each array and then for each output
    outputs: dict[str, jax.ShapeDtypeStruct]  # still to be summed to the fusion's outputs
    programs: int
    warps: int


class _Writer:
    def __init__(self, arrays: Values, shape: Shape, sums_columns: bool, config: Config) -> None:
        self.arrays, (self.height, self.width) = arrays, shape
        self.streams = self.width > config.widest_held_row
        together = config.rows_per_partial_sum if sums_columns else 1
        self.columns = (
            config.tile_elements // together if self.streams else 1 << (self.width - 1).bit_length()
        )
        self.rows = max(config.tile_elements // self.columns, 1)
        self.steps = max(together // self.rows, 1)
        self.tile = f"({self.rows}, {self.columns})"
        self.lines: list[str] = []
        self.depth, self.fresh = 1, (f"v{number}" for number in itertools.count())
        self.names: dict[Node, str] = {}

    def write(self, *lines: str) -> None:
        self.lines += ["    " * self.depth + line for line in lines]

    def assign(self, code: str) -> str:
        self.write(f"{(name := next(self.fresh))} = {code}")
        return name

    @contextlib.contextmanager
    def loop(self, header: str) -> Iterator[None]:
        self.write(header)
        self.depth, outside = self.depth + 1, dict(self.names)
        yield
        self.depth, self.names = self.depth - 1, outside

    @contextlib.contextmanager
    def along_the_row(self) -> Iterator[None]:
        header = f"for start in range(0, {self.width}, {self.columns}):"
        with self.loop(header) if self.streams else contextlib.nullcontext():
            if self.streams:
                self.write("column = start + lane")
            self.write(f"inside = (row < {self.height}) & (column < {self.width})")
            yield

    def address(self, pointer: str, shape: Shape) -> tuple[str, str]:
        """Where an array's part of the tile lies, and the mask for what exists of it."""
        row = f"row * {shape[1]}" if shape[0] > 1 else "origin"
        column, tests = " + column" * (shape[1] > 1), []
        tests += [f"(row < {self.height})"] * (shape[0] > 1)
        tests += [f"(column < {self.width})"] * (shape[1] > 1)
        return f"{pointer} + {row}{column}", " & ".join(tests) or "None"

    def value(self, node: Node) -> str:
        if node not in self.names:
            if node.kind == "load":
                array = self.arrays[node.value]
                place, mask = self.address(f"in_{node.value}", array.shape)
                convert = ".to(tl.float32)" * is_float(array) + " != 0" * (array.dtype == bool)
                code = f"tl.load({place}, {mask}){convert}"
            else:
                code = expression(node, [*map(self.value, node.operands)])
            self.names[node] = self.assign(code)
        return self.names[node]

    def reduce(self, nodes: tuple[Node, ...]) -> None:
        starts = ["0.0" if node.kind == "row_sum" else 'float("-inf")' for node in nodes]
        totals = [self.assign(f"tl.full({self.tile}, {start}, tl.float32)") for start in starts]
        with self.along_the_row():
            for node, start, total in zip(nodes, starts, totals, strict=True):
                term = f"tl.where(inside, {self.value(node.operands[0])}, {start})"
                larger = f"tl.maximum({total}, {term}, propagate_nan=tl.PropagateNan.ALL)"
                self.write(f"{total} = {f'{total} + {term}' if node.kind == 'row_sum' else larger}")
        for node, total in zip(nodes, totals, strict=True):
            code = f"tl.{node.kind.removeprefix('row_')}({total}, 1, keep_dims=True)"
            if node.kind == "row_max":  # which would skip a NaN
                code += f" + tl.sum(tl.where({total} != {total}, {total}, 0.0), 1, keep_dims=True)"
            self.names[node] = self.assign(code)

    def store(self, name: str, node: Node, shape: Shape) -> None:
        """Unlike a load, a store to a single row must not be broadcast."""
        place = f"out_{name} + row * {shape[1]}" + " + column" * (shape[1] > 1)
        mask = "inside" if shape[1] > 1 else f"row < {self.height}"
        self.write(f"tl.store({place}, {self.value(node)}, {mask})")

    def store_partial_sum(self, name: str, code: str) -> None:
        place = f"out_{name} + program * {self.width} + column"
        self.write(f"tl.store({place}, {code}, column < {self.width})")


def generate(fusion: Fusion, arrays: Values, config: Config) -> Kernel:
    height, width = shape = fusion.shape(arrays)
    with jax.enable_x64(False):  # Neither the interpreter nor the GPU has a use for 64 bits.
        terms, outputs = trace(fusion, arrays), dict(fusion.outputs)
    whole = [name for name, output in outputs.items() if output.shape == shape]
    by_row = {
        n: derived("row_sum", terms[n].dtype, [terms[n]])
        for n, o in outputs.items()
        if n not in whole and o.shape[1] == 1
    }
    by_column = [name for name in outputs if name not in whole and name not in by_row]
    kernel = _Writer(arrays, shape, bool(by_column), config)
    programs = -(-height // (kernel.rows * kernel.steps))

    kernel.write(
        "program = tl.program_id(0).to(tl.int64)",  # and so is every offset made from a row
        "origin = tl.full((1, 1), 0, tl.int64)",
        f"lane = tl.arange(0, {kernel.columns})[None, :]",
        *["column = lane"] * (not kernel.streams),
    )
    held = [] if kernel.streams else by_column
    kernel.write(
        *(f"sum_{name} = tl.full((1, {kernel.columns}), 0.0, tl.float32)" for name in held)
    )
    with kernel.loop(f"for step in range({kernel.steps}):"):
        first = f"(program * {kernel.steps} + step) * {kernel.rows}"
        kernel.write(f"row = {first} + tl.arange(0, {kernel.rows})[:, None]")
        for trip in schedule([*(terms | by_row).values()], {}, online=False):
            kernel.reduce(trip.reductions)
        for name, node in by_row.items():
            kernel.store(name, node, (height, 1))
        with kernel.along_the_row():
            for name in whole:
                kernel.store(name, terms[name], shape)
            for name in by_column:
                down = (
                    f"tl.sum(tl.where(inside, {kernel.value(terms[name])}, 0.0), 0, keep_dims=True)"
                )
                if name in held:
                    kernel.write(f"sum_{name} += {down}")
                else:
                    kernel.store_partial_sum(name, down)
    for name in held:
        kernel.store_partial_sum(name, f"sum_{name}")

    outputs |= dict.fromkeys(by_row, jax.ShapeDtypeStruct((height, 1), jnp.float32))
    outputs |= dict.fromkeys(by_column, jax.ShapeDtypeStruct((programs, width), jnp.float32))
    pointers = [*(f"in_{name}" for name in arrays), *(f"out_{name}" for name in outputs)]
    source = "\n".join([f"def kernel({', '.join(pointers)}):", *kernel.lines, ""])
    return Kernel(source, outputs, programs, warps=kernel.rows * kernel.columns // 512)
