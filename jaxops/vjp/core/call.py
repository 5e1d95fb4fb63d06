"""The one place that turns an op record into a ``jax.custom_vjp``."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxops._base.checks import PLAIN_TYPES, check_operand, check_real
from jaxops._base.dtypes import cast, is_float
from jaxops._base.options import preferences, wants_autodiff
from jaxops._base.sharding import explicit_spec, vary_over, varying_axes
from jaxops._dispatch.run import Request, require_gpu
from jaxops._formula.fusion import Values
from jaxops.vjp.core.ledger import Ledger
from jaxops.vjp.core.record import Call, Op, Residual

Items = tuple[tuple[Any, ...], ...]
_NUMBERS = (float, int)
# The ops' defaults are constants even eagerly: passing a number costs as much as a small op.
_DEFAULTS = frozenset({0.0, 1.0, 0.01, 1e-5, 1e-6})


def apply(
    op: Op, operands: Values, residual: str | None, implementation: str | None, **settings: Any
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
    return _compiled(op, residual, implementation, static, tuple(names), tuple(numbers))(*arrays)


def apply_checkpointed(
    op: Op, operands: Values, residual: str | None, implementation: str | None, **settings: Any
) -> Any:
    """Call ``op`` with a user's function among its settings, saving only the operands.

    Such a function may close over traced values, which a custom VJP cannot differentiate and a
    cache must not keep. ``jax.checkpoint`` handles them.
    """
    _check_arguments(op, operands, residual, implementation)

    @_standard_promotion()
    def forward(operands: Values) -> Any:
        return op.forward(_checked(op, {**settings, **operands}, operands))

    arrays = jax.tree.map(jnp.asarray, operands)
    return forward(arrays) if wants_autodiff(implementation) else jax.checkpoint(forward)(arrays)


def _check_arguments(
    op: Op, operands: Values, residual: str | None, implementation: str | None
) -> bool:
    """Check what is cheap enough for every eager call, and tell whether any operand is traced."""
    if residual is not None or implementation is not None:
        op.check_choices(residual, implementation)
    traced = False
    for name, value in operands.items():
        if type(value) in PLAIN_TYPES or (value is None and name in op.optional):
            continue
        if isinstance(value, jax.core.Tracer):
            traced = True
        else:
            check_operand(op.name, name, value)
    return traced


def _checked(op: Op, values: Values, arrays: Values) -> Values:
    for name, array in arrays.items():
        if array is not None:
            check_real(op.name, name, array)
    op.check(values)
    return values


@functools.lru_cache(maxsize=4096)
def _compiled(
    op: Op,
    residual: str | None,
    implementation: str | None,
    settings: Items,
    names: tuple[str, ...],
    numbers: Items,
) -> Callable[..., Any]:
    """A jitted function of the array operands, so that a model's repeated layers trace once."""
    default, named = next(iter(op.residuals.values())), implementation
    constants = {name: value for name, value, _ in numbers}

    def call(*given: Any) -> Any:
        # The scope is part of jit's key. It is read here, as the rules may be traced after it.
        scope, operands = preferences(), dict(sorted(zip(names, given, strict=True)))
        chosen = op.residuals.get(residual or scope.residual or "", default)
        preferred = scope.implementation if scope.implementation in op.implementations else None
        implementation, required = named or preferred, named is not None
        arrays = {name: value for name, value in operands.items() if value is not None}
        static = dict(settings) | {name: None for name in operands if name not in arrays}
        with _standard_promotion():
            values = _checked(op, {**static, **constants, **arrays}, arrays)
            if implementation == "autodiff":
                return op.forward(values)
            request = Request.resolve(op.name, implementation, required, arrays)
            out = _custom_vjp(op, chosen, request, static, constants, arrays)
        return require_gpu(out, request)

    call.__name__ = call.__qualname__ = op.name
    return jax.jit(call)


def _custom_vjp(
    op: Op,
    residual: Residual,
    request: Request,
    settings: Values,
    constants: Values,
    arrays: Values,
) -> Any:
    # Under shard_map, the transpose of this cast sums a replicated parameter's gradient.
    varying = varying_axes(arrays.values())
    arrays = {n: vary_over(a, varying) if is_float(a) else a for n, a in arrays.items()}
    types = {name: jax.typeof(array) for name, array in arrays.items()}
    floats = tuple(name for name, array in arrays.items() if is_float(array))
    ledger = Ledger(len(arrays), len(floats))
    left_to_xla = residual.cheap_on_gpu and request.on_gpu
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]

    @jax.custom_vjp
    def function(arrays: Values) -> Any:
        return (op.tuned or op.forward)({**settings, **constants, **arrays})

    @_as_when_called(precision)
    def forward(primals: Values) -> tuple[Any, Any]:
        # A lone float operand always counts as wanted, so its residuals have one structure.
        wanted = tuple(name for name in floats if primals[name].perturbed or len(floats) == 1)
        call = Call(request, settings, constants, types, wanted)
        arrays = {name: primal.value for name, primal in primals.items()}
        out, kept, made = residual.save(call, {**settings, **constants, **arrays})
        if made or (residual.pins_output and not left_to_xla):
            # Without this XLA makes what is saved late, and keeps its large source alive.
            unfenced, (out, made) = out, lax.optimization_barrier((out, made))
            # A saved output must stay the very array that the next op receives.
            pairs = zip(jax.tree.leaves(unfenced), jax.tree.leaves(out), strict=True)
            fenced = {id(before): after for before, after in pairs}
            kept = {name: fenced.get(id(array), array) for name, array in kept.items()}
        return out, ledger.write((call, kept, made))

    @_as_when_called(precision)
    def backward(saved: Any, g: Any) -> tuple[Values]:
        call, kept, made = ledger.read(saved)
        g = jax.tree.map(lambda part: None if isinstance(part, SymbolicZero) else part, g)
        if not call.wanted or not jax.tree.leaves(g):
            return (dict.fromkeys(types),)
        g = require_gpu(g, request)
        # Without this XLA unpacks or recomputes early, and holds the result through the forward.
        if residual.recomputes and not left_to_xla:
            kept, made, g = lax.optimization_barrier((kept, made, g))
        elif made:
            made, g = lax.optimization_barrier((made, g))
        gradients = residual.backward(call, {**kept, **made}, g)
        conformed = {name: _conform(gradients[name], types[name]) for name in call.wanted}
        return (dict.fromkeys(types) | conformed,)

    function.defvjp(forward, backward, symbolic_zeros=True)
    return function(arrays)


def _conform(gradient: Array, primal: Any) -> Array:
    """Give a gradient its primal's dtype and sharding; JAX lets a wrong dtype pass silently."""
    gradient = cast(gradient, primal.dtype)
    if explicit_spec(gradient) == explicit_spec(primal):
        return gradient
    mesh = (
        jax.typeof(gradient).sharding.mesh if primal.sharding.mesh.empty else primal.sharding.mesh
    )
    return jax.reshard(gradient, jax.NamedSharding(mesh, primal.sharding.spec))


@contextmanager
def _as_when_called(precision: str | None) -> Iterator[None]:
    """A rule may be traced after the scope that set the precision of products has closed."""
    with jax.default_matmul_precision(precision), _standard_promotion():
        yield


@contextmanager
def _standard_promotion() -> Iterator[None]:
    """The formulas rely on broadcasting, whatever the user's program forbids itself."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
