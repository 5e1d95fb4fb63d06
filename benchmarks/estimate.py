"""lean's estimate of the peak, beside the compiled one: ``python -m benchmarks.estimate``.

The ordinary programs are compiled here. The models' peaks are those of ``benchmarks.memory``.
"""

import argparse
import functools
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import memory
from benchmarks.tables import RESULTS, markdown, publish
from jaxops._lean import pipeline
from jaxops._lean.plans import listening
from jaxops._lean.search.variant import Variant
from jaxops._report import cudnn
from jaxops._report.compiler import peak_bytes, tracing_for
from tests.support.models import FULL, SMALL
from tests.support.models.style import Style
from tests.support.models.transformers import opaque_attention
from tests.support.ordinary import PROGRAMS

_SHARES = {"stock": None, "lean": 0, "lean 0.1": 0.1, "lean 1/3": 1 / 3}
_DTYPES = {"h100": jnp.bfloat16, "cpu": jnp.float32}
_MODELS = {"h100": FULL, "cpu": SMALL}


class Peak(NamedTuple):
    compiled: int
    estimated: int


Row = dict[str, Peak | None]  # This is by contender. None stands for a program left unchanged.


def _row(
    target: str, step: Callable[[float | None], Any], types: Any, known: dict[str, int]
) -> Row:
    """``step`` takes lean's ``recompute``. Without ``known`` peaks, each program is compiled."""

    def compiled(name: str, traced: jax.stages.Traced) -> int:
        return known[name] if known else peak_bytes(cudnn.lower_with_stand_in(traced)[0].compile())

    row: Row = {"stock": None}
    with tracing_for(target, *types) as placed, cudnn.assumed():
        for name in (name for name in [*_SHARES][1:] if name in (known or _SHARES)):
            with listening() as plans:
                traced = jax.jit(step(_SHARES[name])).trace(*placed)
            ((jaxpr, plan),) = plans.items()
            row[name] = None if plan.changes_nothing else Peak(compiled(name, traced), plan.peak)
        plain = pipeline.differentiate(jaxpr, plan.joint.argnums)
        assert plain is not None
        stock = compiled("stock", jax.jit(step(None)).trace(*placed))
        row["stock"] = Peak(stock, Variant(plain, (), plan.region).unscheduled.peak)
    return row


def _program_row(target: str, name: str) -> Row:
    loss, types = PROGRAMS[name](1, _DTYPES[target])

    def step(share: float | None) -> Any:
        return jax.value_and_grad(loss if share is None else jaxops.lean(loss, recompute=share))

    return _row(target, step, types, {})


def _model_row(target: str, name: str) -> Row:
    model = _MODELS[target][name]
    attention = None if target == "cpu" else opaque_attention
    style = functools.partial(Style, dtype=_DTYPES[target], fused_attention=attention)
    stored = memory.stored()[f"{target}: {name}"]
    known = {each: stored[each]["peak_bytes"] for each in _SHARES if each in stored}
    types = model.argument_types(style())
    return _row(target, lambda share: model.step(style(recompute=share)), types, known)


def _table(rows: dict[str, Row]) -> str:
    def cell(row: Row, name: str) -> str:
        if (peak := row.get(name)) is None:
            return "unchanged" if name in row else ""
        return f"{peak.compiled / 2**20:,.1f} ({peak.estimated / 2**20:,.1f})"

    cells = ([title, *(cell(row, name) for name in _SHARES)] for title, row in rows.items())
    return markdown(["Program", *_SHARES], cells)


def _summary(target: str, rows: dict[str, Row]) -> list[str]:
    peaks = {peak for row in rows.values() for peak in row.values() if peak}
    errors = [abs(peak.estimated / peak.compiled - 1) for peak in peaks]
    spread = (f"{error:.0%}" for error in np.quantile(errors, [0.5, 0.75, 0.9, 1]))
    worst = max(ratio for row in rows.values() for ratio in _shares_of_stock(row))
    return [target.upper(), str(len(peaks)), *spread, f"{worst:.2f}×"]


def _shares_of_stock(row: Row) -> Iterator[float]:
    stock, *others = row.values()
    assert stock is not None
    return ((peak or stock).compiled / stock.compiled for peak in others)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--only", default="", help='a pattern, such as "h100: label"')
    choice.add_argument("--write", action="store_true", help="update the tables")
    options = parser.parse_args()
    summaries = []
    for target, models in _MODELS.items():
        jobs = dict.fromkeys(PROGRAMS, _program_row) | dict.fromkeys(models, _model_row)
        rows = {}
        for name, job in jobs.items():
            if re.search(options.only, f"{target}: {name}", re.I):
                rows[name] = job(target, name)
                print(target, _table({name: rows[name]}).splitlines()[-1], file=sys.stderr)
                jax.clear_caches()
        if rows:
            publish(f"{RESULTS}/estimate.md", target, _table(rows), options.write)
            summaries.append(_summary(target, rows))
    header = ["For", "Plans", "Median error", "75%", "90%", "Largest", "Highest peak over stock's"]
    publish(f"{RESULTS}/estimate.md", "estimate", markdown(header, summaries), options.write)


if __name__ == "__main__":
    main()
