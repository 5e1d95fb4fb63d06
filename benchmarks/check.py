"""Check the generated tables, and try the GPU timing path: ``python -m benchmarks.check``."""

import importlib.util
import json
import sys
from collections.abc import Iterator

from benchmarks import gpu, peer_tables, reference
from benchmarks.public import tables as public
from benchmarks.speed import present
from benchmarks.tables import ROOT, filled
from jaxops import _triton
from tests.support.gpu_cases import Case


def _stale_tables() -> Iterator[str]:
    run = json.loads(present.JSON.read_text("utf-8"))
    tables = [(present.PAGE, name, table) for name, table in present.tables(run).items()]
    tables += public.tables(public.stored())
    tables.append((peer_tables.PAGE, "peer", peer_tables.table(peer_tables.stored())))
    if importlib.util.find_spec("flax"):
        from benchmarks import memory

        tables += memory.tables(memory.stored())
    for page, name, table in [*tables, (reference.PAGE, "ops", reference.table())]:
        if filled(page, name, table) != (ROOT / page).read_text("utf-8"):
            yield f"The table {name!r} in {page} is out of date."


def _untimed_contenders() -> Iterator[str]:
    contenders = ("stock", "xla", "triton") if _triton.is_usable() else ("stock", "xla")
    for op in ("layer_norm", "cross_entropy"):
        _, *cells = gpu.timed_row(Case(op, (8, 128)), contenders, calls=1)
        for contender, cell in zip(contenders, cells, strict=False):
            if not cell.endswith("%)"):
                yield f"benchmarks.gpu gave no time for {op} on {contender}."
    if importlib.util.find_spec("optax"):
        from benchmarks import on_card

        for row in on_card.rows(shrink=32, seconds=0.01, quick=True):
            if not row["`lean`"].endswith("×)"):
                yield f"benchmarks.on_card gave no time for {row['Program']}."


if __name__ == "__main__":
    sys.exit("\n".join([*_stale_tables(), *_untimed_contenders()]) or None)
