"""Small unsigned codes, stored several to a byte."""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.shapes import Shape
from jaxops._base.sharding import axis_names, explicit_spec


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Codes packed along the last axis, so that the batch axes keep their size and sharding.

    The first code of each byte is in its lowest bits.
    """

    data: Array
    shape: Shape = field(metadata={"static": True})
    per_byte: int = field(metadata={"static": True})
    boolean: bool = field(metadata={"static": True})

    def extract(self, data: Array, position: Array | np.ndarray) -> Array:
        """The code at ``position`` within each byte of ``data``."""
        bits = 8 // self.per_byte
        code = (data >> (position * bits)) & (2**bits - 1)
        return code != 0 if self.boolean else code

    def unpack(self) -> Array:
        if self.per_byte == 1:
            return self.data
        codes = self.extract(self.data[..., None], np.arange(self.per_byte, dtype=np.uint8))
        codes = codes.reshape(*self.shape[:-1], self.data.shape[-1] * self.per_byte)
        return codes if codes.shape == self.shape else codes[..., : self.shape[-1]]


def bits_for(count: int) -> int:
    """The narrowest supported width that tells ``count`` codes apart."""
    return next(bits for bits in (1, 2, 4, 8, 16, 32) if count <= 2**bits)


def code_dtype(bits: int) -> np.dtype:
    return np.dtype(f"uint{max(bits, 8)}")


def pack(codes: Array, bits: int) -> Packed:
    """Pack booleans, or integers below ``2**bits``."""
    boolean = codes.dtype == jnp.bool_
    per_byte = max(8 // bits, 1)
    if per_byte == 1 or not _can_regroup_last_axis(codes, per_byte):
        return Packed(codes if boolean else codes.astype(code_dtype(bits)), codes.shape, 1, boolean)
    grouped = codes.astype(jnp.uint8)
    if padding := -codes.shape[-1] % per_byte:
        grouped = lax.pad(grouped, np.uint8(0), [(0, 0, 0)] * (codes.ndim - 1) + [(0, padding, 0)])
    grouped = grouped.reshape(*codes.shape[:-1], grouped.shape[-1] // per_byte, per_byte)
    shifts = np.arange(per_byte, dtype=np.uint8) * bits
    return Packed((grouped << shifts).sum(-1, dtype=jnp.uint8), codes.shape, per_byte, boolean)


def _can_regroup_last_axis(codes: Array, per_byte: int) -> bool:
    if codes.ndim == 0 or jax.export.is_symbolic_dim(codes.shape[-1]) or codes.size == 0:
        return False
    mesh = jax.typeof(codes).sharding.mesh
    shards = math.prod(mesh.shape[name] for name in axis_names(explicit_spec(codes)[-1:]))
    return shards == 1 or codes.shape[-1] % (shards * per_byte) == 0
