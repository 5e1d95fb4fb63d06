"""What an array's type says about its sharding."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
from jax import Array

Spec = tuple[Any, ...]


def explicit_spec(array: Any) -> Spec:
    """Per axis, the Explicit mesh axes that an array or its type is sharded over, or None."""
    aval = array if isinstance(array, jax.core.ShapedArray) else jax.typeof(array)
    spec = tuple(aval.sharding.spec)
    return spec + (None,) * (aval.ndim - len(spec))


def is_explicitly_sharded(array: Any) -> bool:
    return any(axes is not None for axes in explicit_spec(array))


def axis_names(entries: Iterable[Any]) -> tuple[Any, ...]:
    """The mesh axes named by some entries of a partition spec."""
    groups = (entry if isinstance(entry, tuple) else (entry,) for entry in entries)
    return tuple(name for group in groups for name in group if name is not None)


def free_entry(entry: Any, others: Iterable[Any]) -> Any:
    """``entry`` of a partition spec, or None if ``others`` already use one of its mesh axes."""
    return entry if set(axis_names([entry])).isdisjoint(axis_names(others)) else None


def common_spec(specs: Iterable[Spec]) -> Spec:
    """Per axis, the first sharding that one of ``specs`` has, using each mesh axis only once."""
    common: list[Any] = []
    for spec in specs:
        common = common or [None] * len(spec)
        for axis, entry in enumerate(spec):
            common[axis] = common[axis] or free_entry(entry, common)
    return tuple(common)


def broadcast_spec(spec: Spec, shape: tuple[int, ...]) -> jax.P:
    """The part of ``spec`` that applies to an operand that broadcasts from ``shape``."""
    trailing = spec[len(spec) - len(shape) :]
    return jax.P(*(None if n == 1 else entry for entry, n in zip(trailing, shape, strict=True)))


def reshard(array: Array, mesh: Any, spec: jax.P) -> Array:
    same = explicit_spec(array) == tuple(spec)
    return array if same else jax.reshard(array, jax.NamedSharding(mesh, spec))


def shard_alike(values: Mapping[str, Any]) -> dict[str, Any]:
    """Give arrays that broadcast together one Explicit sharding, which a select insists on.

    Where they disagree, the array with the most axes wins, and among those the first.
    """
    arrays = {name: v for name, v in values.items() if isinstance(v, Array) and v.ndim}
    sharded = sorted(filter(is_explicitly_sharded, arrays.values()), key=lambda a: -a.ndim)
    if not sharded:
        return dict(values)
    rank, mesh = max(a.ndim for a in arrays.values()), jax.typeof(sharded[0]).sharding.mesh
    spec = common_spec((None,) * (rank - a.ndim) + explicit_spec(a) for a in sharded)
    return {
        **values,
        **{n: reshard(a, mesh, broadcast_spec(spec, a.shape)) for n, a in arrays.items()},
    }


def mesh_of(arrays: Iterable[Any]) -> Any:
    """The mesh in scope, or else the one that an array lies on. It may be empty."""
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def is_partitioned(mesh: Any) -> bool:
    """Whether XLA splits a program among devices, and so adds communication of its own."""
    return any(size > 1 for name, size in mesh.shape.items() if name not in mesh.manual_axes)


def varying_axes(arrays: Iterable[Any]) -> frozenset[Any]:
    """The ``shard_map`` axes along which any of ``arrays`` differs between devices."""
    return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in arrays))


def vary_over(array: Array, axes: frozenset[Any]) -> Array:
    missing = tuple(sorted(axes - varying_axes([array]), key=str))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


def with_auto_sharding(function: Callable[..., Any], *args: Any, out_specs: Any) -> Any:
    """Call ``function``, leaving its intermediate shardings to XLA even on an Explicit mesh.

    JAX will not infer the sharding of a contraction over a sharded axis, and every kernel
    gradient is one.
    """
    sharded = [array for array in jax.tree.leaves(args) if is_explicitly_sharded(array)]
    if not sharded:
        return function(*args)
    mesh = jax.typeof(sharded[0]).sharding.mesh
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(
            function, axes=mesh.explicit_axes, out_sharding=out_specs
        )
        return automatic(*args)
