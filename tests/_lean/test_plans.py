"""A function is planned once, and again whenever its gradient could differ."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._lean import pipeline
from tests.helpers import normal
from tests.support.lean import assert_close, taking_plan

pytestmark = pytest.mark.usefixtures("quick_compile")
W, X = normal((64, 64), (80, 64))


@pytest.fixture
def planning():
    jax.clear_caches()
    with taking_plan(-1), mock.patch.object(pipeline, "plan_for", wraps=pipeline.plan_for) as spy:
        yield spy


def loss(w, x):
    return (jax.nn.gelu(jax.nn.relu(x @ w / 8) @ w) ** 2).mean()


def test_an_eager_gradient_is_planned_once_for_each_shape(planning):
    gradient = jax.grad(jaxops.lean(loss))
    for x, plans in ((X, 1), (-X, 1), (X[:40], 2), (2 * X, 2)):
        assert_close(gradient(W, x), jax.grad(loss)(W, x), 1e-5)
        assert planning.call_count == plans


def test_another_allowance_or_argument_gets_another_plan(planning):
    for recompute, argnums in ((0, 0), (0.5, 0), (0.5, 1)):
        ours = jax.grad(jaxops.lean(loss, recompute=recompute), argnums)(W, X)
        assert_close(ours, jax.grad(loss, argnums)(W, X), 1e-5)
    assert planning.call_count == 3


def _scaling_its_gradient(factor):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, ()), lambda _, g: (factor * g,))
    return function


# Each makes a step from a number, which it hides in another place.
HIDDEN = {
    "a literal": lambda n: lambda x: n * x,
    "an array": lambda n: functools.partial(jnp.multiply, jnp.full(64, n)),
    "a NumPy array": lambda n: lambda x: np.full(64, n, np.float32) * x,
    "a parameter": lambda n: lambda x: jnp.tanh(x) ** int(n),
    "a loop": lambda n: lambda x: jax.lax.fori_loop(0, 2, lambda _, x: jnp.sin(n * x), x),
    "a backward rule": _scaling_its_gradient,
    "a backward rule in a loop": lambda n: (
        lambda x: jax.lax.fori_loop(0, 2, lambda _, x: _scaling_its_gradient(n)(x), x)
    ),
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", HIDDEN)
def test_a_change_between_eager_calls_is_seen(name, planning):
    def function(w):
        return loss(w, step(X @ w / 8))

    gradient = jax.grad(jaxops.lean(function))
    for number in (2.0, 3.0):
        step = HIDDEN[name](number)
        assert_close(gradient(W), jax.grad(function)(W), 1e-5)
