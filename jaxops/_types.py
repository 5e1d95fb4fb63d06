"""What an array's type says: its precision, its shape under broadcasting, its sharding."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Shape = tuple[int, ...]


def is_float(value: Any) -> bool:
    return isinstance(value, float) or (
        hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.floating)
    )


def float_dtype(dtype: Any) -> np.dtype:
    """The float dtype that ``jax.numpy`` gives a function such as ``sin`` of ``dtype``."""
    if jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(dtype)
    return np.dtype(np.float64 if np.dtype(dtype).itemsize == 8 else np.float32)


def compute_dtype(*dtypes: Any) -> np.dtype:
    """The dtype to do arithmetic in: float32, or float64 if any of ``dtypes`` asks for it."""
    wide = any(float_dtype(dtype) == np.float64 for dtype in dtypes)
    return np.dtype(np.float64 if wide else np.float32)


def cast(value: Any, dtype: Any) -> Array:
    """``astype`` that leaves a weak type weak wherever the dtype allows it."""
    array = jnp.asarray(value)
    if jax.typeof(array).weak_type and not is_float(array) and jnp.issubdtype(dtype, jnp.floating):
        array = array * 1.0
    return array if array.dtype == dtype else array.astype(dtype)


def widen(array: Array) -> Array:
    return cast(array, compute_dtype(array.dtype))


def add_bias(out: Array, bias: Array) -> Array:
    """``out + bias``, written so that JAX's own gradient of the bias sums in float32."""
    return cast(widen(out) + widen(bias), out.dtype) if is_float(out) else out + bias


def with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + tuple(shape)


def sum_to_shape(array: Array, shape: Shape, total: Callable[..., Array] = jnp.sum) -> Array:
    """The transpose of broadcasting from ``shape``."""
    aligned = with_rank(shape, array.ndim)
    axes = tuple(axis for axis, size in enumerate(aligned) if size != array.shape[axis])
    return (total(array, axes) if axes else array).reshape(shape)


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
