"""A clamp's slope comes from its output, and is stock's at the kinks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import normal
from tests.support.lean import results, taking_plan

pytestmark = pytest.mark.usefixtures("quick_compile")

CLAMPS = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "hard_tanh": jax.nn.hard_tanh,
    "maximum": lambda x: jnp.maximum(x, 0),
    "clip": lambda x: jnp.clip(x, -1, 6),
    "crossed bounds": lambda x: jnp.minimum(jnp.maximum(x, 1), 0) + x * (x > 1) + x * (x < 0),
    "compared again": lambda x: jax.nn.relu(x) + x * (x > 0) + x * (x > 1) + x * (x < 0),
}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", CLAMPS)
def test_slopes_are_exactly_stock_s(name, dtype):
    edges = [0.0, -0.0, 1, -1, 6, 1e-30, -1e-30, 5.97, 6.03, np.inf, -np.inf, np.nan]
    x = jnp.resize(jnp.array(edges, dtype), 4096)
    with taking_plan(-1):
        ours = results(jaxops.lean(CLAMPS[name]), x)
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(a.astype(float), b.astype(float)),
        ours,
        results(CLAMPS[name], x),
    )


@pytest.mark.parametrize("name", ["relu", "relu6"])
def test_only_the_output_is_saved(name):
    def loss(first, second, x):
        return (CLAMPS[name](x @ first) @ second).sum()

    arguments = normal((8, 512), (512, 8), (256, 8))
    with taking_plan(-1):
        _, pullback = jax.vjp(jaxops.lean(loss), *arguments)
    assert [r.shape for r in jax.tree.leaves(pullback) if r.size > 4096] == [(256, 512)]
