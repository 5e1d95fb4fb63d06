"""Max-pools and the CPU's slow convolutions are replaced, and keep their meaning."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from tests.helpers import normal
from tests.support.lean import assert_agrees, ops_in

pytestmark = pytest.mark.usefixtures("quick_compile")

POOLS = {
    "2×2": ((1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
    "overlapping": ((1, 3, 3, 1), (1, 2, 2, 1), "SAME"),
    "channels first": ((1, 1, 3, 2), (1, 1, 1, 2), "SAME"),
    "one axis": ((1, 3, 1, 1), (1, 1, 1, 1), "SAME"),
    "the batch too": ((2, 2, 1, 1), (1, 2, 1, 1), "VALID"),
    "uneven padding": ((1, 2, 3, 1), (1, 1, 2, 1), ((0, 0), (1, 0), (0, 2), (0, 0))),
}


@pytest.mark.parametrize("name", POOLS)
def test_a_pool_sends_ties_where_stock_does(name):
    def pool(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, *POOLS[name])

    x = jnp.round(*normal((3, 9, 8, 4)))
    assert "max_pool" in ops_in(pool, x)
    assert_agrees(pool, x, tolerance=1e-6)


def test_a_pool_with_windows_of_padding_alone():
    def pool(x):
        return lax.reduce_window(x, -jnp.inf, lax.max, (1, 2), (1, 2), [(0, 0), (2, 3)])

    assert_agrees(pool, *normal((2, 9)), tolerance=1e-6)


def test_a_pool_with_masked_positions():
    def pool(x):
        masked = jnp.where(jnp.arange(9)[:, None] < 3, -jnp.inf, x)
        return lax.reduce_window(masked, -jnp.inf, lax.max, *POOLS["overlapping"])

    assert_agrees(pool, *normal((1, 9, 9, 2)), tolerance=1e-6)


@pytest.mark.parametrize(
    ("layout", "shapes"),
    [
        (("NHWC", "HWIO", "NHWC"), [(2, 9, 8, 6), (3, 3, 1, 6)]),
        (("NCHW", "OIHW", "NCHW"), [(2, 6, 9, 8), (12, 1, 3, 3)]),
    ],
    ids=["channels last", "channels first"],
)
@pytest.mark.parametrize("strides", [(1, 1), (2, 1)])
def test_a_depthwise_convolution(layout, shapes, strides):
    def convolve(x, kernel):
        return lax.conv_general_dilated(x, kernel, strides, "SAME", None, None, layout, 6)

    assert ("conv" in ops_in(convolve, *normal(*shapes))) == (jax.default_backend() == "cpu")
    assert_agrees(convolve, *normal(*shapes))


def test_a_transposed_convolution_is_left_alone():
    def convolve(x, kernel):
        return lax.conv_transpose(x, kernel, (2, 2), "SAME")

    operands = normal((2, 5, 5, 1), (3, 3, 1, 4))
    assert not ops_in(convolve, *operands)
    assert_agrees(convolve, *operands)
