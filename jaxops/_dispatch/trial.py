"""The small input on which a fusion's kernel is proved: the same rows, and fewer of them."""

import functools
import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxops._base.dtypes import is_float
from jaxops._base.shapes import Shape
from jaxops._dispatch import proof
from jaxops._dispatch.backends import Choice
from jaxops._dispatch.choice import Request
from jaxops._dispatch.views import as_matrices, at_full_rank
from jaxops._formula.fusion import Fusion, Values, evaluate

ELEMENTS = 2**21  # With these, a block that persists takes several rows in turn.
_LEAST_ROWS = 5
_TILE_ELEMENTS = 1024  # Narrow rows share a tile, and rows that fill none are left to XLA.
_SIGNED = ("g", "x")  # A formula's other floats, such as weights, may have to be positive.


def is_proved(request: Request, choice: Choice, fusion: Fusion, arrays: Values) -> bool:
    """Whether the kernel that ``choice`` makes of ``fusion`` may run; see ``proof.passes``."""
    fusion, arrays = at_full_rank(fusion, arrays)
    shape = _small_shape(fusion, fusion.shape(arrays))
    types = _resized(arrays, shape)
    fusion = replace(fusion, outputs=_resized(fusion.outputs, shape))
    floats = [part.dtype for part in (*types.values(), *fusion.outputs.values()) if is_float(part)]
    dtype = min(floats, key=lambda dtype: jnp.finfo(dtype).nmant)

    def trial() -> proof.Trial:
        random = np.random.default_rng(0)
        return proof.Trial(
            functools.partial(as_matrices, fusion, choice=choice),
            functools.partial(evaluate, fusion),
            {name: _draw(random, name, type_, shape) for name, type_ in types.items()},
            # Both round only once, so in 16 bits just the GPU's approximate functions add noise.
            max(float(jnp.finfo(dtype).eps) / 8, proof.FLOAT32_NOISE),
        )

    form = tuple(types.items()), tuple(fusion.outputs.items()), tuple(fusion.constants)
    return proof.passes(request, choice, dtype, form, trial)


def _small_shape(fusion: Fusion, shape: Shape) -> Shape:
    """It does not depend on the number of rows, so one proof serves every batch size."""
    if not shape:
        return shape
    sizes, room = list(shape), ELEMENTS
    along_row = sorted({axis % len(shape) for axis in (-1, *fusion.axes)})
    for axis in reversed(along_row):
        # A kernel of an op's own is made for the exact sizes.
        sizes[axis] = shape[axis] if fusion.own_kernel else min(shape[axis], max(room, 2))
        room //= sizes[axis]
    if others := [axis for axis, size in enumerate(shape) if size > 1 and axis not in along_row]:
        rows = max(room, _TILE_ELEMENTS // sizes[-1], _LEAST_ROWS)
        *outer, inner = others
        for axis in outer:
            sizes[axis] = 2
        sizes[inner] = max(math.ceil(rows / 2 ** len(outer)), 2) | 1  # An odd count leaves a tail.
    return tuple(sizes)


def _resized(parts: Values, shape: Shape) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        name: jax.ShapeDtypeStruct(np.where(np.equal(part.shape, 1), 1, shape).tolist(), part.dtype)
        for name, part in parts.items()
    }


def _draw(
    random: np.random.Generator, name: str, type_: jax.ShapeDtypeStruct, shape: Shape
) -> np.ndarray:
    size, dtype = type_.shape, np.dtype(type_.dtype)
    if dtype == np.bool_:
        return random.random(size) < 0.75
    if not is_float(type_):  # A byte holds codes, and a wider integer is a position in the row.
        return random.integers(256 if dtype.itemsize == 1 else shape[-1], size=size).astype(dtype)
    # Odd multiples of 1/128 are exact in any float, and no quotient of two is a tie in rounding.
    values = (2 * random.integers(32, 128, size) + 1) / 128
    if size == shape:
        values *= random.choice([1, 2, 4, -1, -2, -4] if name in _SIGNED else [1, 2, 4], size)
    return np.asarray(values).astype(dtype)
