"""The one place that turns an op's rules into a ``jax.custom_vjp``."""

from dataclasses import dataclass, field, replace
from typing import Any

import jax
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxops._base.checks import is_number
from jaxops._base.dtypes import cast, is_float
from jaxops._base.sharding import explicit_spec, reshard, vary_over, varying_axes
from jaxops._dispatch.choice import Request
from jaxops._dispatch.require_gpu import require_gpu
from jaxops._formula.fusion import Values
from jaxops.vjp.core.batch_sum import BatchSum
from jaxops.vjp.core.call import Call
from jaxops.vjp.core.forward_mode import with_forward_mode
from jaxops.vjp.core.record import Op, Residual, Saved
from jaxops.vjp.core.rule_context import RuleContext


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Residuals:
    """What passes from the forward rule to the backward rule."""

    reused: Values
    created: Values
    call: Call = field(metadata={"static": True})
    numbers: tuple[tuple[str, float], ...] = field(metadata={"static": True})


def call_with_rules(
    op: Op, residual: Residual, request: Request, operands: Values, settings: Values
) -> Any:
    """``op.forward(**operands, **settings)``, differentiated by the rules of ``residual``."""
    arrays = {name: value for name, value in operands.items() if isinstance(value, Array)}
    others = {name: value for name, value in operands.items() if name not in arrays}
    constants = {name: value for name, value in others.items() if value is not None}
    # Under shard_map, the transpose of this cast sums a replicated parameter's gradient.
    varying = varying_axes(arrays.values())
    arrays = {n: vary_over(a, varying) if is_float(a) else a for n, a in arrays.items()}
    types = {name: jax.typeof(array) for name, array in arrays.items()}
    context = RuleContext.present(op)
    needs_barriers = residual.barriers_on_gpu or not request.device.is_gpu

    @jax.custom_vjp
    def function(arrays: Values) -> Any:
        return context.run(op.forward, **arrays, **others, **settings)

    def forward(primals: Values) -> tuple[Any, _Residuals]:
        wanted = tuple(n for n, p in primals.items() if p.perturbed and is_float(p.value))
        call = Call(request, constants, types, wanted)
        values = {name: primal.value for name, primal in primals.items()}
        saved = context.run(residual.save, call, **values, **others, **settings)
        if needs_barriers and (saved.created or residual.output_barrier):
            saved = _behind_barrier(saved)
        numbers = tuple((n, value) for n, value in saved.reused.items() if is_number(value))
        reused = {n: value for n, value in saved.reused.items() if not is_number(value)}
        return saved.out, _Residuals(reused, dict(saved.created), call, numbers)

    def backward(
        saved: _Residuals, g: Any, shared: frozenset[str] = frozenset(), forward_mode: bool = False
    ) -> tuple[Values]:
        call, reused, created = replace(saved.call, shared=shared), saved.reused, saved.created
        g = jax.tree.map(lambda part: None if isinstance(part, SymbolicZero) else part, g)
        if forward_mode:
            # The rule is about to be transposed, which only its XLA form can be.
            call = replace(call, request=Request(op.name, None, request.device))
        else:
            g = require_gpu(g, request)
            # Without these XLA unpacks or recomputes early, and holds the result meanwhile.
            if needs_barriers and residual.recomputes:
                reused, created, g = lax.optimization_barrier((reused, created, g))
            elif created and not request.device.is_gpu:
                created, g = lax.optimization_barrier((created, g))
        found = context.run(
            residual.backward, call, g, **reused, **created, **dict(saved.numbers), **settings
        )
        return (dict.fromkeys(types) | {n: finished(call, n, found[n]) for n in call.wanted},)

    def finished(call: Call, name: str, gradient: Array | BatchSum) -> Array | BatchSum:
        if not isinstance(gradient, BatchSum) and name not in call.shared:
            return _conform(gradient, types[name])
        total = gradient if isinstance(gradient, BatchSum) else BatchSum.of(gradient)
        compute = total.function

        def conformed(*stacked: Array) -> Array:
            return _conform(context.run(compute, *stacked), types[name])

        return replace(total, function=conformed)

    function.defvjp(forward, backward, symbolic_zeros=True)
    return with_forward_mode(function)(arrays)


def _behind_barrier(saved: Saved) -> Saved:
    """Without this XLA makes what is saved late, and keeps its large source alive."""
    out, created = lax.optimization_barrier((saved.out, saved.created))
    # A saved output must stay the very array that the next op receives.
    pairs = zip(jax.tree.leaves(saved.out), jax.tree.leaves(out), strict=True)
    replaced = {id(before): after for before, after in pairs}
    return Saved(out, {n: replaced.get(id(a), a) for n, a in saved.reused.items()}, created)


def _conform(gradient: Array, primal: Any) -> Array:
    """Give a gradient its primal's dtype and sharding; JAX lets a wrong dtype pass silently."""
    mesh = primal.sharding.mesh
    mesh = jax.typeof(gradient).sharding.mesh if mesh.empty else mesh
    return reshard(cast(gradient, primal.dtype), mesh, jax.P(*explicit_spec(primal)))
