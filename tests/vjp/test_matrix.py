"""Every op under every check of jaxops.testing, and under those for our own ops alone.

Each sample and residual has its values and gradients checked against the reference, and with
`--full` against finite differences too. For each other check, an op's samples and residuals take
turns. Those checks test what the ops share, so the quick tier gives each to only a few ops.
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


def chosen(check, turn, op):
    """The variants of an op that get a check, each with whether it is in the quick tier."""
    eligible = [v for v in variants() if v[0] is op and applies(check, *v)]
    if not eligible:
        return []
    in_turn = eligible[turn % len(eligible)]
    if check == "values":
        return [(variant, True) for variant in eligible]
    is_simple = isinstance(op, ElementwiseOp) and len(draws(op, -1)) == 1
    if check == "finite_differences":
        return [(variant, variant is in_turn and turn % 12 == 0) for variant in eligible]
    return [(in_turn, turn % (61 if is_simple else 17) == 0)]


def cells():
    for number, op in enumerate(OPS.values()):
        for turn, check in enumerate(ALL_CHECKS, start=number):
            for variant, quick in chosen(check, turn, op):
                name = f"{op.name}-{variant[1]}-{variant[2]}-{check}"
                yield matrix_cell(variant, check, id=name, quick=quick)


@pytest.mark.parametrize(("variant", "check"), list(cells()))
def test_op(variant, check):
    ALL_CHECKS[check](shared_subject(*variant))
