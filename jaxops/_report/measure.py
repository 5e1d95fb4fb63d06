"""Compiles a step, and gathers its report and those of its remedies."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxops._base import compat
from jaxops._base.sizes import limit_text
from jaxops._lean.api import lean
from jaxops._lean.graph.rules import product_flops
from jaxops._lean.guards import OverBudgetError, over_the_cap
from jaxops._lean.plan import Plan
from jaxops._report import compiler
from jaxops._report.flops import count_flops
from jaxops._report.plan import summarise
from jaxops._report.results import Report, variable_name
from jaxops._report.step import GradientStep
from jaxops._report.timeline import live_bytes
from jaxops._report.traced import TracedStep, announcing
from jaxops._report.traffic import traffic

_ESTIMATE = "An estimate, compiled without that card and so without its autotuning."
_PER_DEVICE = "The peak and the totals are for each of {} devices. The saved arrays are whole."
_CUDNN = "cuDNN's attention is an estimate: a stand-in holds its arrays, but not its workspace."
_UNCOUNTED = "The FLOPs count the body of a while loop, or of a scan under shard_map, only once."
_BUDGETS = 3  # Remedies try this many, evenly spaced from lean's own peak to its lowest.
_ANY_HOST = 2**50


def measure(traced: TracedStep, also_undonated: bool = False) -> Report:
    step, compiled = traced.step, traced.compile()
    program, stood_in = traced.program, traced.stood_in
    flops, complete = (
        (None, True) if stood_in else count_flops(compiled, program.jaxpr, step.target)
    )
    target, devices = step.target or jax.default_backend(), traced.devices
    host = compiler.host_bytes(compiled)
    caveats = {
        _ESTIMATE: step.target not in (None, "cpu"),
        _PER_DEVICE.format(devices): devices > 1,
        _CUDNN: stood_in,
        _UNCOUNTED: not complete,
        over_the_cap(host): True,
    }
    undonated = traced.compile(donates=False) if step.optimizer and also_undonated else None
    return Report(
        step.name,
        target,
        compiler.peak_bytes(compiled),
        compiler.total_bytes(compiled),
        flops,
        *traced.saved(),
        caveats=tuple(text for text, applies in caveats.items() if text and applies),
        product_flops=live_product_flops(program),
        moved_bytes=None if target in ("cpu", "tpu") else _moved_bytes(compiled),
        plan=summarise(traced.plans),
        host_bytes=host,
        breakdown=_breakdown(traced, compiled) if step.optimizer else None,
        undonated_bytes=compiler.total_bytes(undonated) if undonated else None,
        _lean_variants=lambda: _remedies(step),
        _timeline=lambda: live_bytes(TracedStep(step)),
    )


def _breakdown(traced: TracedStep, compiled: jax.stages.Compiled) -> dict[str, int]:
    """The gradients are temporary, and XLA may apply each before it makes the next."""
    parameters, state = map(compiler.bytes_per_device, (traced.trained, traced.state))
    peak = compiler.peak_bytes(compiled)
    return {
        "parameters": parameters,
        "optimiser state": state,
        "gradients": min(parameters, peak),
        "activations": max(peak - parameters, 0),
        "other arguments and results": compiler.total_bytes(compiled) - peak - parameters - state,
    }


def live_product_flops(traced: Any) -> int:
    """Of the matrix products and convolutions whose results are used."""
    return product_flops(compat.without_dead_code(traced.jaxpr))


def _moved_bytes(compiled: jax.stages.Compiled) -> int | None:
    try:
        return traffic(compiled.as_text() or "").bytes
    except NotImplementedError:  # It has a branch, or a loop of unknown length.
        return None


def _remedies(step: GradientStep) -> dict[str, Report]:
    """By the line that the user would write. Each needs less than those with less work."""
    found: dict[str, Report] = {}
    compiled = set()

    def add(**options: Any) -> Plan | None:
        words = [variable_name(step.name), *(f'{name}="{text}"' for name, text in options.items())]
        line = f"jaxops.lean({', '.join(words)})"
        with announcing(f"Compiling {line}"):
            try:
                traced = TracedStep(dataclasses.replace(step, fn=lean(step.fn, **options)))
            except OverBudgetError:
                return None
            if traced.plan_key not in compiled:
                compiled.add(traced.plan_key)
                report = dataclasses.replace(measure(traced), name=line)
                if all(report.temp_bytes < each.temp_bytes for each in found.values()):
                    found[line] = report
        return traced.plan

    if (free := add()) is not None:
        for options in _budgets(step, free):
            add(**options)
    return found


def _budgets(step: GradientStep, free: Plan) -> Iterator[dict[str, str]]:
    lowest = TracedStep(step.within(0)).plan
    assert lowest is not None
    if lowest.ceiling < free.ceiling:
        for memory in np.geomspace(free.ceiling, max(lowest.ceiling, 1), _BUDGETS + 1)[1:]:
            yield {"memory": limit_text(memory)}
    if free.region.target.link:
        offloaded = TracedStep(step.within(0, _ANY_HOST)).plan
        if offloaded is not None and offloaded.work.host:
            yield {
                "memory": limit_text(offloaded.ceiling),
                "offload": limit_text(offloaded.work.host),
            }
