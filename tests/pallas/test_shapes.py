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
from jaxops._dispatch import backends, choice
from jaxops._dispatch.run import force_forward
from jaxops._report.compiler import lower_for
from jaxops.pallas import tiling
from jaxops.pallas.config import Config
from jaxops.testing._subject import assert_close
from jaxops.vjp.core.record import OPS
from tests.helpers import assert_near, launches_kernel, normal, pull_back

IMPLEMENTATIONS = ["interpret", pytest.param("pallas", marks=pytest.mark.gpu)]
SHAPES = [(130, 1), (131, 3), (70, 10), (9, 128), (5, 777), (3, 1000), (2, 4099), (2, 20480)]


def assert_agrees_with_stock(name, implementation, *args, in_kernel=True, **options):
    stock = functools.partial(OPS[name].stock, **options)
    ours = functools.partial(getattr(jaxops, name), **options, implementation=implementation)
    g = np.random.default_rng(1).normal(size=jax.eval_shape(stock, *args).shape)
    with force_forward(True):
        assert launches_kernel(ours, *args) == in_kernel
        got = pull_back(ours, *args, cotangent=g)
    assert_close(got, pull_back(stock, *args, cotangent=g), name)
    assert implementation == "pallas" or not compat.interpreter_found_races()


@given(
    rows=st.integers(1, 5000),
    width=st.integers(1, 3000)
    | st.integers(1, 300_000)
    | st.integers(1, 99).map(lambda n: 128 * n),
    itemsize=st.sampled_from([2, 4]),
    counts=st.tuples(st.integers(1, 3), st.integers(0, 2), st.integers(0, 2)),
    reduces_rows=st.booleans(),
)
@settings(max_examples=300)
def test_a_plan_covers_each_column_once_with_aligned_loads(
    rows, width, itemsize, counts, reduces_rows
):
    inputs, columns, sums = counts
    work = tiling.Work(
        rows, width, itemsize, (itemsize,) * inputs, (4,) * columns, sums, reduces_rows
    )
    plan = tiling.plan(work, Config())
    chunks = [s.first + i for s in plan.segments for i in range(s.chunks * s.repeats)]
    assert chunks == list(range(plan.chunks))
    assert plan.strips * (plan.chunks * plan.chunk - plan.overlap) == width
    assert plan.overlap < plan.chunk <= plan.span
    assert plan.span % plan.vector == plan.overlap % plan.vector == 0
    assert not plan.overlap or plan.segments[-1].repeats == 1
    assert plan.groups <= max(plan.tiles, 1)
    staged = plan.chunks_in(tiling.Home.SHARED) * plan.chunk * sum(work.inputs)
    assert staged <= Config().shared_memory_bytes


@pytest.mark.one_in(3)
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
@pytest.mark.parametrize(
    ("shape", "shared_kib", "home"),
    [((27, 200), 72, "REGISTERS"), ((7, 4100), 72, "SHARED"), ((5, 4100), 16, "GLOBAL")],
    ids=str,
)
def test_a_block_sums_the_columns_of_several_tiles(
    shape, shared_kib, home, implementation, monkeypatch, quick_compile
):
    config = Config(cores=2, shared_memory_bytes=shared_kib * 2**10)
    monkeypatch.setattr(choice, "untuned", lambda name, _: backends.Choice(name, config))
    plan = tiling.plan(tiling.Work(*shape, 4, (4, 4), (4,), 1), config)
    assert plan.segments[-1].home.name == home and plan.groups < plan.tiles
    assert_agrees_with_stock("rms_norm", implementation, *normal(shape, shape[1]))


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_online_pass_keeps_the_limits_of_a_row(dtype, implementation, quick_compile):
    x = np.array(*normal((7, 9000)))
    x[0, :8000], x[1], x[2, 8500], x[3, 17] = -np.inf, -np.inf, np.inf, np.nan
    x[4] += np.linspace(-300, 300, 9000)
    x[5], x[6, 4000:] = x[5] - 1e30, -1e30
    x, labels = x.astype(dtype), np.int32([8999, 0, 8500, 1, 8990, 3, 5])
    loss = functools.partial(jaxops.cross_entropy, labels=labels)
    for function in (jaxops.softmax, jaxops.log_softmax, loss):
        g = np.random.default_rng(1).normal(size=jax.eval_shape(function, x).shape)
        with force_forward(True):
            got, expected = (
                pull_back(functools.partial(function, implementation=name), x, cotangent=g)
                for name in (implementation, "xla")
            )
        for a, b in zip(got, expected, strict=True):
            tolerance = max(2 * float(jnp.finfo(dtype).eps), 1e-5)
            assert_near(a, np.asarray(b, np.float64), rtol=tolerance, atol=1e-4)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("shape", [(4099,), (33, 77), (130, 8)], ids=str)
def test_elementwise_tails_and_packed_masks(shape, implementation, quick_compile):
    x, slope = normal(shape, ())
    assert_agrees_with_stock("abs", implementation, x)
    assert_agrees_with_stock("leaky_relu", implementation, x, slope)


@pytest.mark.parametrize("shape", [(), (127,)], ids=str)
def test_an_array_smaller_than_a_block_is_left_to_xla(shape, quick_compile):
    assert_agrees_with_stock("abs", "interpret", *normal(shape), in_kernel=False)


@pytest.mark.full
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


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("width", "dtype"),
    [
        (1, "float32"),
        (10, "float16"),
        (777, "bfloat16"),
        (1000, "float32"),
        pytest.param(50257, "float16", marks=pytest.mark.full),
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


@pytest.mark.full
def test_kernels_compile_under_x64(gpu_compiler):
    with jax.enable_x64():
        compiled(jaxops.relu, (256, 128))
        compiled(jaxops.softmax, (8, 20001))
        compiled(functools.partial(jaxops.max_pool, window_shape=(3,), padding=1), (16, 8, 64))
