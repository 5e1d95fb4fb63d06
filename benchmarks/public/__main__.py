"""Stock, ``lean`` and an expert's edit on other people's models: ``make public-models``."""

import argparse
import json
import re
import sys
import warnings

import jax

import jaxops
from benchmarks.public import measure, old_names
from benchmarks.public.models import MODELS, Model
from benchmarks.public.tables import JSON, Figures, stored, tables
from benchmarks.tables import publish

_THIRD = 1 / 3


def _measured(model: Model) -> Figures:
    check = measure.checked(model.build(True), _THIRD)
    program = model.build(False)
    types = measure.argument_types(program)
    losses = {
        "stock": program.loss,
        "lean": jaxops.lean(program.loss),
        "third": jaxops.lean(program.loss, recompute=_THIRD),
        "by hand": program.by_hand,
    }
    found = {name: measure.compiled(loss, types) for name, loss in losses.items()}
    if unchecked := {*found["lean"]["means"], *found["third"]["means"]} - {*check["means"]}:
        raise AssertionError(f"the gradients were not checked with {unchecked}")
    return {"package": model.package, "size": model.size, "check": check, **found}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help='a pattern for names, such as "BERT|T5"')
    parser.add_argument("--write", action="store_true", help="update these rows in the tables")
    options = parser.parse_args()
    names = [name for name in MODELS if re.search(options.only, name, re.I)]
    if not names:
        parser.error(f"{options.only!r} matches none of {', '.join(MODELS)}")
    old_names.restore()
    jax.config.update("jax_num_cpu_devices", 8)
    warnings.filterwarnings("error", "jaxops.lean")  # It would pass the check by doing nothing.
    results = {}
    for number, name in enumerate(names, 1):
        print(f"{number} of {len(names)}: {name}", file=sys.stderr)
        results[name] = _measured(MODELS[name])
        jax.clear_caches()
        if options.write:
            known = stored() | results
            in_order = {name: known[name] for name in MODELS if name in known}
            JSON.write_text(json.dumps(in_order) + "\n", "utf-8")
    for page, place, table in tables(stored() if options.write else results):
        publish(page, place, table, options.write)


if __name__ == "__main__":
    main()
