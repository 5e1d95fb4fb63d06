"""Plans and launches the kernel template: a fusion over the rows of a matrix."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax import Array

from jaxops._base import compat
from jaxops._base.dtypes import is_float
from jaxops._formula.fusion import Fusion, Values
from jaxops._formula.graph import REDUCTIONS, ancestors, derived, trace
from jaxops._formula.passes import schedule
from jaxops.pallas.arithmetic import Arithmetic, can_approximate
from jaxops.pallas.block import GRID, Block, Program
from jaxops.pallas.buffers import Extent, allocate, extent, finish, stored, work_of
from jaxops.pallas.config import Config
from jaxops.pallas.tiles import Tile
from jaxops.pallas.tiling import THREADS, Home, Tiling, Work, plan

_L2_BYTES = 50 * 2**20  # This is an H100's.


def call_kernel(
    body: Callable[..., None],
    outputs: Any,
    blocks: int,
    interpret: bool,
    scratch: Any = (),
    **compiler_params: bool,
) -> Callable[..., Any]:
    plgpu = compat.mosaic()
    return plgpu.kernel(
        body,
        out_type=outputs,
        scratch_types=[plgpu.SMEM(shape, dtype) for shape, dtype in scratch],
        grid=(blocks,),
        grid_names=(GRID,),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, **compiler_params
        ),
        interpret=compat.interpreter() if interpret else None,
    )


def prepare(fusion: Fusion, arrays: Values, config: Config, tiling: Tiling | None) -> Program:
    """The passes of a fusion of matrices, and their tiling unless one is given."""
    shape, terms = fusion.shape(arrays), trace(fusion, arrays)
    inputs = {name: extent(array, shape) for name, array in arrays.items()}
    outputs = {name: extent(output, shape) for name, output in fusion.outputs.items()}
    writes = {n: term for n, term in terms.items() if outputs[n] in (Extent.WHOLE, Extent.COLUMN)}
    per_row = {
        name: term if name in fusion.row_values else derived("row_sum", term.dtype, [term])
        for name, term in terms.items()
        if name not in writes
    }
    nodes = ancestors([*per_row.values(), *writes.values()])
    passes = schedule([*per_row.values()], writes, online=True)
    work = work_of(fusion, arrays)._replace(
        reduces_rows=any(node.kind in REDUCTIONS for node in nodes), revisits=len(passes) > 1
    )
    tiling = tiling or plan(work, config)
    if tiling.chunks_in(Home.REGISTERS):
        passes = schedule([*per_row.values()], writes, online=False)
    return Program(tiling, nodes, passes, per_row, inputs, outputs)


def launch(
    fusion: Fusion, arrays: Mapping[str, Array], program: Program, interpret: bool
) -> dict[str, Array]:
    """Run a fusion of matrices over the rows that fill tiles; later rows are left unwritten."""
    tiling, dtype = program.tiling, fusion.dtype(arrays)
    operands = {name: stored(array, program.inputs[name], tiling) for name, array in arrays.items()}
    scratch = {
        name: ((tiling.chunks_in(Home.SHARED) * tiling.chunk,), operands[name].dtype)
        for name in program.staged()
    }
    # An error of 1e-6 vanishes beside that of 16 bits, and float32 leaves time for exact functions.
    approximate = _is_narrow(fusion, arrays) and can_approximate(program.nodes)
    arithmetic = Arithmetic(Tile(tiling, interpret), approximate)

    def jaxops_kernel(*refs: Any) -> None:
        remaining = iter(refs)
        named = [{name: next(remaining) for name in n} for n in (arrays, fusion.outputs, scratch)]
        Block(program, arithmetic, *named).run()

    reads_its_writes = bool(scratch) or (tiling.groups > 0 and not tiling.prefetches)
    kernel = call_kernel(
        jaxops_kernel,
        [allocate(o, program.outputs[name], dtype, tiling) for name, o in fusion.outputs.items()],
        tiling.blocks,
        interpret,
        scratch.values(),
        approx_math=approximate,
        unsafe_no_auto_barriers=not reads_its_writes,
    )
    # A profile, or a count of bytes in the HLO, cannot otherwise see inside the kernel.
    with jax.named_scope(f"rereads_{_reread_bytes(program, work_of(fusion, arrays))}"):
        buffers = kernel(*operands.values())
    return {
        name: finish(output, program.outputs[name], buffer, tiling)
        for (name, output), buffer in zip(fusion.outputs.items(), buffers, strict=True)
    }


def _is_narrow(fusion: Fusion, arrays: Values) -> bool:
    """Whether it reads a 16-bit matrix, and writes no wider one."""
    shape = fusion.shape(arrays)
    inputs, outputs = (
        [part.dtype.itemsize for part in parts.values() if part.shape == shape and is_float(part)]
        for parts in (arrays, fusion.outputs)
    )
    return 2 in inputs and set(outputs) <= {2}


def _reread_bytes(program: Program, work: Work) -> int:
    """What later passes and tiles find neither on the SM nor in the L2 cache."""
    tiling = program.tiling
    far = (
        tiling.chunks_in(Home.GLOBAL) * tiling.chunk * sum(work.inputs) * (len(program.passes) > 1)
    )
    sums = 0 if tiling.prefetches else 4 * tiling.span * work.column_sums
    # With their shared memory full, three blocks share each SM of an H100.
    resident_rows = min(tiling.blocks, 3 * Config().cores) * THREADS // tiling.threads_per_row
    if resident_rows * (far + sums) <= _L2_BYTES:
        return 0
    return ((len(program.passes) - 1) * far + 2 * sums) * tiling.covered_rows
