"""What each residual keeps for the backward pass."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxops
from jaxops._report.compiler import saved_bytes
from jaxops.testing._catalogue import subject_for
from jaxops.vjp.core.record import OPS
from jaxops.vjp.elementwise.rules import ElementwiseOp
from tests.helpers import assert_near

X, ROW = np.ones((16, 64), np.float32), np.ones(64, np.float32)
PER_ROW = 16 * 4
BITS = {"mask": 1, "key": 0, "input": 32, "output": 32, "inverted": 33, "exponentials": 32.5}
EXCEPTIONS = {("abs", "mask"): 2} | {
    (name, "input"): 0 for name in ("negative", "add", "subtract", "multiply", "divide")
}
ONE_ARRAY = [
    (op, residual)
    for op in OPS.values()
    for residual in op.residuals
    if isinstance(op, ElementwiseOp) or "softmax" in op.name
]


@pytest.mark.parametrize(("op", "residual"), ONE_ARRAY, ids=lambda v: getattr(v, "name", v))
def test_bits_per_element(op, residual):
    subject = subject_for(op, residual=residual, sizes={"batch": 16, "features": 64})
    floats = [subject.args[position] for position in subject.floats]
    saved = saved_bytes(subject.of_floats(subject.function, subject.args), *floats)
    expected = EXCEPTIONS.get((op.name, residual), BITS[residual]) * X.size // 8
    assert expected <= saved <= expected + 8  # a key or a scalar


@pytest.mark.parametrize(("side", "bits"), [(2, 2), (3, 4), (5, 8), (17, 16)])
def test_pooling_indices(side, bits):
    pool = functools.partial(jaxops.max_pool, window_shape=(side, side), strides=side)
    assert saved_bytes(pool, np.ones((2 * side, 2 * side, 8), np.float32)) == 4 * 8 * bits // 8


@pytest.mark.parametrize(
    ("function", "args", "expected"),
    [
        (jaxops.add, (X, ROW), 0),
        (jaxops.layer_norm, (X, ROW, ROW), X.nbytes + ROW.nbytes + 2 * PER_ROW),
        (jaxops.rms_norm, (X,), X.nbytes + PER_ROW),
        (functools.partial(jaxops.group_norm, num_groups=2), (X,), X.nbytes + 4 * PER_ROW),
        (jaxops.batch_norm, (X,), X.nbytes + 2 * ROW.nbytes),
        (jaxops.gated, (X, X), 2 * X.nbytes),
        (functools.partial(jaxops.gated, activation=jax.nn.gelu), (X, X), 2 * X.nbytes),
        (jaxops.gated_linear, (X, X, X.T), 3 * X.nbytes),
        (functools.partial(jaxops.activation_linear, activation=jnp.sin), (X, X.T), 2 * X.nbytes),
        (functools.partial(jaxops.cross_entropy, labels=[0] * 16), (X,), X.nbytes + 3 * PER_ROW),
        (lambda x: jaxops.multiply(x, 2.0), (X,), 0),
        (lambda x: jaxops.multiply(x, ROW), (X,), ROW.nbytes),
        (lambda y: jaxops.multiply(X, y), (ROW,), X.nbytes),
        (lambda x: jaxops.divide(x, ROW), (X,), ROW.nbytes),
        (lambda x: jaxops.clip(x, X, X), (X,), X.size // 8),
        (lambda x: jaxops.masked_fill(x, ROW > 0, 0.0), (X,), ROW.size // 8),
        (lambda x: jaxops.leaky_relu(x, ROW), (X,), X.size // 8 + ROW.nbytes),
        (lambda x: jaxops.conv(x, np.ones((1, 64, 1), np.float32)), (X,), ROW.nbytes),
        (lambda kernel: jaxops.conv(X, kernel), (ROW.reshape(1, 64, 1),), X.nbytes),
    ],
)
def test_only_what_the_wanted_gradients_read(function, args, expected):
    assert saved_bytes(function, *args) == expected


@pytest.mark.parametrize(
    ("function", "residual", "extra"),
    [
        (jaxops.tanh, "output", 0),
        (jaxops.gelu, "inverted", X.size // 8),
        (jaxops.layer_norm, "output", PER_ROW),
    ],
)
def test_a_saved_output_is_the_array_that_the_next_layer_saves(function, residual, extra):
    weights = np.ones((64, 1), np.float32)
    layer = saved_bytes(lambda x, w: function(x, residual=residual) @ w, X, weights)
    assert layer == X.nbytes + weights.nbytes + extra


def test_a_scan_whose_carry_starts_as_a_constant():
    """JAX traces the body's forward rule twice here, for different sets of operands."""

    def loss(factors):
        return lax.scan(lambda x, y: (jaxops.multiply(x, y), None), jnp.float32(2), factors)[0]

    assert_near(jax.grad(loss)(jnp.float32([3, 5])), [10, 6])


def test_without_differentiation_there_is_no_residual_and_no_barrier():
    text = jax.jit(lambda x: jaxops.max_pool(jaxops.relu(x), (2,))).lower(X).as_text()
    assert "optimization_barrier" not in text
    assert "ui8" not in text
