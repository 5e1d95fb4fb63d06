"""In tiles that are forced small, any program gives stock JAX's values and gradients in float64."""

import functools

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from jaxops._lean.plans import listening
from tests.helpers import normal
from tests.support.lean import assert_close_to_stock, results, tiles_in, with_small_tiles
from tests.support.wide_programs import ENDS, PLACES, PROGRAMS, ROWS, STARTS, WIDTH, run
from tests.tiers import examples

pytestmark = pytest.mark.usefixtures("quick_compile")
SETTINGS = {
    "count": st.sampled_from([3, 2, 7, ROWS]),
    "recompute": st.sampled_from([2.0, 0.0]),
    "plan": st.sampled_from([-1, -2, -3, -4]),
}
PLAIN = {"start": "product", "steps": [("gelu", 0, 0)], "end": "mean", "place": "plain"}


def check(program, count=3, recompute=2.0, plan=-1):
    """It gives the areas that were tiled."""
    stock = functools.partial(run, program)
    with jax.enable_x64(True), with_small_tiles(count, plan), listening() as plans:
        args = *normal((ROWS, WIDTH), (ROWS, WIDTH), dtype=float), jax.random.key(0)
        ours = results(jaxops.lean(stock, recompute=recompute), *args)
        assert_close_to_stock(ours, stock, args, 1e-11)
    return tiles_in(plans.values())


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    "change",
    [
        *({"start": name} for name in STARTS),
        *({"end": name} for name in ENDS if name != "nearest"),
        *({"place": name} for name in PLACES),
    ],
    ids=str,
)
def test_each_part_is_tiled(change):
    assert check(PLAIN | change)


def test_a_minimum_over_all_tiles_is_not_looked_for_in_a_second_loop():
    """That loop could round differently, and then find no entry equal to it."""
    assert not check(PLAIN | {"end": "nearest"})


@examples(quick=6, full=150)
@given(PROGRAMS, st.fixed_dictionaries(SETTINGS))
def test_programs(program, chosen):
    check(program, **chosen)
