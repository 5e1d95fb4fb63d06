"""Makes an op from elementwise formulas.

A formula's parameter names say what it reads: an operand, a setting, the cotangent ``g``, the
output ``out``, or ``branch``, a small code for the piece of the function that an element is on.
A residual saves exactly what the formulas of the wanted gradients read.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._base.checks import check_broadcast, reject
from jaxops._base.dtypes import cast, compute_dtype, float_dtype
from jaxops._base.packing import pack, pack_for_cpu
from jaxops._base.sharding import shard_alike
from jaxops._dispatch.choice import GpuKernels
from jaxops._formula.fusion import Backend, Values, fuse
from jaxops.vjp.core.call import Call
from jaxops.vjp.core.record import Op, Residual, Saved, register

Formula = Callable[..., Any]


@functools.lru_cache(maxsize=1024)
def reads(formula: Formula) -> tuple[str, ...]:
    """The names of the values that ``formula`` takes."""
    return tuple(inspect.signature(formula).parameters)


def call_by_name(formula: Formula, values: Values) -> Any:
    return formula(**{name: values[name] for name in reads(formula)})


@dataclass(frozen=True)
class Rule:
    """The gradients that one residual allows.

    Where a rule lacks a wanted gradient or does not hold, the op uses its first rule that serves.

    Attributes:
        gradients: a formula per operand, before any sum over broadcast axes.
        bits: if set, ``branch`` is saved at this width. Otherwise it is computed again.
        branch: replaces the op's own formula for ``branch``.
        holds: a condition on operands, which then must be Python numbers.
        saved_output: gives ``out`` again, with the tangent that a second derivative needs.
        error_bounds: the absolute error of an approximate slope, by dtype.
    """

    gradients: Mapping[str, Formula]
    bits: int = 0
    branch: Formula | None = None
    holds: Formula | None = None
    saved_output: Formula | None = None
    error_bounds: Mapping[str, float] = field(default_factory=dict)

    def serves(self, wanted: Sequence[str], constants: Values) -> bool:
        if any(name not in self.gradients for name in wanted):
            return False
        if self.holds is None:
            return True
        known = all(name in constants for name in reads(self.holds))
        return known and call_by_name(self.holds, constants)

    def reads(self, wanted: Sequence[str]) -> set[str]:
        return {name for operand in wanted for name in reads(self.gradients[operand])}


@dataclass(frozen=True, eq=False)
class Formulas:
    """An elementwise function and its rules, the default first.

    Attributes:
        operands: the numeric ones. Masks and keys pass through unconverted.
        keeps_integers: integer operands give an integer result.
        promotes: all operands decide the result's dtype, and not a floating ``x`` alone.
    """

    name: str
    value: Formula
    rules: Mapping[str, Rule]
    branch: Formula | None = None
    operands: Sequence[str] = ("x",)
    keeps_integers: bool = False
    promotes: bool = True

    def check(self, **values: Any) -> None:
        names = [name for name in (*self.operands, "mask") if values.get(name) is not None]
        check_broadcast(self.name, **{name: values[name] for name in names})

    def forward(self, **values: Any) -> Array:
        return self.evaluate(values)["out"]

    def evaluate(self, values: Values) -> dict[str, Any]:
        """``values`` in the compute dtype, together with ``branch`` and ``out``."""
        numeric = {name: values[name] for name in self.operands if values[name] is not None}
        dtype = working = jnp.result_type(*numeric.values())
        if jnp.issubdtype(dtype, jnp.floating) or not self.keeps_integers:
            dtype, working = float_dtype(dtype), compute_dtype(dtype)
        if not self.promotes and jnp.issubdtype(jnp.result_type(values["x"]), jnp.floating):
            dtype = jnp.result_type(values["x"])
        converted = {name: cast(value, working) for name, value in numeric.items()}
        known = shard_alike(converted | {n: v for n, v in values.items() if n not in converted})
        if self.branch is not None:
            known["branch"] = call_by_name(self.branch, known)
        return known | {"out": cast(call_by_name(self.value, known), dtype)}

    def residuals(self) -> dict[str, Residual]:
        is_smooth = self.branch is None
        return {
            name: Residual(
                functools.partial(self._save, rule),
                functools.partial(self._backward, rule),
                recomputes=name == "input",
                output_barrier=name == "output" and is_smooth,
                barriers_on_gpu=bool(rule.bits),
                error_bounds=rule.error_bounds,
            )
            for name, rule in self.rules.items()
        }

    def _serving(self, preferred: Rule, call: Call) -> Rule:
        for rule in (preferred, *self.rules.values()):
            if rule.serves(call.wanted, call.constants):
                return rule
        accepted = f"declared, under one residual, for all of {', '.join(call.wanted)}"
        got = {name: list(rule.gradients) for name, rule in self.rules.items()}
        reject(self.name, "gradients", accepted, got, TypeError)

    def _save(self, preferred: Rule, call: Call, /, **values: Any) -> Saved:
        rule, known = self._serving(preferred, call), self.evaluate(values)
        out = call_by_name(rule.saved_output, known) if rule.saved_output else known["out"]
        needed, created = rule.reads(call.wanted), {}
        if "branch" in needed and rule.bits:
            branch = call_by_name(rule.branch, known) if rule.branch else known["branch"]
            may_use_kernel = call.request.device.is_gpu or call.request.names_kernel
            created["branch"] = (pack if may_use_kernel else pack_for_cpu)(branch, rule.bits)
        elif "branch" in needed:
            needed |= set(reads(rule.branch or self.branch))
        available = {name: values[name] for name in (*call.types, *call.constants)} | {"out": out}
        return Saved(out, {n: value for n, value in available.items() if n in needed}, created)

    def _backward(self, preferred: Rule, call: Call, g: Array, /, **saved: Any) -> Values:
        rule = self._serving(preferred, call)
        needs_branch = "branch" in rule.reads(call.wanted) and not rule.bits
        branch = (rule.branch or self.branch) if needs_branch else None
        operands = {
            n: saved.pop(n) for n in (*call.types, *call.constants, "out", "branch") if n in saved
        }
        settings = saved | {
            n: None for n in self.operands if n not in (*call.types, *call.constants)
        }

        def gradients(backend: Backend, /, **values: Any) -> Values:
            values |= settings | {"backend": backend}
            if branch is not None:
                values["branch"] = call_by_name(branch, values)
            return {name: call_by_name(rule.gradients[name], values) for name in call.wanted}

        operands = {"g": g, **operands}
        outputs = call.gradient_types()
        return fuse(call.run_backward, gradients, operands, outputs, recomputes_from=("x", "out"))


@dataclass(frozen=True, eq=False)
class ElementwiseOp(Op):
    """An op that keeps its formulas, so that other ops can fuse them."""

    formulas: Formulas = field(kw_only=True)


def make_op(
    function: Callable[..., Array],
    formulas: Formulas,
    *,
    more_residuals: Mapping[str, Residual] | None = None,
    gpu_kernels: GpuKernels = GpuKernels(),  # noqa: B008
    **record: Any,
) -> ElementwiseOp:
    """``record`` holds the remaining fields of ``Op``."""
    residuals = formulas.residuals() | dict(more_residuals or {})
    return ElementwiseOp(
        function,
        formulas.forward,
        residuals,
        formulas.check,
        gpu_kernels=gpu_kernels,
        formulas=formulas,
        **record,
    )


def declare(
    function: Callable[..., Array],
    *,
    value: Formula,
    rules: Mapping[str, Rule],
    branch: Formula | None = None,
    operands: Sequence[str] = ("x",),
    keeps_integers: bool = False,
    promotes: bool = True,
    **record: Any,
) -> ElementwiseOp:
    """Register one of the library's elementwise ops; see ``Formulas`` and ``make_op``."""
    formulas = Formulas(function.__name__, value, rules, branch, operands, keeps_integers, promotes)
    return register(make_op(function, formulas, **record))


def from_input(gradient: Formula) -> dict[str, Rule]:
    """The rules of an op of ``x`` alone whose slope needs its input."""
    return {"input": Rule({"x": gradient})}


def from_output_or_input(of_output: Formula, of_input: Formula) -> dict[str, Rule]:
    """The rules of an op whose slope follows from its output, which the next layer often saves."""
    return {"output": Rule({"x": of_output})} | from_input(of_input)
