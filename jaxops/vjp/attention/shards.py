"""Under Explicit sharding, each device attends over its own examples and heads."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._base.sharding import (
    axis_names,
    broadcast_spec,
    common_spec,
    explicit_spec,
    is_explicitly_sharded,
    reshard,
)
from jaxops.vjp.attention.operands import Operands


def on_each_shard(attend: Callable[[Operands], Any], operands: Operands) -> Any:
    """``attend(operands)``, all sharded like the queries. A sharded length is gathered first."""
    arrays = {name: a for name, a in operands._asdict().items() if isinstance(a, Array)}
    sharded = [array for array in arrays.values() if is_explicitly_sharded(array)]
    if not sharded:
        return attend(operands)
    mesh = jax.typeof(sharded[0]).sharding.mesh
    batch, heads = common_spec(explicit_spec(array)[::2] for array in operands[:3])
    by_axes = {
        "query": (batch, None, heads, None),
        "key": (batch, None, heads, None),
        "value": (batch, None, heads, None),
        "bias": (batch, heads, None, None),
        "mask": (batch, heads, None, None),
    }
    with jax.sharding.use_abstract_mesh(mesh):
        # With fewer key heads than devices, each device needs a copy of the one that it reads.
        key_heads = operands.key.shape[2]
        devices = math.prod(mesh.shape[name] for name in axis_names([heads]))
        if (copies := math.lcm(key_heads, devices) // key_heads) > 1:
            spec = jax.P(*by_axes["key"])
            for name in ("key", "value"):
                arrays[name] = jnp.repeat(arrays[name], copies, 2, out_sharding=spec)
        specs = {n: broadcast_spec(by_axes.get(n, (batch,)), a.shape) for n, a in arrays.items()}
        mapped = jax.shard_map(
            lambda arrays: attend(operands._replace(**arrays)),
            in_specs=(specs,),
            out_specs=specs["query"],
            axis_names=set(mesh.explicit_axes),
        )
        out = mapped({name: reshard(array, mesh, specs[name]) for name, array in arrays.items()})
        if not is_explicitly_sharded(operands.query):
            return out
        given = explicit_spec(operands.query)
        return jax.tree.map(lambda a: reshard(a, mesh, broadcast_spec(given, a.shape)), out)
