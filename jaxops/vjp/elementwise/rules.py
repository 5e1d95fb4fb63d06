"""Elementwise ops, declared as formulas.

A formula's parameter names say what it reads: an operand, a setting, the cotangent ``g``, the
output ``out``, or ``branch``, a small code for the piece of the function that an element is on.
A residual saves exactly what the formulas of the wanted gradients read.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops._base.checks import check_broadcast, reject
from jaxops._base.dtypes import cast, compute_dtype, float_dtype
from jaxops._base.packing import pack
from jaxops._formula.fusion import Values
from jaxops._formula.stable_math import select
from jaxops.vjp.core.record import Call, Formula, Op, Residual, Saved, call_by_name, reads, register


@dataclass(frozen=True)
class Rule:
    """The gradients that one residual allows.

    Where a rule lacks a wanted gradient or does not hold, the op uses its first rule that serves.
    """

    gradients: Mapping[str, Formula]  # per operand, before any sum over broadcast axes
    bits: int = 0  # if set, ``branch`` is saved at this width; otherwise it is computed again
    branch: Formula | None = None  # replaces the op's own formula for ``branch``
    holds: Formula | None = None  # a condition on operands that must be Python numbers
    random: bool = False  # ``branch`` is drawn, which no kernel can do
    error_bounds: Mapping[str, float] = field(default_factory=dict)

    def serves(self, call: Call) -> bool:
        if any(name not in self.gradients for name in call.wanted):
            return False
        if self.holds is None:
            return True
        known = all(name in call.constants for name in reads(self.holds))
        return known and call_by_name(self.holds, call.constants)


@dataclass(frozen=True, eq=False)
class Pointwise:
    name: str
    value: Formula
    rules: Mapping[str, Rule]  # the default first
    branch: Formula | None = None
    operands: Sequence[str] = ("x",)  # the numeric ones; masks and keys pass through unconverted
    keeps_integers: bool = False
    promotes: bool = True  # otherwise a floating x alone decides the result's dtype

    def declare(self, **record: Any) -> Op:
        """Register one of the library's ops."""
        POINTWISE[self.name] = self
        return register(self.record(**record))

    def record(self, **fields: Any) -> Op:
        """The op, with ``fields`` as the remaining fields of ``Op``."""
        residuals = {
            name: Residual(
                functools.partial(self._save, rule),
                functools.partial(self._backward, rule),
                recomputes=name in ("input", "key"),
                cheap_on_gpu=self.branch is None,
                pins_output=name == "output" and self.branch is None,
                error_bounds=rule.error_bounds,
            )
            for name, rule in self.rules.items()
        }
        return Op(self.name, self.forward, residuals, self._check, **fields)

    def pull_back(self, values: Values) -> Array:
        """The gradient of ``x``, from ``g``, the operands and the settings."""
        known = (
            values
            if self.branch is None
            else {**values, "branch": call_by_name(self.branch, values)}
        )
        return call_by_name(self.rules["input"].gradients["x"], known)

    def _check(self, values: Values) -> None:
        names = [name for name in (*self.operands, "mask") if values.get(name) is not None]
        check_broadcast(self.name, {name: values[name] for name in names})

    def forward(self, values: Values) -> Array:
        return self._evaluate(values)["out"]

    def _evaluate(self, values: Values) -> Values:
        """``values`` in the compute dtype, together with ``branch`` and ``out``."""
        numeric = {name: values[name] for name in self.operands if values[name] is not None}
        dtype = working = jnp.result_type(*numeric.values())
        if jnp.issubdtype(dtype, jnp.floating) or not self.keeps_integers:
            dtype, working = float_dtype(dtype), compute_dtype(dtype)
        if not self.promotes and jnp.issubdtype(jnp.result_type(values["x"]), jnp.floating):
            dtype = jnp.result_type(values["x"])
        known = {**values, **{name: cast(value, working) for name, value in numeric.items()}}
        if self.branch is not None:
            known["branch"] = call_by_name(self.branch, known)
        return known | {"out": cast(call_by_name(self.value, known), dtype)}

    def _choose(self, preferred: Rule, call: Call) -> Rule:
        for rule in (preferred, *self.rules.values()):
            if rule.serves(call):
                return rule
        accepted = f"declared, under one residual, for all of {', '.join(call.wanted)}"
        got = {name: list(rule.gradients) for name, rule in self.rules.items()}
        reject(self.name, "gradients", accepted, got, TypeError)

    def _save(self, preferred: Rule, call: Call, values: Values) -> Saved:
        rule, known = self._choose(preferred, call), self._evaluate(values)
        needed = _read_by_gradients(rule, call)
        made = {}
        if "branch" in needed and rule.bits:
            branch = call_by_name(rule.branch, known) if rule.branch else known["branch"]
            made["branch"] = pack(branch, rule.bits)
        elif "branch" in needed:
            needed |= set(reads(rule.branch or self.branch))
        available = {name: values[name] for name in call.types} | {"out": known["out"]}
        return Saved(known["out"], {n: a for n, a in available.items() if n in needed}, made)

    def _backward(self, preferred: Rule, call: Call, saved: Values, g: Array) -> Values:
        rule = self._choose(preferred, call)
        branch = rule.branch or self.branch
        arrays = {**saved, "g": g}
        if rule.random and branch is not None:
            arrays["branch"] = call_by_name(branch, {**call.constants, **arrays})
            del arrays["key"]

        def gradients(values: Values) -> Values:
            if branch and "branch" not in values and "branch" in _read_by_gradients(rule, call):
                values = {**values, "branch": call_by_name(branch, values)}
            return {name: call_by_name(rule.gradients[name], values) for name in call.wanted}

        return call.fuse(gradients, arrays)


POINTWISE: dict[str, Pointwise] = {}


def _read_by_gradients(rule: Rule, call: Call) -> set[str]:
    return {name for operand in call.wanted for name in reads(rule.gradients[operand])}


def passed(g: Array, branch: Array) -> Array:
    """``g`` where ``branch`` holds. Selecting, unlike multiplying by 0, stops NaN and inf."""
    return select(branch, g, 0)


def blocked(g: Array, branch: Array) -> Array:
    return select(branch, 0, g)
