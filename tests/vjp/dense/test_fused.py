import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.testing._subject import assert_close
from tests.helpers import assert_near, launches_kernel, pull_back
from tests.support.closed_forms import CURVES

pytestmark = pytest.mark.usefixtures("quick_compile")
GATE, UP, G = np.random.default_rng(0).uniform(-3, 3, (3, 4, 8)).astype(np.float32)
KERNEL = np.ones((8, 3), np.float32)


@pytest.mark.parametrize("exact", CURVES, ids=str)
def test_every_elementwise_op_serves_as_the_activation(exact):
    gate = np.abs(GATE) if exact.lowest == 0 else GATE
    got = pull_back(
        functools.partial(jaxops.gated, activation=exact.function()), gate, UP, cotangent=G
    )
    value, slope = exact.value(np.float64(gate)), exact.slope(np.float64(gate))
    assert_close(got, (value * UP, G * UP * slope, G * value), str(exact))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_an_activation_may_close_over_parameters(transform):
    def loss(slope):
        return jaxops.activation_linear(
            GATE, KERNEL, activation=lambda x: jaxops.leaky_relu(x, slope)
        ).sum()

    with jax.checking_leaks():
        assert_near(transform(jax.grad(loss))(0.1), 3 * np.minimum(GATE, 0).sum())


def test_a_changed_closure_is_not_served_from_a_cache():
    factor = [1.0]

    def activation(x):
        return x * factor[0]

    first = jaxops.gated(GATE, UP, activation=activation)
    factor[0] = 2.0
    assert_near(jaxops.gated(GATE, UP, activation=activation), 2 * first)


def test_up_broadcasts():
    got = pull_back(functools.partial(jaxops.gated, activation=jaxops.relu), GATE, UP[0])
    assert_near(got[2], np.maximum(GATE, 0).sum(0))


@pytest.mark.parametrize("activation", [jaxops.gelu, jax.nn.gelu])
def test_the_product_is_never_repeated(activation):
    def loss(gate, up, kernel):
        return jnp.sin(jaxops.gated_linear(gate, up, kernel, activation=activation)).sum()

    text = jax.jit(jax.value_and_grad(loss, (0, 1, 2))).lower(GATE, UP, KERNEL).as_text()
    assert text.count("stablehlo.dot_general") == 3


@pytest.mark.parametrize("activation", [jaxops.relu, jax.nn.relu])
def test_16_bit_gradients_are_summed_in_float32(activation):
    args = (jnp.ones(shape, jnp.bfloat16) for shape in ((8192, 1), (1, 1), (1,)))
    got = pull_back(functools.partial(jaxops.activation_linear, activation=activation), *args)
    assert [(part.dtype, part.item()) for part in got[2:]] == [(jnp.bfloat16, 8192)] * 2


def test_the_kernel_needs_an_activation_whose_slope_it_knows():
    with pytest.raises(ValueError, match="gated: activation must be a jaxops function"):
        jaxops.gated(GATE, UP, activation=jnp.sin, implementation="interpret")


SOFTSIGN = jaxops.elementwise(
    "softsign",
    lambda x, width=1.0: x / (width + jnp.abs(x)),
    {"output": lambda g, out, width: g * (1 - jnp.abs(out)) ** 2 / width},
)


def test_a_user_s_op_is_fused_like_ours():
    activation = functools.partial(SOFTSIGN, width=2.0)
    function = functools.partial(jaxops.gated, activation=activation, implementation="interpret")
    assert launches_kernel(function, GATE.repeat(8, 1), UP.repeat(8, 1))
    value, slope = GATE / (2 + np.abs(GATE)), 2 / (2 + np.abs(GATE)) ** 2
    got = pull_back(function, GATE, UP, cotangent=G)
    assert_close(got, (value * UP, G * UP * slope, G * value), "softsign")


def test_a_wrapper_that_copies_an_op_s_attributes_is_not_taken_for_it():
    doubled = functools.wraps(jaxops.relu)(lambda x: 2 * jaxops.relu(x))
    assert_near(jaxops.gated(GATE, UP, activation=doubled), 2 * np.maximum(GATE, 0) * UP)
