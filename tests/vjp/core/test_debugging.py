"""JAX's debugging modes. The generated matrix checks that they raise no false alarm."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jaxops
from tests.helpers import assert_near

pytestmark = pytest.mark.usefixtures("quick_compile")
REAL_NANS = [
    lambda: jaxops.log(-1.0),
    lambda: jaxops.sqrt(np.float32([-1])),
    lambda: jaxops.cross_entropy(np.zeros(3, np.float32), 7),
    lambda: jaxops.layer_norm(np.ones((3, 3), np.float32), np.ones(3), axis=0, epsilon=0.0),
    lambda: jax.grad(lambda x: jaxops.sqrt(x) * 0)(0.0),
]


@pytest.mark.parametrize("no_jit", [False, True])
@pytest.mark.parametrize("run", REAL_NANS)
def test_a_real_nan_raises_jax_s_own_error(run, no_jit):
    with jax.disable_jit(no_jit), jax.debug_nans(True), pytest.raises(FloatingPointError):
        run()


def test_checkify_finds_a_label_out_of_range():
    checked = checkify.checkify(jaxops.cross_entropy, checkify.nan_checks)
    assert "nan generated" in checked(jnp.zeros(3), 7)[0].get()


def test_without_jit_a_numpy_scale_keeps_its_axis():
    with jax.disable_jit():
        out = jaxops.layer_norm(
            np.float32([[0, 0], [2, 2]]), np.float32([1, 3]), axis=0, epsilon=0.0
        )
    assert_near(out, [[-1, -1], [3, 3]])


def test_without_jit_a_user_s_formula_sees_values():
    seen = []
    double = jaxops.elementwise(
        "double", lambda x: seen.append(float(x)) or 2 * x, {"input": lambda g: 2 * g}
    )
    with jax.disable_jit():
        assert (double(1.5), jax.grad(double)(2.5)) == (3, 2)
    assert seen == [1.5, 2.5]


@pytest.mark.parametrize("residual", ["mask", "key"])
def test_a_key_that_is_really_used_twice_is_still_caught(residual):
    def twice(key, x):
        return jaxops.dropout(key, jaxops.dropout(key, x, 0.5, residual=residual), 0.5).sum()

    with jax.debug_key_reuse(True), pytest.raises(jax.errors.KeyReuseError):
        jax.jit(jax.grad(twice, 1))(jax.random.key(0), jnp.ones(3))
