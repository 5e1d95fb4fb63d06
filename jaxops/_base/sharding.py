"""What an array's type says about its sharding."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import Array


def explicit_spec(array: Any) -> tuple[Any, ...]:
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
