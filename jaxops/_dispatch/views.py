"""Recasts a fusion over any shapes as one over the rows of a matrix."""

import math
from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._base.packing import Packed
from jaxops._base.shapes import Shape, sum_to_shape, with_rank
from jaxops._dispatch.backends import Choice
from jaxops._dispatch.rows import covered_shape, matrix_types, part_shapes, row_axes
from jaxops._formula.fusion import Backend, Fusion, Values, evaluate
from jaxops.pallas.kernel import launch, prepare
from jaxops.pallas.tiling import THREADS, Tiling, check_indexable


def at_full_rank(fusion: Fusion, arrays: Values) -> tuple[Fusion, dict[str, Array]]:
    """The fusion over plain arrays of one rank. Its sums stay wide, for the caller to round."""
    dtype = fusion.dtype(arrays)
    fusion, operands = _with_packing_as_axis(fusion, arrays)
    shape = fusion.shape(operands)
    outputs = {
        name: jax.ShapeDtypeStruct(
            with_rank(output.shape, len(shape)),
            output.dtype if output.shape == shape or fusion.own_kernel else dtype,
        )
        for name, output in fusion.outputs.items()
    }
    operands = {name: a.reshape(with_rank(a.shape, len(shape))) for name, a in operands.items()}
    return replace(fusion, outputs=outputs), operands


def _with_packing_as_axis(fusion: Fusion, arrays: Values) -> tuple[Fusion, dict[str, Array]]:
    """Split the last axis into bytes and the codes in each, so that a byte simply broadcasts.

    Codes that do not line up with the other arrays in that way are unpacked by XLA instead.
    """
    shape = fusion.shape(arrays)
    for name, packed in arrays.items():
        if not isinstance(packed, Packed) or packed.per_byte == 1 or fusion.axes:
            continue
        is_aligned = packed.shape[-1] == shape[-1] and shape[-1] % packed.per_byte == 0
        if is_aligned and not packed.across_rows:
            return _split_last_axis(fusion, arrays, name, packed)
    return fusion, {n: a.unpack() if isinstance(a, Packed) else a for n, a in arrays.items()}


def _split_last_axis(
    fusion: Fusion, arrays: Values, name: str, packed: Packed
) -> tuple[Fusion, dict[str, Array]]:
    extract = replace(packed, data=None).extract  # type: ignore[arg-type]

    def split(shape: Shape) -> Shape:
        if shape[-1:] in ((), (1,)):
            return (*shape, 1)
        return (*shape[:-1], shape[-1] // packed.per_byte, packed.per_byte)

    def formula(backend: Backend, **values: Array) -> Mapping[str, Array]:
        codes = extract(values[name].astype(jnp.int32), backend.index)
        return fusion.formula(backend, **values | {name: codes})

    operands = {n: a.reshape(split(a.shape)) for n, a in arrays.items() if n != name}
    outputs = {n: output.update(shape=split(output.shape)) for n, output in fusion.outputs.items()}
    return replace(fusion, formula=formula, outputs=outputs, axes=(-1,)), operands | {
        name: packed.data[..., None]
    }


def as_matrices(fusion: Fusion, arrays: Values, choice: Choice) -> dict[str, Array]:
    """Run ``fusion``, whose arrays all have the same rank, with each as a matrix or a vector."""
    if fusion.own_kernel:
        return fusion.own_kernel(fusion, arrays, choice.config, choice.interpret)
    shape = fusion.shape(arrays)
    rank, axes = len(shape), sorted(axis % len(shape) for axis in fusion.axes)
    if axes != list(range(rank - len(axes), rank)):
        return _transposed(fusion, arrays, [a for a in range(rank) if a not in axes] + axes, choice)
    parts = part_shapes(fusion, arrays)
    if not axes and all(math.prod(part) in (1, math.prod(shape)) for part in parts):
        return _flat(fusion, arrays, choice)
    split = row_axes(fusion, shape, parts)
    of_matrices, types = matrix_types(fusion, arrays)
    operands = {
        n: jnp.broadcast_to(a, covered_shape(shape, a.shape, split)).reshape(types[n].shape)
        for n, a in arrays.items()
    }
    results = _by_rows(replace(of_matrices, axes=(-1,)), operands, choice)
    return {
        name: sum_to_shape(results[name].reshape(covered_shape(shape, o.shape, split)), o.shape)
        for name, o in fusion.outputs.items()
    }


def _transposed(
    fusion: Fusion, arrays: Mapping[str, Array], order: list[int], choice: Choice
) -> dict[str, Array]:
    outputs = {
        n: o.update(shape=tuple(o.shape[a] for a in order)) for n, o in fusion.outputs.items()
    }
    moved = replace(fusion, outputs=outputs, axes=tuple(range(-len(fusion.axes), 0)))
    results = as_matrices(moved, {name: a.transpose(order) for name, a in arrays.items()}, choice)
    inverse = [order.index(axis) for axis in range(len(order))]
    return {name: result.transpose(inverse) for name, result in results.items()}


def _flat(fusion: Fusion, arrays: Mapping[str, Array], choice: Choice) -> dict[str, Array]:
    """Whole arrays and scalars only: any run of elements can be a row."""
    size = math.prod(fusion.shape(arrays))
    width = min(choice.config.block_elements, 2 ** (size.bit_length() - 1))
    if width < THREADS:
        return evaluate(fusion, arrays)
    # Offsets into one axis are 32-bit, so a larger array has to keep two.
    ragged = size % width != 0 and size < 2**31
    if not ragged and size % width:
        width = max(math.gcd(size, width), next(n for n in reversed(fusion.shape(arrays)) if n > 1))
    whole = (size, 1) if ragged else (size // width, width)

    def matrix(part: Array | jax.ShapeDtypeStruct) -> Shape:
        return whole if part.size == size else (1, 1)

    outputs = {name: output.update(shape=matrix(output)) for name, output in fusion.outputs.items()}
    operands = {name: array.reshape(matrix(array)) for name, array in arrays.items()}
    flat = replace(fusion, outputs=outputs, axes=(-1,))
    results = _by_rows(flat, operands, choice, Tiling.flat(size, width) if ragged else None)
    return {name: results[name].reshape(output.shape) for name, output in fusion.outputs.items()}


def _by_rows(
    fusion: Fusion, arrays: Mapping[str, Array], choice: Choice, tiling: Tiling | None = None
) -> dict[str, Array]:
    """Whole blocks of rows in the kernel, and the few rows left over in XLA, written in place."""
    if choice.backend == "triton":  # It masks what is left over.
        from jaxops._triton.launch import launch as launch_triton

        check_indexable(*fusion.shape(arrays))
        return launch_triton(fusion, arrays, choice.config, choice.interpret)
    program = prepare(fusion, arrays, choice.config, tiling)
    rows, done = fusion.shape(arrays)[0], program.tiling.covered_rows
    if done == 0:
        return evaluate(fusion, arrays)
    results = launch(fusion, arrays, program, choice.interpret)
    if done == rows:
        return results
    # XLA would try to fuse the update below into the kernel's call, and fail to compile.
    results = jax.lax.optimization_barrier(results)
    outputs = {
        name: output.update(shape=(min(output.shape[0], rows - done), output.shape[1]))
        for name, output in fusion.outputs.items()
    }
    rest = {name: array[done:] if len(array) > 1 else array for name, array in arrays.items()}
    return {
        name: jax.lax.dynamic_update_slice(results[name], tail, (done, 0))
        if len(results[name]) > 1
        else results[name] + tail
        for name, tail in evaluate(replace(fusion, outputs=outputs), rest).items()
    }
