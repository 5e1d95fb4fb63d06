"""Elementwise ops that users declare."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._base.checks import reject
from jaxops._base.options import check_choice
from jaxops._base.public import public
from jaxops.vjp.core.apply import apply
from jaxops.vjp.core.record import Math
from jaxops.vjp.elementwise.rules import Formula, Formulas, Rule, make_op, reads

_OWNER = "elementwise"
_RESERVED = ("g", "out", "branch", "backend", "residual", "implementation")


def _checked(argument: str, formula: Any, known: Collection[str]) -> Formula:
    if not callable(formula):
        reject(_OWNER, argument, "a function", repr(formula), TypeError)
    if unknown := [name for name in reads(formula) if name not in known]:
        reject(_OWNER, argument, f"a function of {', '.join(known)}", f"one of {unknown[0]}")
    return formula


def _boolean(name: str, branch: Formula) -> Formula:
    @functools.wraps(branch)
    def checked(**operands: Array) -> Array:
        # Any other value would spill into its neighbours' bits when it is packed.
        if jnp.result_type(taken := branch(**operands)) != jnp.bool_:
            reject(name, "branch", "boolean", f"dtype {jnp.result_type(taken)}", TypeError)
        return jnp.asarray(taken)

    return checked


@public
def elementwise(
    name: str,
    value: Callable[..., Array],
    gradients: Mapping[str, Callable[..., Array] | Mapping[str, Callable[..., Array]]],
    *,
    branch: Callable[..., Array] | None = None,
) -> Callable[..., Array]:
    """Declare an elementwise op, which then takes ``residual`` and ``implementation`` like ours.

    A formula's parameter names say what it reads, and exactly that is saved. Formulas receive
    float32 or wider, and must not close over arrays: make those operands. The op also serves as
    the activation of ``gated`` and its kin, which then fuse its formulas. Check the result with
    ``jaxops.testing.check_op``.

    Args:
        name: for errors and reports.
        value: the result. Its parameters are the op's operands, ``x`` first, which broadcast.
        gradients: for each residual (``"input"``, ``"output"``, ``"mask"``; the default first), the
            gradient of ``x``, or a dict of gradients by operand. Each reads the cotangent ``g``,
            and any of the operands, the result ``out`` and ``branch``.
        branch: a boolean function of operands, which ``"mask"`` saves at one bit per element.

    >>> softsign = jaxops.elementwise(
    ...     "softsign",
    ...     lambda x: x / (1 + abs(x)),
    ...     {"output": lambda g, out: g * (1 - abs(out)) ** 2},
    ... )
    >>> print(jax.grad(softsign)(1.0))
    0.25
    """
    if not callable(value):
        reject(_OWNER, "value", "a function", repr(value), TypeError)
    signature, operands = inspect.signature(value), reads(value)
    plain = all(p.kind == p.POSITIONAL_OR_KEYWORD for p in signature.parameters.values())
    if operands[:1] != ("x",) or not plain or set(operands) & set(_RESERVED):
        accepted = f"a function of x and of named operands other than {', '.join(_RESERVED)}"
        reject(_OWNER, "value", accepted, f"one of {signature}")
    if not isinstance(gradients, Mapping) or not gradients:
        reject(_OWNER, "gradients", "a dict from residuals to formulas", repr(gradients), TypeError)
    if branch is None and "mask" in gradients:
        reject(_OWNER, "branch", "given for the residual 'mask'", None)

    readable = ("g", *operands, "out") if branch is None else ("g", *operands, "out", "branch")
    rules = {}
    for residual, given in gradients.items():
        check_choice(_OWNER, "a key of gradients", residual, ("input", "output", "mask"))
        by_operand = dict(given) if isinstance(given, Mapping) else {"x": given}
        for operand, formula in by_operand.items():
            check_choice(_OWNER, f"a key of gradients[{residual!r}]", operand, operands)
            if "g" not in reads(_checked(f"gradients[{residual!r}]", formula, readable)):
                got = "a slope alone"
                reject(_OWNER, f"gradients[{residual!r}]", "a function of the cotangent g", got)
        rules[residual] = Rule(by_operand, bits=int(residual == "mask"))
    taken = None if branch is None else _boolean(name, _checked("branch", branch, operands))

    def function(
        *args: Any, residual: str | None = None, implementation: str | None = None, **kwargs: Any
    ) -> Array:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return apply(op, bound.arguments, residual, implementation)

    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = getattr(value, "__module__", ""), value.__doc__
    choices = [
        p for p in inspect.signature(function).parameters.values() if p.kind == p.KEYWORD_ONLY
    ]
    parameters = [*signature.parameters.values(), *choices]
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    formulas = Formulas(name, value, rules, taken, operands)
    op = make_op(function, formulas, stock=value, math=Math("", ""))
    return function
