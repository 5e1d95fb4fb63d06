"""Arithmetic, with a loop's body counted once per iteration where XLA counts it once."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import jaxpr_as_fun, jaxprs_in_params

from jaxops._lean.emit.storage import IDLE_LOOP
from jaxops._report.compiler import compile_for, lower_for


def _counted(compiled: Any) -> float | None:
    analysis = compiled.cost_analysis()
    return None if analysis is None else max(analysis.get("flops", 0.0), 0.0)


def _loops(jaxpr: Any, mapped: bool = False) -> Iterator[Any]:
    """The outermost scans' parameters, and None for each loop that cannot be counted."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in ("scan", "while"):
            yield equation.params if name == "scan" and not mapped else None
        elif equation.params.get("name") != IDLE_LOOP:
            for inner in jaxprs_in_params(equation.params):
                yield from _loops(inner, mapped or name == "shard_map")


def count_flops(compiled: Any, jaxpr: Any, target: str | None) -> tuple[float | None, bool]:
    """The count for the program made from ``jaxpr``, and whether it has every iteration."""
    total, complete = _counted(compiled), True
    if total is None:
        return None, True
    for loop in _loops(jaxpr):
        if loop is None:
            complete = False
            continue
        length, body = loop["length"], loop["jaxpr"]
        unrolled = loop["unroll"] or length
        if uncounted := length - min(length, unrolled + length % max(unrolled, 1)):
            program = compile_for(target, lower_for(target, jaxpr_as_fun(body), *body.in_avals))
            each, all_inside = count_flops(program, body, target)
            total, complete = total + uncounted * (each or 0), complete and all_inside
    return total, complete
