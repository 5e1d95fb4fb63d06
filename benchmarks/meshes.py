"""A Llama's peak and communication on four H100s: ``python -m benchmarks.meshes``."""

import argparse
from collections.abc import Iterator

import jax.numpy as jnp
from jax.sharding import AxisType

from benchmarks.tables import PLANNER, markdown, publish
from jaxops._report.compiler import devices, peak_bytes
from tests.support.communication import communicated_bytes
from tests.support.models.sharded import LAYOUTS, compile_step, llama

_SHARES = {"Stock": None, "`lean`": 0, "`lean`, `recompute=1/3`": 1 / 3}


def _cells(layout: str, kind: AxisType) -> Iterator[str]:
    is_alone = layout == "one device"
    tokens = 4 if is_alone else 16, 1024
    cards = devices("h100", 4)
    mesh, loss, types = llama(layout, kind, cards, tokens=tokens, width=1024, dtype=jnp.bfloat16)
    stock, *others = (compile_step(mesh, loss, types, share) for share in _SHARES.values())
    yield f"{peak_bytes(stock) / 2**20:,.0f}"
    for step in others:
        sent, stock_sent = (communicated_bytes(each).total() for each in (step, stock))
        share = "" if is_alone else f" ({sent / stock_sent:.2f}×)"
        yield f"{peak_bytes(step) / 2**20:,.0f}{share}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="update results/planner.md")
    write, kinds = parser.parse_args().write, (AxisType.Auto, AxisType.Explicit)
    rows = ([layout, kind.name, *_cells(layout, kind)] for layout in LAYOUTS for kind in kinds)
    publish(PLANNER, "meshes", markdown(["Layout", "Axes", *_SHARES], rows), write)
