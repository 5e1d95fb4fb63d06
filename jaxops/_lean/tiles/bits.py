"""A tile of random bits, equal to that part of the whole draw.

With partitionable Threefry an element's bits are the hash of the key and its 64-bit flat index.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry2x32_p

from jaxops._base.shapes import Shape

Wide = tuple[Array, Array]  # These are the high and the low 32 bits of a number.


def random_bits(keys: Array, whole: Shape, positions: Sequence[Array], dtype: np.dtype) -> Array:
    """Of a draw of shape ``whole`` from each key, the elements at ``positions`` along each axis."""
    shape = (*keys.shape, *map(len, positions))
    high, low = _flat_index(whole, positions)
    words = jnp.unstack(jax.random.key_data(keys), axis=-1)
    key = (lax.broadcast_in_dim(word, shape, range(keys.ndim)) for word in words)
    first, second = threefry2x32_p.bind(*key, *(jnp.broadcast_to(i, shape) for i in (high, low)))
    if dtype.itemsize == 8:
        return first.astype(dtype) << np.uint64(32) | second.astype(dtype)
    return (first ^ second).astype(dtype)


def _flat_index(whole: Shape, positions: Sequence[Array]) -> Wide:
    grids = jnp.meshgrid(*(p.astype(jnp.uint32) for p in positions), indexing="ij", sparse=True)
    pairs = [(grid, math.prod(whole[axis + 1 :])) for axis, grid in enumerate(grids)]
    if math.prod(whole) < 2**32:
        low = functools.reduce(jnp.add, (grid * np.uint32(stride) for grid, stride in pairs))
        return jnp.zeros((), jnp.uint32), low
    return functools.reduce(_sum, (_product(*pair) for pair in pairs))


def _product(small: Array, factor: int) -> Wide:
    """By shifts and sums, as JAX has 64-bit integers only if the user enables them."""
    zero = jnp.zeros_like(small)
    terms = (
        (small >> (32 - bit) if bit else zero, small << bit)
        if bit < 32
        else (small << (bit - 32), zero)
        for bit in range(factor.bit_length())
        if factor >> bit & 1
    )
    return functools.reduce(_sum, terms)


def _sum(first: Wide, second: Wide) -> Wide:
    low = first[1] + second[1]
    return first[0] + second[0] + (low < first[1]).astype(jnp.uint32), low
