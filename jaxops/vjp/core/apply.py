"""How a public function calls its op: checks, scoped options, and one cached ``jit``."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._base.checks import as_operand, check_real, is_plain
from jaxops._base.dtypes import standard_promotion
from jaxops._base.options import parse_implementation, preferences, wants_autodiff
from jaxops._dispatch.devices import target_device
from jaxops._dispatch.require_gpu import require_gpu
from jaxops._dispatch.run import make_request
from jaxops._formula.fusion import Values
from jaxops.vjp.core.custom_vjp import call_with_rules
from jaxops.vjp.core.record import Op
from jaxops.vjp.core.rule_context import RuleContext

Items = tuple[tuple[Any, ...], ...]
_NUMBERS = (float, int)
# The ops' defaults are constants even eagerly: passing a number costs as much as a small op.
_DEFAULTS = frozenset({0.0, 1.0, 0.01, 1e-5, 1e-6})


def apply(
    op: Op,
    operands: dict[str, Any],
    residual: str | None,
    implementation: str | None,
    **settings: Any,
) -> Any:
    """Call ``op``. ``operands`` are arrays, numbers or None; ``settings`` are hashable."""
    traced = _check_arguments(op, operands, residual, implementation)
    static = tuple(settings.items()) if settings else ()
    # In an eager call a number stays an argument, so that a new one does not compile again.
    names, arrays = [], []
    numbers: list[Any] = []
    for name, value in operands.items():
        if type(value) in _NUMBERS and (traced or value in _DEFAULTS):
            # The last part tells apart what == does not: 1 from 1.0, and 0.0 from -0.0.
            numbers.append((name, value, type(value) if value else repr(value)))
        else:
            names.append(name)
            arrays.append(value)
    function = _jitted(op, residual, implementation, static, tuple(names), tuple(numbers))
    if not traced:
        return function(*arrays)
    with _tag(op, residual, arrays):
        return function(*arrays)


def apply_checkpointed(
    op: Op,
    operands: dict[str, Any],
    residual: str | None,
    implementation: str | None,
    **settings: Any,
) -> Any:
    """Call ``op`` with a user's function among its settings, saving only the operands.

    Such a function may close over traced values, which a custom VJP cannot differentiate and a
    cache must not keep. ``jax.checkpoint`` handles them.
    """
    _check_arguments(op, operands, residual, implementation)

    @standard_promotion()
    def forward(arrays: Values) -> Any:
        _check_operands(op, arrays, settings)
        return op.forward(**arrays, **settings)

    function = forward if wants_autodiff(implementation) else jax.checkpoint(forward)
    with _tag(op, residual, operands):
        return function(jax.tree.map(jnp.asarray, operands))


def _tag(op: Op, residual: str | None, operands: Any) -> AbstractContextManager[None]:
    """Names a call, as in ``jaxops.relu[mask]``, for ``report`` and for profilers."""
    return jax.named_scope(f"jaxops.{op.name}[{_chosen_residual(op, residual, operands)}]")


def _chosen_residual(op: Op, residual: str | None, operands: Any) -> str:
    if (preferred := residual or preferences().residual or "") in op.residuals:
        return preferred
    if op.cpu_residual and target_device(jax.tree.leaves(operands)).kind == "cpu":
        return op.cpu_residual
    return next(iter(op.residuals))


def _check_arguments(
    op: Op, operands: dict[str, Any], residual: str | None, implementation: str | None
) -> bool:
    """Check what is cheap enough for every eager call, and unwrap array-likes in ``operands``.

    Returns whether any operand is traced.
    """
    if residual is not None or implementation is not None:
        op.check_choices(residual, implementation)
    traced = False
    for name, value in operands.items():
        if not is_plain(value) and not (value is None and name in op.optional):
            operands[name] = as_operand(op.name, name, value)
            traced = traced or isinstance(operands[name], jax.core.Tracer)
    return traced


def _check_operands(op: Op, operands: Values, settings: Values) -> None:
    for name, value in operands.items():
        if isinstance(value, jax.Array):
            check_real(op.name, name, value)
    op.check(**operands, **settings)


@functools.lru_cache(maxsize=4096)
def _jitted(
    op: Op,
    residual: str | None,
    implementation: str | None,
    static: Items,
    names: tuple[str, ...],
    numbers: Items,
) -> Callable[..., Any]:
    """A jitted function of the array operands, so that a model's repeated layers trace once."""
    settings: Values = dict(static)
    constants = {name: value for name, value, _ in numbers}

    @standard_promotion()
    def call(*given: Any) -> Any:
        # Without jit, as when debug_nans runs a call again, these may be NumPy arrays or numbers.
        arrays = dict(zip(names, jax.tree.map(jnp.asarray, given), strict=True))
        operands = constants | arrays
        _check_operands(op, operands, settings)
        # The scope is part of jit's key. It is read here, as the rules may be traced after it.
        preferred = implementation or preferences().implementation
        chosen = parse_implementation(preferred if preferred in op.implementations else None)
        if chosen.autodiff:
            return RuleContext.present(op).run(
                op.autodiff_forward or op.forward, **operands, **settings
            )
        required = implementation is not None
        request = make_request(op.name, op.gpu_kernels, chosen, required, jax.tree.leaves(arrays))
        rules = op.residuals[_chosen_residual(op, residual, arrays)]
        return require_gpu(call_with_rules(op, rules, request, operands, settings), request)

    call.__name__ = call.__qualname__ = op.name
    return jax.jit(call)
