"""Every op under every check of jaxops.testing, and under those for our own ops alone.

`--full` runs every combination. Otherwise values are checked for each sample and residual, and
finite differences for each residual. The other checks take turns: an op gets every eighth, and the
elementwise ops of one array, which differ only in their formulas, every eighteenth.
"""

import functools

import pytest

from jaxops.testing._catalogue import subject_for, variants
from jaxops.vjp.core.record import OPS, Draw
from jaxops.vjp.elementwise.rules import ElementwiseOp
from tests.helpers import matrix_cell
from tests.support.checks import ALL_CHECKS

pytestmark = pytest.mark.usefixtures("quick_compile")

shared_subject = functools.lru_cache(maxsize=2)(subject_for)


def draws(op, sample):
    return [value for value in op.samples[sample].values() if isinstance(value, Draw)]


def applies(check, op, sample, residual):
    drawn = draws(op, sample)
    several_floats = sum(draw.kind == "float" for draw in drawn) > 1
    return {
        "finite_differences": not op.straight_through and op.residuals[residual].exact,
        "one_argument_at_a_time": several_floats,
        "nested_vmap": several_floats,
        "mixed_sharding": sum(draw.shape != () for draw in drawn) > 1,
        "explicit_feature_sharding": any("features" in draw.shape for draw in drawn),
    }.get(check, True)


def quick_variants(check, turn, op, eligible):
    if check == "values":
        return eligible
    if check == "finite_differences":
        by_residual = [[v for v in eligible if v[2] == name] for name in op.residuals]
        return [found[(turn + i) % len(found)] for i, found in enumerate(by_residual) if found]
    period = 9 if isinstance(op, ElementwiseOp) and len(draws(op, -1)) == 1 else 4
    if check != "debug_modes" and turn % (2 * period):
        return []
    return [eligible[turn // period % len(eligible)]]


def cells():
    for number, op in enumerate(OPS.values()):
        own = [variant for variant in variants() if variant[0] is op]
        for variant in own:
            for turn, check in enumerate(ALL_CHECKS, start=number):
                if applies(check, *variant):
                    eligible = [other for other in own if applies(check, *other)]
                    quick = variant in quick_variants(check, turn, op, eligible)
                    name = f"{op.name}-{variant[1]}-{variant[2]}-{check}"
                    yield matrix_cell(variant, check, id=name, quick=quick)


@pytest.mark.parametrize(("variant", "check"), list(cells()))
def test_op(variant, check):
    ALL_CHECKS[check](shared_subject(*variant))
