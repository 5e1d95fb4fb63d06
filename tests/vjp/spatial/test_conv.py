import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import jaxops
from jaxops._report.compiler import lower_for, peak_bytes
from tests.helpers import assert_near, pull_back
from tests.tiers import examples

pytestmark = pytest.mark.usefixtures("quick_compile")


@examples(quick=6, full=20)
@given(st.data())
def test_any_geometry_against_lax(data):
    def ints(low, high, count):
        return data.draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    rank, groups = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 3))
    batch = data.draw(st.lists(st.integers(1, 2), max_size=2))
    size, window, strides, dilation = (ints(*r, rank) for r in ((5, 8), (1, 3), (1, 3), (1, 2)))
    per_group, features = ints(1, 2, 2)
    pairs = list(zip(ints(0, 3, rank), ints(0, 3, rank), strict=True))
    padding, explicit = data.draw(
        st.sampled_from(
            [(name, name.upper()) for name in ("VALID", "same", "Same_Lower")]
            + [(2, [(2, 2)] * rank), (pairs, pairs), ([1, *pairs[1:]], [(1, 1), *pairs[1:]])]
        )
    )
    first, column_bias = data.draw(st.booleans()), data.draw(st.booleans())

    def ours(x, kernel, bias):
        if first:
            x, kernel = jnp.moveaxis(x, -1, len(batch)), jnp.moveaxis(kernel, (-1, -2), (0, 1))
        out = jaxops.conv(
            x,
            kernel,
            bias[:, None] if column_bias else bias,
            strides=strides,
            padding=padding,
            dilation=dilation,
            groups=groups,
            layout="channels_first" if first else "channels_last",
        )
        return jnp.moveaxis(out, len(batch), -1) if first else out

    def stock(x, kernel, bias):
        names = tuple(name.format("XYZ"[:rank]) for name in ("N{}C", "{}IO", "N{}C"))
        x = x.reshape(math.prod(batch), *x.shape[len(batch) :])
        out = lax.conv_general_dilated(x, kernel, strides, explicit, None, dilation, names, groups)
        return out.reshape(*batch, *out.shape[1:]) + bias

    random = np.random.default_rng(0)
    shapes = (*batch, *size, per_group * groups), (*window, per_group, features * groups)
    args = [np.float32(random.normal(size=shape)) for shape in (*shapes, features * groups)]
    got, expected = (pull_back(lambda *a, f=f: jnp.sin(f(*a)), *args) for f in (ours, stock))
    for part, wanted in zip(got, expected, strict=True):
        assert part.shape == wanted.shape
        assert_near(part, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_long_sums_accumulate_in_float32(dtype):
    value, _, dkernel = pull_back(
        jaxops.conv, jnp.ones((8192, 1, 1), dtype), jnp.ones((1, 1, 1), dtype)
    )
    assert_near(dkernel, 8192)
    value = jaxops.conv(jnp.ones((1, 8192), dtype), jnp.ones((1, 8192, 1), dtype))
    assert_near(value, 8192)


def test_mixed_dtypes_promote_and_each_gradient_keeps_its_own():
    got = pull_back(jaxops.conv, jnp.ones((4, 2), jnp.bfloat16), jnp.ones((3, 2, 1)))
    assert [part.dtype for part in got] == [jnp.float32, jnp.bfloat16, jnp.float32]
    assert_near(got[1], [[1], [2], [2], [1]])


def test_a_kernel_larger_than_the_input_gives_an_empty_result_as_in_lax():
    value, dx, dkernel = pull_back(jaxops.conv, jnp.ones((2, 1)), jnp.ones((4, 1, 1)))
    assert value.shape == (0, 1)
    assert not dx.any() and not dkernel.any()


def test_the_backward_pass_keeps_the_precision_of_the_forward_pass():
    def loss(x, kernel):
        with jax.default_matmul_precision("high"):
            return jaxops.conv(x, kernel).sum()

    x, kernel = jnp.ones((2, 5, 32)), jnp.ones((2, 32, 4))
    program = str(jax.make_jaxpr(jax.grad(loss, (0, 1)))(x, kernel))
    assert program.count("precision=(Precision.HIGH, Precision.HIGH)") == 3


@pytest.mark.parametrize(
    ("shape", "kernel", "groups"),
    [
        ((64, 16384, 1), (31, 1, 1), 1),
        ((16, 128, 128, 1), (5, 5, 1, 4), 1),
        ((16, 128, 128, 3), (3, 3, 3, 64), 1),
        ((16, 64, 64, 8), (3, 3, 1, 64), 8),
    ],
    ids=["long filter", "few features", "first layer", "depthwise multiplier"],
)
def test_a_cpu_s_faster_forms_need_no_more_than_stock(shape, kernel, groups):
    def stock(x, kernel):
        axes = "HW"[: x.ndim - 2]
        layout = f"N{axes}C", f"{axes}IO", f"N{axes}C"
        strides = (1,) * len(axes)
        return lax.conv_general_dilated(x, kernel, strides, "SAME", None, None, layout, groups)

    def peak(conv):
        step = jax.grad(lambda x, kernel: jnp.tanh(conv(x, kernel)).sum(), (0, 1))
        types = (jax.ShapeDtypeStruct(each, jnp.float32) for each in (shape, kernel))
        compiled = lower_for("cpu", step, *types).compile({"xla_backend_optimization_level": 3})
        return peak_bytes(compiled)

    assert peak(lambda *args: jaxops.conv(*args, padding="SAME", groups=groups)) <= 1.02 * peak(
        stock
    )
