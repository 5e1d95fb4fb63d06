"""Errors that name the op, the argument, the value received and what is accepted."""

import operator
import reprlib
from collections.abc import Callable
from typing import Any, NoReturn, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops._base.compat import is_concrete_array
from jaxops._base.shapes import Shape


def reject(
    op: str, argument: str, accepted: str, got: object, error: type[Exception] = ValueError
) -> NoReturn:
    raise error(f"jaxops.{op}: {argument} must be {accepted}; got {got}")


def is_number(value: object) -> bool:
    """Whether ``value`` is a weakly typed Python number; NumPy's scalars are not."""
    return type(value) is float or type(value) is int


def is_plain(value: object) -> bool:
    """This is asked first, as isinstance on JAX's abstract classes would slow an eager call."""
    return is_concrete_array(value) or is_number(value)


# On Python 3.11, isinstance does not find a tracer in the union itself.
_ARRAY_LIKE = get_args(ArrayLike)


def unwrapped(value: Any) -> Any:
    """What an object such as an ``nnx.Param`` stands for, or else the value itself."""
    convert = getattr(value, "__jax_array__", None)
    return value if convert is None else convert()


def as_operand(op: str, argument: str, value: Any) -> Any:
    """An array or a number, from anything that ``jax.numpy`` takes for one, such as a ``Param``."""
    if is_plain(value) or isinstance(value, _ARRAY_LIKE):
        return value
    if (inner := unwrapped(value)) is not value:
        return as_operand(op, argument, inner)
    got = f"{type(value).__name__} {reprlib.repr(value)}"
    reject(op, argument, "an array or a number", got, TypeError)


def check_real(op: str, argument: str, array: Any) -> None:
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        reject(op, argument, "real", f"dtype {array.dtype}", TypeError)


def as_array(op: str, argument: str, value: Any) -> Array:
    """An array from an array, a number or, as masks and labels are often written, a list."""
    if is_concrete_array(value):
        return value
    is_list = isinstance(value, list | tuple)
    return jnp.asarray(value if is_list else as_operand(op, argument, value))


def check_known(
    op: str, argument: str, value: Any, accepted: str, holds: Callable[[Any], Any]
) -> None:
    """Check an operand's value, unless it is traced and so has none yet."""
    if is_number(value) and holds(value) is True:
        return
    value = as_operand(op, argument, value)
    if not isinstance(value, jax.core.Tracer):
        known = np.asarray(value)
        if not np.iscomplexobj(known) and not np.all(holds(known)):
            reject(op, argument, accepted, value)


def as_positive_scalar(op: str, argument: str, value: Any) -> Any:
    """An operand that may be traced, such as a temperature."""
    value = as_operand(op, argument, value)
    if jnp.ndim(value):
        reject(op, argument, "a scalar", f"shape {jnp.shape(value)}")
    check_known(op, argument, value, "positive and finite", lambda v: (v > 0) & (v < np.inf))
    return value


def as_float_dtype(op: str, argument: str, value: Any) -> np.dtype:
    try:
        if jnp.issubdtype(value, jnp.floating):
            return jax.dtypes.canonicalize_dtype(value)
    except TypeError:
        pass
    reject(op, argument, "a floating dtype", repr(value), TypeError)


def check_broadcast(op: str, **operands: Any) -> None:
    shape: Shape = ()
    for name, value in operands.items():
        try:
            shape = jnp.broadcast_shapes(shape, jnp.shape(value))
        except (ValueError, TypeError):
            accepted = f"broadcastable against shape {shape}"
        else:
            continue
        reject(op, name, accepted, f"shape {jnp.shape(value)}")


def broadcasts_to(shape: Shape, full: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(full), strict=False)
    return len(shape) <= len(full) and all(size in (1, other) for size, other in pairs)


def check_broadcasts_to(op: str, argument: str, value: Any, shape: Shape) -> None:
    if not broadcasts_to(jnp.shape(value), shape):
        reject(op, argument, f"broadcastable to shape {shape}", f"shape {jnp.shape(value)}")


def as_int(op: str, argument: str, value: Any, minimum: int | None = None) -> int:
    accepted = "a static integer" + ("" if minimum is None else f" of at least {minimum}")
    if not isinstance(value, int | np.integer) or isinstance(value, bool):
        reject(op, argument, accepted, repr(value), TypeError)
    if minimum is not None and value < minimum:
        reject(op, argument, accepted, value)
    return operator.index(value)


def as_axes(op: str, axis: Any, x: Any) -> tuple[int, ...]:
    """Distinct negative axes of ``x``, in the order given. None means every axis."""
    x = as_operand(op, "x", x)
    rank = getattr(x, "ndim", 0)
    if type(axis) is int and -rank <= axis < 0:
        return (axis,)
    if axis is None:
        return tuple(range(-rank, 0))
    axes = [as_int(op, "axis", a) for a in (axis if isinstance(axis, list | tuple) else [axis])]
    if any(not -rank <= a < rank for a in axes) or len({a % rank for a in axes}) < len(axes):
        reject(op, "axis", f"distinct axes of x, which has shape {np.shape(x)}", axis)
    return tuple(a % rank - rank for a in axes)
