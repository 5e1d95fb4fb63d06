"""A product that reads a transposed input gives the same in tiles, whatever the order of axes."""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.helpers import normal
from tests.support.lean import assert_agrees, tiled, with_small_tiles
from tests.tiers import examples

pytestmark = pytest.mark.usefixtures("quick_compile")
# The sizes are equal, so that no confusion of two axes shows in a shape.
SHAPE = 5, 5, 5, 5
ORDERS = st.permutations(range(4))


@examples(quick=3, full=8)
@given(ORDERS, ORDERS)
@example([1, 0, 3, 2], [2, 0, 1, 3])
def test_any_transposes(left, right):
    def loss(x, y):
        wide = jnp.einsum("bsij,bksl->bijkl", x.transpose(left), y.transpose(right))
        return jnp.sin(wide + jnp.arange(wide.size).reshape(wide.shape)).mean()

    with jax.enable_x64(True), with_small_tiles(2):
        operands = normal(SHAPE, SHAPE, dtype=float)
        assert tiled(loss, *operands)
        assert_agrees(loss, *operands, tolerance=1e-12)
