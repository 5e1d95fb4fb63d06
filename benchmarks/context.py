"""The longest sequence for Llama 3.1 8B with LoRA on one H100: ``python -m benchmarks.context``.

Each length is compiled, and none is run.
"""

import argparse
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import optax

import jaxops
from benchmarks.tables import PLANNER, markdown, publish
from jaxops._lean.guards import PinnedMemoryWarning
from jaxops._report import compiler
from jaxops._report.cards import GPUS
from jaxops._report.measure import live_product_flops
from jaxops._report.step import GradientStep, gradient_step
from jaxops._report.traced import TracedStep
from tests.support.models.long_context import Llama

_CARD = GPUS["h100"].memory_bytes
_OPTIMIZER = optax.adamw(1e-4)
_GIB = 2**30


def _step(length: int, model: Llama) -> GradientStep:
    types = model.argument_types(length)
    return gradient_step("context", model.loss, types, 0, False, "h100", _OPTIMIZER)


# The first length to try, the lengths' unit, and the step.
_CONTENDERS: dict[str, tuple[int, int, Callable[[int], GradientStep]]] = {
    "Stock": (2**12, 2**8, lambda n: _step(n, Llama())),
    "`jax.checkpoint` on each layer": (
        2**16,
        2**11,
        lambda n: _step(n, Llama(is_checkpointed=True)),
    ),
    "`lean`": (2**18, 2**14, lambda n: _step(n, Llama()).within(0)),
    "`lean` with offload": (2**20, 2**15, lambda n: _step(n, Llama()).within(0, 2**40)),
}


def _extra_flops(traced: TracedStep, length: int) -> str:
    stock = TracedStep(_step(length, Llama()))
    return f"{live_product_flops(traced.program) / live_product_flops(stock.program) - 1:+.0%}"


def _longest(name: str) -> list[str]:
    """It follows a line through the totals, until a length fits and the next does not."""
    length, unit, step = _CONTENDERS[name]
    fitting, too_long, row = 0, sys.maxsize, []
    while too_long - fitting > unit:
        traced = TracedStep(step(length))
        compiled = traced.compile()
        total, peak = compiler.total_bytes(compiled), compiler.peak_bytes(compiled)
        print(f"{name}: {length:,} tokens need {total / _GIB:.1f} GiB", file=sys.stderr)
        if total <= _CARD:
            sizes = (f"{size / _GIB:.1f}" for size in (total, compiler.host_bytes(compiled)))
            fitting, row = length, [name, f"{length:,}", *sizes, _extra_flops(traced, length)]
        else:
            too_long = length
        guess = int(length * (_CARD - total + peak) / peak) // unit * unit
        length = min(max(guess, fitting + unit), too_long - unit)
    return row


def _fitted() -> Iterator[list[str]]:
    model = Llama()
    for length, memory in ((2**17, "40GiB"), (2**19, "56GiB"), (2**20, "79GiB")):
        options: Any = {"offload": "256GiB", "optimizer": _OPTIMIZER, "target": "h100"}
        fitted: Any = jaxops.fit(
            model.loss, *model.argument_types(length), memory=memory, **options
        )
        sizes = (f"{size / _GIB:.1f}" for size in (fitted.total_bytes, fitted.host_bytes))
        yield [f"{length:,}", memory, *sizes, f"{fitted.recompute:+.0%}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="update results/planner.md")
    page, write = PLANNER, parser.parse_args().write
    warnings.simplefilter("ignore", PinnedMemoryWarning)
    sizes = ["Device, GiB", "Host, GiB"]
    table = markdown(["", "Tokens", *sizes, "Extra FLOPs"], map(_longest, _CONTENDERS))
    publish(page, "longest", table, write)
    publish(
        page, "fitted", markdown(["Tokens", "`memory`", *sizes, "`recompute`"], _fitted()), write
    )
