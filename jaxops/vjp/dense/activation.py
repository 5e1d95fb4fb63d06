"""An elementwise op with its other arguments bound, whose formulas a fused op can run."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax import Array

from jaxops._base.checks import (
    is_number,
)
from jaxops._formula.fusion import Backend
from jaxops.vjp.core.record import op_of
from jaxops.vjp.elementwise.rules import ElementwiseOp, Rule, call_by_name, reads

Activation = Callable[[Array], Array]


@dataclass(frozen=True)
class BoundOp:
    """Unlike a user's function, it can be hashed and its slope can run in a kernel."""

    op: ElementwiseOp
    arguments: tuple[tuple[str, Any], ...]

    def __call__(self, x: Array) -> Array:
        return self.op.forward(x=x, **dict(self.arguments))

    def gradient(self, backend: Backend, g: Array, x: Array) -> Array:
        formulas, rule = self.op.formulas, self.rule()
        assert rule is not None
        values = {**dict(self.arguments), "backend": backend, "g": g, "x": x}
        if formulas.branch is not None:
            values["branch"] = call_by_name(formulas.branch, values)
        if "out" in rule.reads(["x"]):
            values["out"] = call_by_name(formulas.value, values)
        return call_by_name(rule.gradients["x"], values)

    def rule(self) -> Rule | None:
        """The most accurate rule for the gradient of ``x``."""
        rules = self.op.formulas.rules
        candidates = (rules[name] for name in ("input", "mask", "output") if name in rules)
        return next((rule for rule in candidates if "x" in rule.gradients), None)


def as_bound_op(activation: Any) -> BoundOp | None:
    """Recognise an elementwise op of ``x`` alone, or a partial of one with constant keywords."""
    keywords = {}
    if isinstance(activation, functools.partial) and not activation.args:
        activation, keywords = activation.func, activation.keywords
    if not isinstance(op := op_of(activation), ElementwiseOp):
        return None
    defaults = _defaults(op)
    if defaults is None or not keywords.keys() <= defaults.keys():
        return None
    arguments = defaults | keywords
    if not all(is_number(v) or v is None or isinstance(v, bool) for v in arguments.values()):
        return None
    bound = BoundOp(op, tuple(arguments.items()))
    return bound if bound.rule() else None


@functools.lru_cache(maxsize=1024)
def _defaults(op: ElementwiseOp) -> dict[str, Any] | None:
    """Of the arguments besides ``x``. None if the function does more than pass them on."""
    parameters = inspect.signature(op.function).parameters
    defaults = {
        n: p.default for n, p in parameters.items() if n not in ("x", "residual", "implementation")
    }
    required = {name for name, default in defaults.items() if default is inspect.Parameter.empty}
    is_direct = set(reads(op.formulas.value)) <= {"x", "branch", *defaults}
    return defaults if is_direct and required <= set(op.formulas.operands) else None
