"""Forward mode for a custom VJP, from its own two rules.

JAX refuses ``jvp`` of a custom VJP. So a custom JVP around it runs the forward rule, and hands the
residuals and the tangents to one linear primitive, the pushforward. Reverse mode transposes that
primitive, which calls the backward rule, and so saves and computes just what the custom VJP would.
Forward mode evaluates it, as the transpose of the backward rule.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.interpreters import ad, batching, mlir

from jaxops._base import compat
from jaxops.vjp.core.batch_sum import BatchSum


class Pullback(Protocol):
    """A backward rule over flat lists, with gradients by operand.

    A cotangent may be None, and a gradient may be left out: both are symbolic zeros.
    """

    def __call__(
        self,
        residuals: Sequence[Array],
        cotangents: Sequence[Array | None],
        *,
        shared: frozenset[str],
        forward_mode: bool,
    ) -> dict[str, Any]: ...


# From which outputs are used, to which of the residuals, and then of the tangents, they need.
Needs = Callable[[Sequence[bool]], list[bool]]


def with_forward_mode(function: jax.custom_vjp) -> Callable[[Mapping[str, Array]], Any]:
    """``function``, a custom VJP of a dict of arrays, differentiable in both modes.

    Its rules use symbolic zeros. The backward rule also takes the keywords of a ``Pullback``, and
    returns a ``BatchSum`` for each operand in ``shared``.
    """
    forward: Any = function.fwd
    backward: Any = function.bwd

    def jvp(primals: tuple[Mapping[str, Array]], tangents: tuple[Mapping[str, Any]]) -> Any:
        moving = {n: t for n, t in tangents[0].items() if not isinstance(t, SymbolicZero)}
        out, saved = forward({n: CustomVJPPrimal(a, n in moving) for n, a in primals[0].items()})
        residuals, saved_tree = jax.tree.flatten(saved)
        outputs, out_tree = jax.tree.flatten(out)
        out_types = tuple(jax.typeof(output).to_tangent_aval() for output in outputs)

        def pullback(residuals: Sequence[Array], cotangents: Sequence[Any], **context: Any) -> Any:
            pairs = zip(cotangents, out_types, strict=True)
            g = jax.tree.unflatten(
                out_tree, (SymbolicZero(t) if c is None else c for c, t in pairs)
            )
            return backward(jax.tree.unflatten(saved_tree, residuals), g, **context)[0]

        if not moving:
            return out, jax.tree.unflatten(out_tree, map(SymbolicZero, out_types))
        pushed = push_forward(pullback, residuals, moving, out_types)
        return out, jax.tree.unflatten(out_tree, pushed)

    both_modes = jax.custom_jvp(lambda arrays: function(arrays))
    both_modes.defjvp(jvp, symbolic_zeros=True)
    return both_modes


def push_forward(
    pullback: Pullback,
    residuals: Sequence[Array],
    tangents: Mapping[str, Array],
    out_types: Sequence[Any],
    needs: Needs | None = None,
) -> list[Array]:
    """The outputs' tangents: the linear function of ``tangents`` that ``pullback`` transposes.

    With ``needs``, JAX can remove dead outputs. ``pullback`` then gets None for a dead residual.
    """
    settings = {"pullback": pullback, "names": tuple(tangents), "out_types": tuple(out_types)}
    return _pushforward_p.bind(*residuals, *tangents.values(), **settings, needs=needs)


def tangents_of(
    outputs: Sequence[Any],
    differentiable: Sequence[int],
    pullback: Pullback,
    residuals: Sequence[Any],
    tangents: Mapping[int, Any],
    needs: Needs,
) -> list[Any]:
    """``push_forward`` by position. Outputs that are not ``differentiable`` get no array."""
    types = [jax.typeof(output).to_tangent_aval() for output in outputs]
    named = {str(index): tangent for index, tangent in tangents.items()}
    out_types = [types[index] for index in differentiable]
    pushed = push_forward(pullback, residuals, named, out_types, needs) if differentiable else []
    found = dict(zip(differentiable, pushed, strict=True))
    return [found.get(index, SymbolicZero(type_)) for index, type_ in enumerate(types)]


def zeros_of(aval: Any) -> Any:
    """They have its sharding, and vary along the same mesh axes."""
    return ad.instantiate_zeros(ad.Zero(aval))


def _split(operands: Sequence[Any], names: Sequence[str]) -> tuple[Sequence[Any], Sequence[Any]]:
    """The primitive's operands are the residuals, then one tangent for each of ``names``."""
    count = len(operands) - len(names)
    return operands[:count], operands[count:]


def _gradients(
    pullback: Pullback,
    names: Sequence[str],
    residuals: Sequence[Array],
    cotangents: Sequence[Array | None],
    forward_mode: bool,
) -> dict[str, Array]:
    found = pullback(residuals, cotangents, shared=frozenset(), forward_mode=forward_mode)
    return {
        n: g.compute() if isinstance(g, BatchSum) else g for n, g in found.items() if n in names
    }


def _evaluate(
    *operands: Array, pullback: Pullback, names: Sequence[str], out_types: Sequence[Any], **_: Any
) -> list[Array]:
    residuals, tangents = _split(operands, names)
    linear = functools.partial(_gradients, pullback, names, residuals, forward_mode=True)
    # A rule is linear in its cotangents, but need not be written so that JAX can see it.
    gradients, transpose = jax.vjp(linear, [*map(zeros_of, out_types)])
    return transpose({n: t for n, t in zip(names, tangents, strict=True) if n in gradients})[0]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, pullback: Pullback, names: Sequence[str], **_: Any
) -> list[Array | None]:
    given = [None if isinstance(cotangent, ad.Zero) else cotangent for cotangent in cotangents]
    if all(cotangent is None for cotangent in given):
        return [None] * len(operands)
    residuals = _split(operands, names)[0]
    gradients = _gradients(pullback, names, residuals, given, forward_mode=False)
    return [*(None for _ in residuals), *map(gradients.get, names)]


def _without_dead_code(used_outputs: list[bool], equation: Any) -> tuple[list[bool], Any]:
    pullback, names, needs = (equation.params[name] for name in ("pullback", "names", "needs"))
    if not any(used_outputs):
        return [False] * len(equation.invars), None
    if needs is None:
        return [True] * len(equation.invars), equation
    used = needs(used_outputs)
    if all([*used, *used_outputs]):
        return used, equation
    used_residuals, used_tangents = _split(used, names)

    def live_pullback(residuals: Sequence[Any], cotangents: Sequence[Any], **context: Any) -> Any:
        residuals = _spread(residuals, used_residuals, None)
        return pullback(residuals, _spread(cotangents, used_outputs, None), **context)

    def live_needs(outputs: Sequence[bool]) -> list[bool]:
        return [*compress(needs(_spread(outputs, used_outputs, False)), used)]

    return used, equation.replace(
        invars=[*compress(equation.invars, used)],
        outvars=[*compress(equation.outvars, used_outputs)],
        params={
            "pullback": live_pullback,
            "names": tuple(compress(names, used_tangents)),
            "out_types": tuple(compress(equation.params["out_types"], used_outputs)),
            "needs": live_needs,
        },
    )


def _spread(items: Sequence[Any], places: Sequence[bool], fill: Any) -> list[Any]:
    """``items`` where ``places`` is true, and ``fill`` elsewhere."""
    remaining = iter(items)
    return [next(remaining) if is_taken else fill for is_taken in places]


def jvp_without_zeros(
    function: Callable[..., Sequence[Array]], operands: Sequence[Array], tangents: Sequence[Any]
) -> Any:
    """Zeros must stay symbolic for grad of jvp: JAX cannot transpose a sum with a known term."""
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero | SymbolicZero)}

    def of_moving(moved: Mapping[int, Array]) -> list[Array]:
        return [*function(*(moved.get(*pair) for pair in enumerate(operands)))]

    return jax.jvp(of_moving, ({i: operands[i] for i in moving},), (moving,))


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> Any:
    return jvp_without_zeros(functools.partial(_evaluate, **params), operands, tangents)


def _batch(
    axis: Any,
    operands: Sequence[Array],
    dims: Sequence[int | None],
    *,
    pullback: Pullback,
    names: Sequence[str],
    out_types: Sequence[Any],
    needs: Needs | None,
) -> tuple[Sequence[Array], list[int | None]]:
    residuals, tangents = _split(operands, names)
    residual_dims, tangent_dims = _split(dims, names)
    # With nothing mapped the rule still runs under the vmap, as it may name its axis.
    out_dim = 0 if any(dim is not None for dim in dims) else None
    unmapped = {n for n, dim in zip(names, tangent_dims, strict=True) if dim is None}
    summed = set() if out_dim is None else unmapped

    def batched(residuals: Any, cotangents: Any, *, shared: Any, forward_mode: bool) -> Any:
        gradients = jax.vmap(
            functools.partial(pullback, shared=shared | summed, forward_mode=forward_mode),
            in_axes=(list(residual_dims), out_dim),
            out_axes=out_dim,
            axis_size=axis.size,
            axis_name=axis.name,
            spmd_axis_name=axis.spmd_name,
        )(list(residuals), cotangents)
        for name, gradient in gradients.items():
            if name in summed:
                gradients[name] = gradient.summing_first_axis()
            elif isinstance(gradient, BatchSum) and out_dim is not None:
                gradients[name] = gradient.keeping_first_axis()
        return gradients

    pairs = zip(tangents, tangent_dims, strict=True)
    tangents = [t if dim is None else jnp.moveaxis(t, dim, 0) for t, dim in pairs]
    types = tuple(
        compat.unmapped_aval(axis.size, out_dim, t, axis.explicit_mesh_axis) for t in out_types
    )
    out = push_forward(batched, residuals, dict(zip(names, tangents, strict=True)), types, needs)
    return out, [out_dim] * len(out)


_pushforward_p = compat.Primitive("jaxops_pushforward")
_pushforward_p.multiple_results = True
_pushforward_p.def_abstract_eval(lambda *operands, out_types, **params: out_types)
_pushforward_p.def_impl(_evaluate)
mlir.register_lowering(_pushforward_p, mlir.lower_fun(_evaluate))
ad.primitive_transposes[_pushforward_p] = _transpose
ad.primitive_jvps[_pushforward_p] = _jvp
batching.fancy_primitive_batchers[_pushforward_p] = _batch
compat.register_dce_rule(_pushforward_p, _without_dead_code)
