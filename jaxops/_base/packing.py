"""Small unsigned codes, stored several to a byte."""

import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.shapes import Shape
from jaxops._base.sharding import axis_names, explicit_spec, mesh_of


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Packed:
    """Codes packed along the last axis, so that the batch axes keep their size and sharding.

    The first code of each byte is in its lowest bits. With ``across_rows``, a byte instead holds
    one column of neighbouring rows.
    """

    data: Array
    shape: Shape = field(metadata={"static": True})
    per_byte: int = field(metadata={"static": True})
    boolean: bool = field(metadata={"static": True})
    across_rows: bool = field(default=False, metadata={"static": True})

    def extract(self, data: Array, position: Array | np.ndarray) -> Array:
        """The code at ``position`` within each byte of ``data``."""
        bits = 8 // self.per_byte
        code = (data >> (position * bits)) & (2**bits - 1)
        return code != 0 if self.boolean else code

    def unpack(self) -> Array:
        if self.per_byte == 1:
            return self.data
        if self.across_rows:
            codes = self.extract(self.data[..., None, :].astype(jnp.uint32), _rows(self.per_byte))
            return codes.astype(bool if self.boolean else jnp.uint8).reshape(self.shape)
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


def pack_for_cpu(codes: Array, bits: int) -> Packed:
    """``pack``, across rows if it can: a CPU joins whole vectors faster than the lanes of one.

    No kernel reads that layout.
    """
    per_byte = 8 // bits
    if per_byte < 2 or not _can_regroup_rows(codes, per_byte):
        return pack(codes, bits)
    *batch, rows, width = codes.shape
    grouped = codes.astype(jnp.uint32).reshape(*batch, rows // per_byte, per_byte, width)
    data = (grouped << (_rows(per_byte) * bits)).sum(-2, dtype=jnp.uint32).astype(jnp.uint8)
    return Packed(data, codes.shape, per_byte, codes.dtype == jnp.bool_, across_rows=True)


def _can_regroup_rows(codes: Array, per_byte: int) -> bool:
    """No byte may span two shards, and ``jit`` may shard an array whose type names no mesh."""
    if codes.ndim < 2 or any(map(jax.export.is_symbolic_dim, codes.shape)) or codes.size == 0:
        return False
    return mesh_of([codes]).size <= 1 and codes.shape[-2] % (per_byte * jax.device_count()) == 0


def _rows(per_byte: int) -> np.ndarray:
    """Each row's position in its byte. A CPU shifts vectors of 32-bit integers, not of bytes."""
    return np.arange(per_byte, dtype=np.uint32)[:, None]


def _can_regroup_last_axis(codes: Array, per_byte: int) -> bool:
    if codes.ndim == 0 or jax.export.is_symbolic_dim(codes.shape[-1]) or codes.size == 0:
        return False
    mesh = jax.typeof(codes).sharding.mesh
    shards = math.prod(mesh.shape[name] for name in axis_names(explicit_spec(codes)[-1:]))
    return shards == 1 or codes.shape[-1] % (shards * per_byte) == 0
