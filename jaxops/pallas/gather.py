"""Max-pool's own kernel, which sends each window's value to the tap that its code names.

A block writes one input position, for some examples and all channels. The geometry is then a
matter of scalars, and each load is a tile of whole channel vectors.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.windows import Geometry, WindowAxis
from jaxops._formula.fusion import Fusion, evaluate
from jaxops.pallas.block import GRID, divide
from jaxops.pallas.config import Config
from jaxops.pallas.kernel import call_kernel
from jaxops.pallas.tiles import Tile
from jaxops.pallas.tiling import Tiling, Work, check_indexable, plan

_UNROLL_LIMIT = 9


def gather_windows(
    geometry: Geometry, fusion: Fusion, arrays: Mapping[str, Array], config: Config, interpret: bool
) -> dict[str, Array]:
    """From ``g`` and ``codes`` of shape ``(..., windows, 1, C)`` to ``(..., 1, positions, C)``."""
    ((name, output),) = fusion.outputs.items()
    *batch, _, positions, channels = output.shape
    rows, windows = math.prod(batch), arrays["g"].shape[-3]
    g, codes = (
        jnp.broadcast_to(arrays[key], (*batch, windows, 1, channels)).reshape(
            rows, windows, channels
        )
        for key in ("g", "codes")
    )
    tiling = plan(Work(rows, channels, output.dtype.itemsize), config)
    if (done := tiling.covered_rows) == 0:
        return evaluate(fusion, arrays)
    check_indexable(tiling.blocks * positions, windows)
    dtype = fusion.dtype(arrays)

    def jaxops_kernel(g_ref: Any, codes_ref: Any, out_ref: Any) -> None:
        _block(geometry, tiling, dtype, interpret, positions, g_ref, codes_ref, out_ref)

    shape = jax.ShapeDtypeStruct((rows, positions, channels), output.dtype)
    (result,) = call_kernel(jaxops_kernel, [shape], tiling.blocks * positions, interpret)(g, codes)
    if done < rows:
        rest = replace(
            fusion, outputs={name: output.update(shape=(rows - done, 1, positions, channels))}
        )
        tail = evaluate(rest, {"g": g[done:, :, None], "codes": codes[done:, :, None]})[name]
        result = lax.dynamic_update_slice(
            lax.optimization_barrier(result), tail[:, 0], (done, 0, 0)
        )
    return {name: result.reshape(output.shape)}


def _block(
    geometry: Geometry,
    tiling: Tiling,
    dtype: Any,
    interpret: bool,
    positions: int,
    g_ref: Any,
    codes_ref: Any,
    out_ref: Any,
) -> None:
    number, position = divide(lax.axis_index(GRID), positions)
    rows = number if tiling.tile_rows == 1 else jax.ds(number * tiling.tile_rows, tiling.tile_rows)
    count = math.prod(map(_candidates, geometry))

    tile = Tile(tiling, interpret)

    def write(chunk: Array, _: None) -> None:
        # The last chunk may overlap the one before, and then stores some values again.
        columns = jax.ds(
            jnp.minimum(chunk * tiling.chunk, tiling.width - tiling.chunk), tiling.chunk
        )

        def add(candidate: Any, total: Array) -> Array:
            window, tap = _covering(geometry, position, jnp.int32(candidate))
            index = (rows, window, columns)
            won = tile.load(codes_ref, index).astype(jnp.int32) == tile.spread(tap)
            return total + jnp.where(won, tile.load(g_ref, index).astype(dtype), 0)

        total = tile.spread(jnp.zeros((), dtype))
        total = lax.fori_loop(0, count, add, total, unroll=count <= _UNROLL_LIMIT)
        tile.store(out_ref, (rows, position, columns), total)

    lax.fori_loop(jnp.int32(0), jnp.int32(tiling.chunks), write, None)


def _candidates(side: WindowAxis) -> int:
    """How many taps along an axis may land on one position."""
    return -(-side.window // side.stride) if side.dilation == 1 else side.window


def _covering(geometry: Geometry, position: Array, candidate: Array) -> tuple[Array, Array]:
    """A window, and its tap that lies on ``position``; the tap is -1 if there is none."""
    window, tap, is_tap = jnp.int32(0), jnp.int32(0), jnp.bool_(True)
    windows = taps = 1
    for side in reversed(geometry):
        position, coordinate = divide(position, side.size)
        candidate, along = divide(candidate, _candidates(side))
        padded = coordinate + side.before
        if side.dilation == 1:
            along = along * side.stride + divide(padded, side.stride)[1]
        origin = padded - along * side.dilation
        step, offset = divide(jnp.maximum(origin, 0), side.stride)
        is_tap &= (origin >= 0) & (offset == 0) & (step < side.outputs) & (along < side.window)
        window += jnp.minimum(step, side.outputs - 1) * windows
        tap += along * taps
        windows, taps = windows * side.outputs, taps * side.window
    return window, jnp.where(is_tap, tap, jnp.int32(-1))
