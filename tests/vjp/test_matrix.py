"""Every op under every check of jaxops.testing.

Values and finite differences are checked for each sample and residual. For the other checks an
op's samples and residuals take turns, and `--full` runs every combination.
"""

import functools

import pytest

from jaxops.testing._catalogue import subject_for, variants
from jaxops.testing._suite import CHECKS
from jaxops.vjp.core.record import OPS
from tests.helpers import matrix_cell

pytestmark = pytest.mark.usefixtures("quick_compile")

shared_subject = functools.lru_cache(maxsize=2)(subject_for)


def applies(check, op, sample, residual):
    draws = [draw for draw in op.samples[sample].values() if hasattr(draw, "kind")]
    return {
        "finite_differences": not op.straight_through and op.residuals[residual].exact,
        "one_argument_at_a_time": sum(draw.kind == "float" for draw in draws) > 1,
        "explicit_feature_sharding": any("features" in draw.shape for draw in draws),
    }.get(check, True)


def cells():
    for number, op in enumerate(OPS.values()):
        own = [variant for variant in variants() if variant[0] is op]
        for variant in own:
            _, sample, residual = variant
            for turn, check in enumerate(CHECKS, start=number):
                if applies(check, *variant):
                    eligible = [other for other in own if applies(check, *other)]
                    always = check in ("values", "finite_differences")
                    quick = always or variant == eligible[turn % len(eligible)]
                    name = f"{op.name}-{sample}-{residual}-{check}"
                    yield matrix_cell(variant, check, id=name, quick=quick)


@pytest.mark.parametrize(("variant", "check"), list(cells()))
def test_op(variant, check):
    CHECKS[check](shared_subject(*variant))
