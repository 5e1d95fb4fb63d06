"""What the generated matrix does not reach of forward mode."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet

import jaxops
from jaxops._report.compiler import lower_for
from jaxops.testing._catalogue import subject_for
from jaxops.testing._subject import assert_close
from jaxops.vjp.core.record import OPS
from tests.helpers import INF, NAN, assert_near

pytestmark = pytest.mark.usefixtures("quick_compile")


def push(function, *args, tangent=1.0):
    args = [jnp.asarray(arg, jnp.float32) for arg in args]
    tangents = [jnp.broadcast_to(jnp.asarray(tangent, jnp.float32), arg.shape) for arg in args]
    return jax.jvp(function, args, tangents)[1]


def test_eager_calls_on_python_numbers():
    assert_near(jax.jacfwd(jaxops.softmax)(jnp.zeros(2)), [[0.25, -0.25], [-0.25, 0.25]])
    curvature = jax.grad(lambda x: jax.jvp(jaxops.tanh, (x,), (1.0,))[1])(0.5)
    assert_near(curvature, -2 * math.tanh(0.5) / math.cosh(0.5) ** 2)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_each_op_is_still_a_custom_vjp(op):
    subject = subject_for(op)
    assert "custom_vjp_call" in str(jax.make_jaxpr(subject.function)(*subject.args))


@pytest.mark.parametrize(
    ("function", "x", "tangent", "expected"),
    [
        (jaxops.relu, [-1, 1], [NAN, 2], [0, 2]),
        (jaxops.hard_silu, [-INF, INF], [NAN, 2], [0, 2]),
        (lambda x: jaxops.nans_to(x, 0.0), [NAN, 1], [NAN, 2], [0, 2]),
        (lambda a: jaxops.leaky_relu(jnp.float32([INF, -2]), a), 0.5, 1, [0, -2]),
        (lambda p: jaxops.power(jnp.float32([INF, 0]), p), [-1, 2], 1, 0),
        (
            lambda x: jaxops.softmax(x, where=[True, True, False]),
            [0, 0, NAN],
            [4, 0, NAN],
            [1, -1, 0],
        ),
        (
            lambda x: jaxops.log_softmax(x, where=[True, True, False]),
            [0, 0, NAN],
            [2, 0, NAN],
            [1, -1, 0],
        ),
        (jaxops.softmax, [-INF, -INF], [1, 2], 0),
        (jaxops.log_softmax, [-INF, -INF], [1, 2], 0),
        (lambda x: jaxops.cross_entropy(x, [0, -100]), [[0, 0], [NAN, 0]], [0, 2], [1, 0]),
        (lambda x: jaxops.max_pool(x, (2,)), [[1], [NAN]], [[INF], [3]], 3),
    ],
)
def test_a_masked_slot_spreads_nothing(function, x, tangent, expected):
    assert_near(push(function, x, tangent=tangent), expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("width", [1, 16], ids=["many tokens", "few tokens"])
def test_an_ignored_token_of_a_head_spreads_nothing(reduction, width):
    hidden = np.zeros((2, width), np.float32)
    hidden[:, 0] = 1, NAN

    def loss(kernel):
        return jaxops.linear_cross_entropy(hidden, kernel, [1, -100], reduction=reduction).sum()

    assert_near(push(loss, np.zeros((width, 4)), tangent=[0, 1, 0, 0]), 1 / 4 - 1)


@pytest.mark.parametrize("is_mapped", [True, False])
def test_statistics_along_a_named_axis(is_mapped):
    xs, ts = np.random.default_rng(0).normal(size=(2, 4, 3, 5)).astype(np.float32)
    xs, ts = (xs, ts) if is_mapped else (xs[0], ts[0])
    shared = jax.vmap(
        lambda x: jaxops.batch_norm(x, axis_name="i")[0], 0 if is_mapped else None, 0, "i", 4
    )

    def whole(x):
        return jnp.broadcast_to(jax.nn.standardize(x, range(x.ndim - 1)), (4, 3, 5))

    def derivatives(function):
        gradient = jax.grad(lambda x: jnp.sin(function(x)).sum())(xs)
        return jax.jvp(function, (xs,), (ts,)), gradient

    assert_close(jax.jit(lambda: derivatives(shared))(), derivatives(whole), "named axis")


@pytest.mark.parametrize("implementation", [None, "pallas"])
def test_a_program_with_both_modes_keeps_its_kernels(implementation, gpu_compiler):
    norm = functools.partial(jaxops.rms_norm, implementation=implementation)

    def both(x):
        return jax.jvp(norm, (x,), (x,))[1], jax.grad(lambda x: (norm(x) ** 3).sum())(x)

    x = jax.ShapeDtypeStruct((2048, 2048), jnp.bfloat16)
    assert "mosaic_gpu" in lower_for("h100", both, x).compile().as_text()


def test_taylor_mode_works_on_the_plain_definition():
    with jaxops.options(implementation="autodiff"):
        _, terms = jet.jet(jaxops.sigmoid, (jnp.zeros(()),), ((1.0, 0.0, 0.0),))
    assert_near(np.array(terms), [1 / 4, 0, -1 / 8], atol=1e-7)
