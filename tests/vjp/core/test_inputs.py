"""Ordinary inputs behave as in each op's JAX namesake."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._base.sharding import explicit_spec
from jaxops.testing._catalogue import subject_for
from jaxops.testing._subject import assert_close
from jaxops.vjp.core.record import OPS
from tests.helpers import assert_near
from tests.support.checks import assert_slope
from tests.support.closed_forms import CURVES

pytestmark = pytest.mark.usefixtures("quick_compile")
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)
each_curve = pytest.mark.parametrize("exact", CURVES, ids=str)


def stock_of(exact):
    stock = functools.partial(OPS[exact.op].stock, **exact.arguments)
    # JAX's logistic refuses integers, which jaxops promotes as for any other smooth function.
    return (lambda x: stock(x * 1.0)) if exact.op in ("sigmoid", "silu") else stock


@each_curve
@pytest.mark.parametrize("x64", [False, True])
def test_result_types(exact, x64):
    with jax.enable_x64(x64):
        for x in (1.5, 2, np.float16(1), np.ones(2), np.ones((0, 3), np.float32), np.uint8([1])):
            got, expected = (jax.eval_shape(f, x) for f in (exact.function(), stock_of(exact)))
            assert got.shape == expected.shape
            assert jnp.issubdtype(got.dtype, jnp.floating) == jnp.issubdtype(
                expected.dtype, jnp.floating
            )
            # Of the float that an unsigned byte becomes under x64, JAX's functions disagree.
            if not (x64 and isinstance(x, np.ndarray) and x.dtype == np.uint8):
                assert got.dtype == expected.dtype
            if type(x) is float:
                assert got.weak_type


@each_curve
def test_integer_values(exact):
    x = np.int32([1, 2, 7] if exact.lowest == 0 else [-7, -1, 0, 2, 7])
    assert_near(exact.function()(x), exact.value(x.astype(np.float64)))


@pytest.mark.one_in(2)
@each_op
def test_an_empty_batch(op):
    subject = subject_for(op, sizes={"batch": 0, "features": 8})
    got = jax.jit(subject.differentiate(subject.loss))(*subject.args)
    assert_close(got[1], subject.baseline(*subject.args)[1], "gradient")


@pytest.mark.one_in(5)
@each_op
def test_forward_mode_under_autodiff(op):
    subject = subject_for(op, len(op.samples) - 1, implementation="autodiff")
    assert_slope(subject, subject.loss, subject.args, "autodiff")


class Wrapped:
    """Stands for an array as an nnx.Param does, and is not even a pytree."""

    def __init__(self, array):
        self.array = array

    def __jax_array__(self):
        return self.array


@pytest.mark.one_in(2)
@each_op
def test_anything_that_stands_for_an_array_is_accepted(op):
    for sample in range(len(op.samples)):
        subject = subject_for(op, sample)
        got = subject.function(*map(Wrapped, subject.args))
        assert_close(got, subject.function(*subject.args), op.name, 0)


def test_a_param_is_differentiated_like_its_array():
    nnx = pytest.importorskip("flax.nnx")
    gradient = jax.grad(lambda p: jaxops.rms_norm(jnp.ones(2), p, epsilon=nnx.Param(3.0)).sum())
    assert_near(gradient(nnx.Param(jnp.ones(2)))[...], 0.5)


@each_op
def test_strict_promotion_is_no_obstacle(op):
    subject = subject_for(op, len(op.samples) - 1)
    floats = [subject.args[position] for position in subject.floats]

    def gradients(*floats):
        out, pullback = jax.vjp(subject.of_floats(subject.function, subject.args), *floats)
        return pullback(out)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert [g.shape for g in jax.eval_shape(gradients, *floats)] == [x.shape for x in floats]


def test_a_number_may_stand_on_either_side():
    assert_near(jax.grad(lambda y: jaxops.divide(1, y))(2.0), -0.25)
    assert_near(jax.grad(lambda p: jaxops.power(2, p))(3.0), 8 * np.log(2))
    assert_near(jax.grad(lambda y: jaxops.multiply(np.int32([1, 2]), y).sum())(1.0), 3)


def test_equal_numbers_of_different_kinds_do_not_share_a_trace():
    x = jnp.int32([1])
    assert [jax.jit(lambda x, y=y: jaxops.add(x, y))(x).dtype.kind for y in (1, 1.0)] == ["i", "f"]
    assert [jax.jit(lambda x, y=y: jaxops.divide(x, y))(x) > 0 for y in (0.0, -0.0)] == [1, 0]


def test_eager_calls_with_new_numbers_do_not_trace_again():
    x = jnp.ones(3)
    jaxops.leaky_relu(x, 0.1)
    with jax.no_tracing():
        assert_near(jaxops.leaky_relu(x, 0.2), 1)


def test_the_public_names_are_the_declared_ops():
    assert set(jaxops.__all__) == {
        *OPS,
        "swish",
        "hard_swish",
        "options",
        "elementwise",
        "report",
        "fit",
        "lean",
        "compare",
    }
    assert jaxops.swish is jaxops.silu and jaxops.hard_swish is jaxops.hard_silu


def test_importing_and_training_on_a_cpu_loads_no_framework_and_no_pallas():
    program = """
import sys, jax
before = set(sys.modules)
import jaxops
jax.grad(lambda x: jaxops.softmax(x)[0, 0])(jax.numpy.ones((1024, 4096)))
heavy = "flax", "haiku", "triton", "tabulate", "jax.experimental.pallas", "jax._src.pallas"
print([name for name in set(sys.modules) - before if name.startswith(heavy)])
"""
    if jax.default_backend() != "cpu":
        pytest.skip("a GPU may choose a kernel")
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


@each_op
@pytest.mark.parametrize("axis", ["batch", "features"])
def test_explicit_sharding_needs_no_mesh_in_scope(op, axis):
    subject = subject_for(op, len(op.samples) - 1)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x", axis_types=(jax.sharding.AxisType.Explicit,))
    specs = [jax.P() if at is None else jax.P(*[None] * at, "x") for at in subject.axes[axis]]
    types = [
        jax.ShapeDtypeStruct(arg.shape, arg.dtype, sharding=jax.NamedSharding(mesh, spec))
        for arg, spec in zip(subject.args, specs, strict=True)
    ]

    def gradients(*args):
        floats = [args[position] for position in subject.floats]
        out, pullback = jax.vjp(subject.of_floats(subject.function, args), *floats)
        return pullback(out)

    got = jax.make_jaxpr(gradients)(*types).out_avals
    for gradient, position in zip(got, subject.floats, strict=True):
        assert explicit_spec(gradient) == explicit_spec(jax.typeof(types[position]))
