import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import jaxops
from tests.helpers import INF, NAN, assert_near, every_way, pull_back, ways
from tests.tiers import examples

pytestmark = pytest.mark.usefixtures("quick_compile")


def by_definition(x, window, strides, pairs, dilation, ceil_mode):
    """For an unbatched, channels-last x: the flat position that wins each window, or None."""
    covered = []
    for size, taps, stride, (before, after), gap in zip(
        x.shape, window, strides, pairs, dilation, strict=False
    ):
        room = before + size + after - (taps - 1) * gap - 1
        starts = list(range(-before, room - before + 1, stride))
        extra = len(starts) * stride - before
        if ceil_mode and room % stride and room > -stride and extra < size:
            starts.append(extra)
        covered.append(
            [[p for p in range(s, s + taps * gap, gap) if 0 <= p < size] for s in starts]
        )
    if not all(map(all, covered)):
        return None
    positions = np.arange(x.size).reshape(x.shape)
    winners = [
        candidates[x.ravel()[candidates].argmax(0), range(x.shape[-1])]
        for taps in itertools.product(*covered)
        for candidates in [positions[np.ix_(*taps)].reshape(-1, x.shape[-1])]
    ]
    return np.array(winners, int).reshape(*map(len, covered), x.shape[-1])


def assert_pools(x, window, strides, pairs, dilation, ceil_mode=False, first=False, **way):
    def pool(x):
        options = {"dilation": dilation, "ceil_mode": ceil_mode, **way}
        if not first:
            return jaxops.max_pool(x, window, strides, pairs, **options)
        x = jnp.moveaxis(x, -1, 0)[None]
        out = jaxops.max_pool(x, window, strides, pairs, layout="channels_first", **options)
        return jnp.moveaxis(out[0], 0, -1)

    winners = by_definition(x, window, strides, pairs, dilation, ceil_mode)
    if winners is None:
        with pytest.raises(ValueError, match="no window lies wholly in it"):
            pool(x)
        return
    g = np.random.default_rng(1).integers(1, 9, winners.shape)
    value, gradient = pull_back(pool, x, cotangent=g)
    np.testing.assert_array_equal(value, x.ravel()[winners])
    np.testing.assert_array_equal(gradient.ravel(), np.bincount(winners.ravel(), g.ravel(), x.size))


@examples(quick=15, full=60)
@given(st.data())
def test_any_geometry_with_ties_nans_and_infinities(data):
    rank = data.draw(st.integers(1, 3))

    def ints(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    size, window, strides, dilation = ints(2, 7), ints(1, 4 - rank // 3), ints(1, 3), ints(1, 2)
    pairs = [data.draw(st.tuples(*[st.integers(0, min(taps, 2))] * 2)) for taps in window]
    values = np.float32([-INF] * 9 + [0, 0, 0, 1, 1, 2, INF, NAN])
    x = np.random.default_rng(0).choice(values, (*size, 3))
    flags, way = (
        data.draw(st.tuples(st.booleans(), st.booleans())),
        data.draw(st.sampled_from(ways("max_pool"))),
    )
    assert_pools(x, window, strides, pairs, dilation, *flags, **way)


@every_way("max_pool")
@pytest.mark.parametrize(
    ("size", "window", "strides", "padding"),
    [((9, 11), (7, 7), (1, 1), 3), ((40, 45), (34, 35), (3, 2), 5), ((310,), (300,), (4,), 2)],
)
def test_windows_past_the_unrolling_limit(size, window, strides, padding, way):
    x = np.random.default_rng(0).integers(0, 400, (*size, 2)).astype(np.float32)
    x[..., 1] = np.where(x[..., 1] > 398, NAN, -INF)
    assert_pools(x, window, strides, [(padding, padding)] * len(size), [1] * len(size), **way)


@given(
    st.integers(1, 9),
    st.integers(1, 4),
    st.integers(1, 3),
    st.sampled_from(["VALID", "SAME", "SAME_LOWER"]),
)
def test_named_padding_against_lax(size, window, stride, padding):
    x = np.random.default_rng(0).normal(size=(2, 2, size, 3)).astype(np.float32)
    expected = lax.reduce_window(x, -INF, lax.max, (1, 1, window, 1), (1, 1, stride, 1), padding)
    np.testing.assert_array_equal(jaxops.max_pool(x, [window], [stride], padding.lower()), expected)


@every_way("max_pool")
@pytest.mark.parametrize(
    ("image", "strides", "padding", "value", "gradient"),
    [
        ([[1, 1], [1, 1]], 2, 0, 1, [[1, 0], [0, 0]]),
        ([[1, NAN], [3, 2]], 2, 0, NAN, [[0, 1], [0, 0]]),
        ([[-INF, -INF], [-INF, -INF]], 2, 1, -INF, 1),
        ([[1, 9, 2], [3, 4, 5]], 1, 0, 9, [[0, 2, 0], [0, 0, 0]]),
    ],
)
def test_who_wins(image, strides, padding, value, gradient, way):
    pool = functools.partial(
        jaxops.max_pool, window_shape=(2, 2), strides=strides, padding=padding, **way
    )
    got = pull_back(pool, jnp.float32(image)[..., None])
    assert_near(got[0], value)
    assert_near(got[1][..., 0], gradient)


def test_an_infinite_cotangent_reaches_only_the_winner():
    _, gradient = pull_back(
        lambda x: jaxops.max_pool(x, (2,)), jnp.float32([[1], [2]]), cotangent=INF
    )
    assert_near(gradient, [[0], [INF]])


def test_overlapping_windows_add_in_float32():
    x = jnp.zeros((1023, 1), jnp.bfloat16).at[511].set(1)
    assert pull_back(lambda x: jaxops.max_pool(x, (512,)), x)[1][511] == 512


def test_the_program_does_not_grow_with_the_window():
    def lines(side):
        loss = jax.grad(lambda x: jaxops.max_pool(x, (side, side)).sum())
        return jax.jit(loss).lower(jnp.ones((1, 2 * side, 2 * side, 1))).as_text().count("\n")

    assert lines(96) == lines(48) < 600
    x = np.random.default_rng(0).normal(size=(100, 100, 1)).astype(np.float32)
    assert_pools(x, (96, 96), (1, 1), [(0, 0)] * 2, (1, 1))


@pytest.mark.parametrize(
    "dtype", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e5m2", "int8", "uint8"]
)
@pytest.mark.parametrize("window", [3, 35])
def test_padding_never_wins_in_any_dtype(dtype, window):
    lowest = (jnp.iinfo if "int" in dtype else jnp.finfo)(dtype).min
    x = jnp.full((40, 1), lowest, dtype)
    assert_near(jaxops.max_pool(x, (window,), 2, "SAME").astype("float32"), float(lowest))


@every_way("max_pool")
@pytest.mark.parametrize(
    ("size", "window", "strides", "pairs", "dilation"),
    [
        ((70,), (70,), (1,), [(0, 0)], (1,)),
        ((70,), (37,), (9,), [(3, 2)], (2,)),
        ((70,), (68,), (1,), [(1, 0)], (1,)),
        ((9, 8), (9, 8), (1, 1), [(0, 0)] * 2, (1, 1)),
        ((9, 8), (9, 4), (1, 1), [(0, 0), (1, 1)], (1, 1)),
    ],
)
def test_windows_about_as_large_as_the_input(size, window, strides, pairs, dilation, way):
    x = np.random.default_rng(0).integers(0, 30, (*size, 3)).astype(np.float32)
    x[..., 1], x[..., 2] = -INF, np.where(x[..., 2] > 26, NAN, 0)
    assert_pools(x, window, strides, pairs, dilation, **way)


@pytest.mark.parametrize("spare", [0, 3])
def test_such_a_window_costs_linear_work(spare):
    def flops(size):
        loss = lambda x: jaxops.max_pool(x, (size - spare,)).sum()  # noqa: E731
        return jaxops.report(loss, jnp.ones((2, size, 8)), target="cpu").flops

    assert flops(2048) <= 5 * flops(512)
