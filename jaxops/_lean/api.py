"""``lean``: traces a function, and hands it to the primitive that chooses its residuals."""

import dataclasses
import functools
import math
import numbers
import warnings
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import jax

from jaxops._base import compat
from jaxops._base.checks import reject
from jaxops._base.options import preferences
from jaxops._base.public import public
from jaxops._base.sizes import as_bytes
from jaxops._lean.guards import FaultyOffloadError, OverBudgetError
from jaxops._lean.outer_modules import CannotUndoError, OuterModules
from jaxops._lean.plan import Request
from jaxops._lean.primitive import lean_call
from jaxops._lean.tracing import call_as_jaxpr

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_UNCHANGED = (
    "jaxops.lean: fn runs unchanged, since it cannot be traced ({}). If it updates a module that "
    "it closes over, wrap the loss instead"
)


@overload
def lean(
    fn: Callable[Arguments, Result],
    *,
    recompute: float | None = None,
    memory: float | str | None = None,
    offload: float | str = 0,
) -> Callable[Arguments, Result]: ...
@overload
def lean(
    *, recompute: float | None = None, memory: float | str | None = None, offload: float | str = 0
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]: ...
@public
def lean(
    fn: Any = None,
    *,
    recompute: float | None = None,
    memory: float | str | None = None,
    offload: float | str = 0,
) -> Any:
    """``fn``, with the same values and gradients, and residuals chosen over its whole graph.

    A large array that is made and then reduced, such as the logits, is made a tile at a time.
    With an allowance, a long loop keeps only some states and runs the steps between them again.
    Wrap the loss, and differentiate the result. ``fn`` is traced as ``jax.jit`` would trace it, so
    it must be pure, apart from updates to the NNX objects among its arguments. Arguments that are
    not arrays stay as they are. Without ``fn``, this gives a decorator.

    Args:
        recompute: the share of the step's FLOPs in matrix products and convolutions that may be
            spent again, and of its other work. 0 repeats no product and no loop. 1/3 allows a
            whole forward pass, with which n steps of a loop need memory for about 2√n.
            The default is 0 without ``memory``, and no limit with it.
        memory: the temporary bytes of the gradient on each device, or text such as ``"20GiB"``.
            It takes the least extra work whose estimated peak is within that, and compiles
            nothing. To count the parameters and an optimiser too, and to be sure, use ``fit``.
        offload: the pinned host memory in which each GPU's saved values may wait, given like
            ``memory``. On any other device it changes nothing.

    Raises:
        ValueError: as the result is differentiated, if no plan is within ``memory``. It gives the
            least that one reaches, and the arrays in the way.

    >>> def loss(w, x):
    ...     return jax.nn.relu(x @ w).sum()
    >>> print(jax.grad(jaxops.lean(loss))(jnp.array([1.0, -1.0]), jnp.eye(2)))
    [1. 0.]
    """
    request = Request(
        None if recompute is None else _as_share(recompute),
        None if memory is None else as_bytes("lean", "memory", memory),
        as_bytes("lean", "offload", offload, may_be_zero=True),
    )
    if fn is None:
        return functools.partial(lean, recompute=recompute, memory=memory, offload=offload)
    if not callable(fn):
        reject("lean", "fn", "a function (recompute is a keyword)", repr(fn), TypeError)
    return as_requested(fn, request)


def as_requested(fn: Callable[Arguments, Result], request: Request) -> Callable[Arguments, Result]:
    def evaluate(jaxpr: Any, *operands: Any) -> Any:
        return lean_call(jaxpr, dataclasses.replace(request, preferences=preferences()), *operands)

    @functools.wraps(fn, updated=())
    def lean_fn(*args: Any, **kwargs: Any) -> Any:
        # Outside any trace, nothing can be differentiating this call.
        if compat.trace_state_clean() or _is_debugged_op_by_op():
            return fn(*args, **kwargs)
        given = [fn, getattr(fn, "__self__", None), *args, *kwargs.values()]
        modules = OuterModules(fn, given)
        if modules.are_initializing:
            return fn(*args, **kwargs)
        call = functools.partial(modules.guarded(fn), *args, **kwargs)
        try:
            with modules.restored_on_error():
                return call_as_jaxpr(evaluate, call, given)
        except (CannotUndoError, OverBudgetError, FaultyOffloadError):
            raise
        except Exception as error:  # Code that reads a tracer's value may raise anything.
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        # If the fault is in fn itself, this raises it just as a plain call does.
        result = fn(*args, **kwargs)
        warnings.warn(_UNCHANGED.format(cause), stacklevel=2)
        return result

    return lean_fn


def _as_share(recompute: Any) -> float:
    accepted = "a finite Python number of at least 0, such as 0.1 for a tenth more FLOPs"
    if isinstance(recompute, bool) or not isinstance(recompute, numbers.Real):
        reject("lean", "recompute", accepted, repr(recompute), TypeError)
    if not 0 <= float(recompute) < math.inf:
        reject("lean", "recompute", accepted, recompute)
    return float(recompute)


def _is_debugged_op_by_op() -> bool:
    """Whether JAX checks each result for NaN or inf, which ``lean``'s steps use on the way."""
    is_checked = jax.debug_nans.value or jax.debug_infs.value
    return is_checked and not isinstance(jax.lax.iota("int32", 1), jax.core.Tracer)
