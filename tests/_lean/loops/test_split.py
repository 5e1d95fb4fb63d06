"""A split covers each step once, and holds about as little as the closed form allows."""

from hypothesis import given, settings
from hypothesis import strategies as st

from jaxops._lean.loops.split import Sizes, Split, best_split

LENGTHS = st.integers(1000, 10**6) | st.sampled_from([1009, 8191, 65537, 999983])
SIZES = st.builds(Sizes, st.integers(1000, 4000), st.integers(500, 20_000), st.just(1))


@given(st.integers(0, 300), st.integers(1, 5), SIZES, st.integers(0, 300), st.integers(1, 9))
def test_it_covers_each_step_once_within_the_allowance(length, levels, sizes, most, unroll):
    if split := best_split(length, levels, sizes, most, unroll, has_tail=True):
        assert split.nested + split.tail == length
        assert split.nested <= most and len(split.lengths) == levels + 1


@settings(max_examples=60)
@given(LENGTHS, st.integers(1, 3), SIZES)
def test_it_is_near_the_bound_of_the_means(length, levels, sizes):
    """The levels' bytes have a fixed product, so their sum is least where they are equal.

    The tail comes on top. Deep loops have few lengths to choose from, so it may be longer there.
    """
    split = best_split(length, levels, sizes, length, unroll=1, has_tail=True)
    each = (length * sizes.state**levels * sizes.residuals) ** (1 / (levels + 1))
    assert sizes.held(split) <= 1.2 * (levels + 1) * each + 2**levels * sizes.residuals


def test_a_loop_with_no_state_runs_one_step_again_at_a_time():
    assert best_split(997, 1, Sizes(0, 100, 1), 997, 1, has_tail=True) == Split((997, 1), 0)


def test_the_innermost_loop_is_a_multiple_of_the_unrolling():
    assert best_split(8191, 1, Sizes(100, 100, 1), 8191, 7, has_tail=True).lengths[-1] % 7 == 0
