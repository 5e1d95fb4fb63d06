"""Compiles a gradient step, as it is or under ``lean``, and gathers its report."""

import contextlib
import dataclasses
import functools
import sys
import threading
from typing import Any

import jax

from jaxops._base import compat
from jaxops._lean.api import lean
from jaxops._lean.graph.rules import product_flops
from jaxops._lean.plans import listening
from jaxops._report import compiler, cudnn
from jaxops._report.flops import count_flops
from jaxops._report.plan import summarise
from jaxops._report.results import Report, variable_name
from jaxops._report.saved import saved_arrays
from jaxops._report.step import GradientStep
from jaxops._report.traffic import traffic

_ESTIMATE = "An estimate, compiled without that card and so without its autotuning."
_PER_DEVICE = "The peak and the totals are for each of {} devices. The saved arrays are whole."
_CUDNN = "cuDNN's attention is an estimate: a stand-in holds its arrays, but not its workspace."
_UNCOUNTED = "The FLOPs count the body of a while loop, or of a scan under shard_map, only once."
_REMEDIES = (0, 0.05, 0.15, 1 / 3)
_SECONDS_IN_SILENCE = 2.0


def measure(step: GradientStep) -> Report:
    has_card = step.target is None and jax.default_backend() == "gpu"
    with (
        compiler.tracing_for(step.target, *step.arguments()) as (trained, others),
        contextlib.nullcontext() if has_card else cudnn.assumed(),
    ):
        mesh = compiler.mesh_in((trained, others))
        if mesh is not None and step.target is None:
            compiler.check_is_concrete(step.owner, mesh)
        arrays, parameters = saved_arrays(lambda *args: step.loss(*args)[0], trained, others)
        # An optimiser needs each gradient where its parameter is.
        placed = None if mesh is None else (None, jax.tree.map(compiler.named_sharding, trained))
        gradient = jax.jit(jax.value_and_grad(step.loss, has_aux=True), out_shardings=placed)
        with listening() as plans:
            traced = gradient.trace(trained, others)
        lowered, stood_in = (
            (traced.lower(), False) if has_card else cudnn.lower_with_stand_in(traced)
        )
        compiled = compiler.compile_for(step.target, lowered)
    flops, complete = (None, True) if stood_in else count_flops(compiled, traced.jaxpr, step.target)
    target, devices = step.target or jax.default_backend(), 1 if mesh is None else mesh.size
    caveats = {
        _ESTIMATE: step.target not in (None, "cpu"),
        _PER_DEVICE.format(devices): devices > 1,
        _CUDNN: stood_in,
        _UNCOUNTED: not complete,
    }
    return Report(
        step.name,
        target,
        compiler.peak_bytes(compiled),
        compiler.total_bytes(compiled),
        flops,
        arrays,
        parameters,
        tuple(text for text, applies in caveats.items() if applies),
        live_product_flops(traced),
        None if target in ("cpu", "tpu") else _moved_bytes(compiled),
        summarise(plans.values()),
        lambda: _remedies(step),
    )


def live_product_flops(traced: Any) -> int:
    """Of the matrix products and convolutions whose results are used."""
    return product_flops(compat.without_dead_code(traced.jaxpr))


def _moved_bytes(compiled: jax.stages.Compiled) -> int | None:
    try:
        return traffic(compiled.as_text() or "").bytes
    except NotImplementedError:  # It has a branch, or a loop of unknown length.
        return None


def lean_line(step: GradientStep, recompute: float) -> str:
    """What the user would write."""
    share = {1 / 3: "1/3", 2 / 3: "2/3"}.get(recompute, f"{recompute:g}")
    return f"jaxops.lean({variable_name(step.name)}" + (
        f", recompute={share})" if recompute else ")"
    )


def measure_lean(step: GradientStep, recompute: float, progress: str) -> Report:
    """If the compile is slow, this says what it is waiting for."""
    line = lean_line(step, recompute)
    announce = functools.partial(
        print, f"Compiling {line}, {progress}", file=sys.stderr, flush=True
    )
    timer = threading.Timer(_SECONDS_IN_SILENCE, announce)
    timer.start()
    try:
        found = measure(dataclasses.replace(step, fn=lean(step.fn, recompute=recompute)))
    finally:
        timer.cancel()
    return dataclasses.replace(found, name=line)


def _remedies(step: GradientStep) -> dict[str, Report]:
    return {
        lean_line(step, share): measure_lean(step, share, f"{number} of {len(_REMEDIES)}")
        for number, share in enumerate(_REMEDIES, 1)
    }
