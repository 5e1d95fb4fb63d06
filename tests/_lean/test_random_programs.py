"""Any plan for any program gives stock JAX's values and gradients, with NaN and inf in place."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from jaxops._lean.explain import with_children
from jaxops._lean.graph.rules import RULES
from jaxops._lean.options import replacements
from jaxops._lean.plan import Fate
from jaxops._lean.plans import listening
from tests.helpers import normal
from tests.support.lean import (
    assert_close_to_stock,
    each_flag,
    results,
    taking_plan,
    with_a_host,
    with_flag,
    with_small_tiles,
)
from tests.support.programs import ENDINGS, SIDE, programs, run
from tests.tiers import examples

pytestmark = pytest.mark.usefixtures("quick_compile")
TOLERANCE = 1e-11

CASES = st.fixed_dictionaries(
    {
        "program": programs(),
        "ending": st.just("none") | st.sampled_from(list(ENDINGS)),
        "recompute": st.sampled_from([1.0, 0.1, 0.0]),
        "plan": st.integers(-8, 8),
        "has_ties": st.booleans(),
        "offload": st.sampled_from([0, "1GB"]),
    }
)
NARROW = st.sampled_from([jnp.bfloat16, jnp.float16])


def function(case, is_stock):
    def ended(x, y, key):
        return ENDINGS[case["ending"]](run(case["program"], x, y, key, is_stock), y)

    options = {name: case[name] for name in ("recompute", "offload")}
    return ended if is_stock else jaxops.lean(ended, **options)


def arguments(case, dtype):
    x, y = normal((SIDE, SIDE), (SIDE, SIDE), dtype=dtype)
    # Halves meet each other, and the kinks of the activations.
    return jnp.round(2 * x) / 2 if case["has_ties"] else x, y, jax.random.key(0)


def with_its_plan(case):
    if case["ending"] == "none":
        return taking_plan(case["plan"])
    return with_small_tiles(position=case["plan"])


def check(case, flag=None):
    with jax.enable_x64(True), with_its_plan(case), with_a_host():
        stock, args = function(case, is_stock=True), arguments(case, jnp.float64)
        with with_flag(flag):
            ours = results(function(case, is_stock=False), *args)
        assert_close_to_stock(ours, stock, args, TOLERANCE)


def check_narrow(case, dtype):
    """Two roundings of a program differ, so each is judged by its distance from float64's.

    A value within rounding of a kink may fall on either side, where the gradient jumps. So the
    float64 arguments may be any that round to the given ones.
    """
    with jax.enable_x64(True), with_its_plan(case):
        x, y, key = arguments(case, dtype)
        exact = jax.jit(functools.partial(results, function(case, is_stock=True)))
        found = [results(function(case, is_stock), x, y, key) for is_stock in (False, True)]
        truth = exact(x.astype(float), y.astype(float), key)
        nearby = (exact(*pair, key) for pair in rounding_to(x, y))
        assert any(
            jax.tree.all(jax.tree.map(is_as_exact, *found, truth, reference))
            for reference in itertools.chain([truth], nearby)
        )


def rounding_to(*arrays):
    rng, spread = np.random.default_rng(0), float(jnp.finfo(arrays[0].dtype).eps) / 4
    for _ in range(32):
        yield [np.float64(each) * (1 + rng.uniform(-spread, spread, each.shape)) for each in arrays]


def is_as_exact(*leaves):
    """Whether ours is about as near the reference as stock's is to the truth."""
    assert leaves[0].dtype == leaves[1].dtype
    eps = float(jnp.finfo(leaves[0].dtype).eps)
    ours, stock, truth, _ = wide = [np.asarray(leaf, np.float64) for leaf in leaves]
    is_finite = np.isfinite(stock) & np.isfinite(truth)
    assert np.isfinite(ours[is_finite]).all()
    assert not np.isfinite(ours[~np.isfinite(stock) & ~np.isfinite(truth)]).any()
    ours, stock, truth, reference = (each[is_finite] for each in wide)
    our_error, stock_error, size = map(np.linalg.norm, (ours - reference, stock - truth, truth))
    return our_error <= 3 * stock_error + 4 * eps * size


@examples(quick=2, full=100)
@given(CASES)
def test_programs(case):
    check(case)


# Each choice of a plan, with a step or an ending that invites it.
BODY = [("product", 0, 1), ("gelu", 0, 0), ("where", 0, 1)]
INVITATIONS = {
    "max_pool": ("pool", 0, 0),
    "conv": ("depthwise", 0, 1),
    "dot_product_attention": ("attention", 0, 1),
    "tiles": "a head",
    "scan": ("scan", 0, 1, BODY),
    "nested loops": ("long loop", 0, 1, BODY),
    "cond": ("cond", 0, 1, BODY),
    "shard_map": ("shard_map", 0, 1, BODY),
    "jit": ("jit with shardings", 0, 1, BODY),
    "remat2": ("checkpoint", 0, 1, [("attention", 0, 1)]),
    Fate.PACK: ("dropout", 0, 0),
    Fate.REPEAT: ("gelu", 0, 0),
    Fate.OFFLOAD: [("dense", 0, 1), ("noise", 0, 0), ("row_max", 0, 0)] * 4,
}


def test_every_option_has_an_invitation():
    bodies = {name for name, rule in RULES.items() if rule.plans_bodies} - {"checkpoint"}
    ops = {name for name, _ in replacements._MATCHERS.values()} | {"tiles", "nested loops"}
    assert set(INVITATIONS) == bodies | ops | set(Fate) - {Fate.SAVE}


@pytest.mark.parametrize("choice", INVITATIONS, ids=str)
@examples(quick=1, full=2)
@given(case=CASES)
def test_a_program_that_takes_each_option(choice, case):
    if isinstance(invitation := INVITATIONS[choice], str):
        case = case | {"ending": invitation}
    else:
        # An ending's tiles could take in the whole program, with the step.
        steps = invitation if isinstance(invitation, list) else [invitation]
        case = case | {"program": [*case["program"], *steps], "ending": "none"}
    with listening() as plans:
        check(case | {"recompute": 1.0, "plan": -1, "offload": 2**30 * (choice is Fate.OFFLOAD)})
    parts = [part for plan in plans.values() for part, _ in with_children(plan)]
    taken = {option.name for part in parts for option in part.options}
    assert choice in taken.union(*((part.fates or {}).values() for part in parts))


@examples(quick=1, full=40)
@given(CASES, NARROW)
def test_programs_in_16_bits(case, dtype):
    check_narrow(case, dtype)


def test_a_kink_within_rounding_of_attention_s_result():
    """One input of the ReLU is 1e-4 in float64. Fused attention rounds it to below 0."""
    program = [("attention", 1, 0), ("add", 0, 0), ("add", 0, 0), ("relu", 0, 0)]
    case = {"ending": "none", "recompute": 1.0, "plan": -1, "has_ties": False, "offload": 0}
    check_narrow(case | {"program": program}, jnp.float16)


@each_flag
@examples(quick=1, full=10)
@given(CASES)
def test_programs_under_jax_s_next_defaults(flag, case):
    check(case, flag)
