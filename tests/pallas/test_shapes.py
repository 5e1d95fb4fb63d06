"""The kernel templates at awkward shapes, in the interpreter and in the compiler."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from jaxops._base import compat
from jaxops._dispatch import choice
from jaxops._dispatch.run import interpret_forward
from jaxops._report.compiler import lower_for
from jaxops.pallas import tiling
from jaxops.pallas.config import Config
from jaxops.testing._subject import assert_close
from jaxops.vjp.core.record import OPS
from tests.helpers import assert_near, launches_kernel, pull_back

IMPLEMENTATIONS = ["interpret", pytest.param("pallas", marks=pytest.mark.gpu)]
SHAPES = [(130, 1), (131, 3), (70, 10), (9, 128), (5, 777), (3, 1000), (2, 4099), (2, 20480)]


def normal(*shapes):
    random = np.random.default_rng(0)
    return [np.float32(random.normal(size=shape)) for shape in shapes]


def assert_agrees_with_stock(name, implementation, *args, in_kernel=True, **options):
    stock = functools.partial(OPS[name].stock, **options)
    ours = functools.partial(getattr(jaxops, name), **options, implementation=implementation)
    g = np.random.default_rng(1).normal(size=jax.eval_shape(stock, *args).shape)
    with interpret_forward(True):
        assert launches_kernel(ours, *args) == in_kernel
        got = pull_back(ours, *args, cotangent=g)
    assert_close(got, pull_back(stock, *args, cotangent=g), name)
    assert implementation == "pallas" or not compat.interpreter_found_races()


@given(st.integers(1, 300), st.integers(1, 300_000), st.sampled_from([2, 4]), st.integers(1, 5))
@settings(max_examples=300)
def test_segments_cover_each_column_once_with_aligned_loads(rows, width, itemsize, arrays):
    plan = tiling.plan_rows(rows, width, itemsize, Config(), arrays)
    covered = np.zeros(width, int)
    for s in plan.segments:
        covered[s.start + s.skip : s.start + s.repeats * s.width] += 1
        assert s.start >= 0 and s.start + s.repeats * s.width <= width
        assert s.start % plan.vector == width % plan.vector == 0
        assert s.width % (plan.threads_per_row * plan.vector) == 0
    assert (covered == 1).all()


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_row_widths(shape, implementation, quick_compile):
    x, scale, bias = normal(shape, shape[1], shape[1])
    assert_agrees_with_stock("log_softmax", implementation, x)
    assert_agrees_with_stock("layer_norm", implementation, x, scale, bias, epsilon=0.1)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_row_that_outgrows_shared_memory(implementation, quick_compile):
    (x,) = normal((2, 70004))
    assert_agrees_with_stock("softmax", implementation, x)
    assert_agrees_with_stock("cross_entropy", implementation, x, labels=np.int32([70003, 5]))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("shape", [(7, 5001), (27, 200)], ids=["streamed", "in registers"])
def test_a_block_sums_the_columns_of_several_tiles(
    shape, implementation, monkeypatch, quick_compile
):
    monkeypatch.setattr(choice, "PallasConfig", functools.partial(Config, min_blocks=2))
    assert_agrees_with_stock("rms_norm", implementation, *normal(shape, shape[1]))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("shape", [(4099,), (33, 77), (130, 8)], ids=str)
def test_elementwise_tails_and_packed_masks(shape, implementation, quick_compile):
    x, slope = normal(shape, ())
    assert_agrees_with_stock("abs", implementation, x)
    assert_agrees_with_stock("leaky_relu", implementation, x, slope)


@pytest.mark.parametrize("shape", [(), (127,)], ids=str)
def test_an_array_smaller_than_a_block_is_left_to_xla(shape, quick_compile):
    assert_agrees_with_stock("abs", "interpret", *normal(shape), in_kernel=False)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@settings(max_examples=8)
@given(data=st.data())
def test_pooling_geometry(implementation, data, quick_compile):
    rank, first = data.draw(st.integers(1, 2)), data.draw(st.booleans())
    window, strides, dilation = (
        data.draw(st.tuples(*[st.integers(1, n)] * rank)) for n in (4, 3, 2)
    )
    (x,) = normal((9, 64, *[7] * rank) if first else (9, *[7] * rank, 64))
    options = {"window_shape": window, "strides": strides, "dilation": dilation, "padding": "SAME"}
    pool = functools.partial(
        jaxops.max_pool, **options, layout="channels_first" if first else "channels_last"
    )
    assert launches_kernel(functools.partial(pool, implementation=implementation), x)
    (g,) = normal(jax.eval_shape(pool, x).shape)
    got, expected = (
        pull_back(functools.partial(pool, implementation=name), x, cotangent=g)[1]
        for name in (implementation, "autodiff")
    )
    assert_near(got, np.asarray(expected), atol=1e-5)


def compiled(function, *shapes, dtype=jnp.bfloat16):
    def step(g, *args):
        out, pullback = jax.vjp(functools.partial(function, implementation="pallas"), *args)
        return out, pullback(g)

    types = [jax.ShapeDtypeStruct(shape, dtype) for shape in (shapes[0], *shapes)]
    program = lower_for("h100", step, *types).compile({"xla_backend_optimization_level": 3})
    assert "mosaic_gpu" in program.as_text()
    return program


@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        (1, "float32"),
        (10, "float16"),
        (777, "bfloat16"),
        (1000, "float32"),
        (50257, "float16"),
        (262144, "bfloat16"),
    ],
)
def test_any_width_compiles_with_no_copy(width, dtype, gpu_compiler):
    shape = (4099 * (64 if width < 128 else 1), width)
    memory = compiled(jaxops.layer_norm, shape, (width,), (width,), dtype=dtype).memory_analysis()
    if width >= 128:
        assert memory.temp_size_in_bytes < np.prod(shape)  # half of a 16-bit array


@pytest.mark.parametrize("shape", [(2**20 + 1, 4096), (2**22 + 1, 777)], ids=str)
@pytest.mark.parametrize("function", [jaxops.tanh, jaxops.softmax])
def test_arrays_past_2_to_the_31_compile(function, shape, gpu_compiler):
    assert compiled(function, shape).memory_analysis().temp_size_in_bytes < 2**27


def test_kernels_compile_under_x64(gpu_compiler):
    with jax.enable_x64():
        compiled(jaxops.relu, (256, 128))
        compiled(jaxops.softmax, (8, 20001))
        compiled(functools.partial(jaxops.max_pool, window_shape=(3,), padding=1), (16, 8, 64))
