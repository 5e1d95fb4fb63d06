import threading

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops._report.compiler import saved_bytes

X = jnp.ones((4, 64))
MASK, FULL = X.size // 8, X.nbytes


def test_a_scope_sets_the_residual_until_it_ends():
    with jaxops.options(residual="input"):
        assert saved_bytes(jaxops.relu, X) == FULL
    assert saved_bytes(jaxops.relu, X) == MASK


def test_an_argument_wins_over_the_scope():
    with jaxops.options(residual="input"):
        assert saved_bytes(lambda x: jaxops.relu(x, residual="mask"), X) == MASK


def test_an_op_that_lacks_the_preference_keeps_its_default():
    with jaxops.options(residual="indices", implementation="interpret"):
        assert saved_bytes(jaxops.relu, X) == MASK
        assert jaxops.conv(jnp.ones((3, 1)), jnp.ones((3, 1, 1))).item() == 3


def test_an_inner_scope_inherits_what_it_leaves_out():
    with jaxops.options(residual="input"), jaxops.options(implementation="xla"):
        assert saved_bytes(jaxops.relu, X) == FULL


def test_a_jitted_function_is_traced_again_in_a_new_scope():
    jitted = jax.jit(lambda x: jaxops.relu(x))
    assert saved_bytes(jitted, X) == MASK
    with jaxops.options(residual="input"):
        assert saved_bytes(jitted, X) == FULL


def test_a_scope_inside_jit_holds_for_a_gradient_taken_outside():
    @jax.jit
    def scoped(x):
        with jaxops.options(residual="input"):
            return jaxops.relu(x)

    assert saved_bytes(scoped, X) == FULL


def test_a_scope_belongs_to_its_thread():
    seen = []
    with jaxops.options(residual="input"):
        thread = threading.Thread(target=lambda: seen.append(saved_bytes(jaxops.relu, X)))
        thread.start()
        thread.join()
    assert seen == [MASK]


@pytest.mark.parametrize("argument", ["residual", "implementation"])
def test_a_misspelt_preference_is_an_error(argument):
    message = f"jaxops.options: {argument} must be one of .*; got 'typo'"
    with pytest.raises(ValueError, match=message), jaxops.options(**{argument: "typo"}):
        pass
