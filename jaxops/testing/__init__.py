"""Run the checks that every jaxops op passes on an op of your own."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxops._base.checks import reject
from jaxops._base.dtypes import is_float
from jaxops._base.options import check_choice
from jaxops.testing._subject import NotApplicable, Subject
from jaxops.testing._suite import CHECKS

__all__ = ["check_op"]


def check_op(
    function: Callable[..., Any],
    *args: ArrayLike,
    reference: Callable[..., Any] | None = None,
    batched: Sequence[int] = (0,),
    skip: Collection[str] = (),
) -> tuple[str, ...]:
    """Check the derivatives of ``function(*args)``, alone and under transformations.

    Args:
        function: takes arrays, and returns an array or a pytree of arrays.
        args: a small sample, away from any kink. Every floating one is differentiated.
        reference: the same function in plain JAX. Without one, finite differences are the only
            independent source, and the other checks compare ``function`` with itself.
        batched: the positions of the arguments whose first axis is a batch of any size.
        skip: names of checks to leave out, such as ``"finite_differences"`` and
            ``"second_order"`` for a straight-through gradient.

    Returns:
        The names of the checks that ran. Those for sharding need a batch that two or more of the
        present devices can share evenly. Forward mode is checked unless the function holds a bare
        ``jax.custom_vjp``, which has none.

    Raises:
        AssertionError: with one entry for each check that failed.

    >>> from jaxops.testing import check_op
    >>> "finite_differences" in check_op(jaxops.tanh, jnp.linspace(-2, 2, 8), reference=jnp.tanh)
    True
    """
    for name in skip:
        check_choice("testing.check_op", "skip", name, tuple(CHECKS))
    arrays = [jnp.asarray(arg) for arg in args]
    if not any(map(is_float, arrays)):
        got = [str(array.dtype) for array in arrays]
        reject("testing.check_op", "args", "arrays, at least one of them floating", got, TypeError)
    if any(not 0 <= position < len(args) for position in batched):
        reject("testing.check_op", "batched", f"positions among {len(args)} arguments", batched)
    axes = [0 if i in batched and array.ndim else None for i, array in enumerate(arrays)]
    subject = Subject(function, reference or function, arrays, {"batch": axes})

    ran, failures = [], []
    for name in (name for name in CHECKS if name not in skip):
        try:
            CHECKS[name](subject)
        except NotApplicable:
            continue
        except Exception as error:
            failures.append(f"{name}: {type(error).__name__}: {str(error).strip()}")
        ran.append(name)
    if failures:
        raise AssertionError(f"{len(failures)} of {len(ran)} checks failed\n" + "\n".join(failures))
    return tuple(ran)
