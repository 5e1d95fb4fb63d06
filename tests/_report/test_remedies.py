"""``remedies``, held to compiles of the lines that it gives."""

import gc
import pickle
import re
import weakref

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxops
from jaxops._base.compat import CPU_KEEPS_BARRIERS
from jaxops._report.compiler import total_bytes
from tests.helpers import WITH_BARRIERS

pytestmark = pytest.mark.usefixtures("quick_compile")
KERNELS = [[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((32, 128), (128, 32))]] * 6
X = jax.ShapeDtypeStruct((1024, 32), jnp.float32)


def loss(kernels, x):
    for up, down in kernels:
        x += jax.nn.gelu(x @ up) @ down
    return jnp.mean(x**2)


def compiled(fn):
    return jax.jit(jax.value_and_grad(fn)).lower(KERNELS, X).compile()


@pytest.fixture(scope="module")
def remedies():
    return jaxops.report(loss, KERNELS, X).remedies()


def test_each_line_gives_the_peak_beside_it(remedies):
    peaks = [report.temp_bytes for report in remedies.values()]
    gain = 3 if CPU_KEEPS_BARRIERS else 2  # The loops that stand in for them make some copies.
    assert peaks == sorted(peaks) and gain * peaks[0] < remedies["loss"].temp_bytes
    lowest = next(iter(remedies))
    assert "memory=" in lowest
    for line in ("loss", "jaxops.lean(loss)", lowest):
        assert remedies[line].total_bytes == total_bytes(compiled(eval(line)))


def test_the_cost_is_that_of_the_products(remedies):
    product = 2 * 1024 * 32 * 128
    assert remedies["loss"].product_flops == (3 * 12 - 1) * product
    assert remedies["jaxops.lean(loss)"].product_flops == remedies["loss"].product_flops
    line, lowest = next(iter(remedies.items()))
    extra = lowest.product_flops / remedies["loss"].product_flops - 1
    assert extra > 0 and re.search(rf"{re.escape(line)} .* \+{extra:.1%}", str(remedies))


def test_lean_adds_no_caveat(remedies):
    assert {report.caveats for report in remedies.values()} == {remedies["loss"].caveats}


def test_they_show_as_html_and_as_a_plot(remedies):
    assert "<td>jaxops.lean(loss) " in remedies._repr_html_()
    axes = remedies.plot(pytest.importorskip("matplotlib.figure").Figure().subplots())
    axes.figure.draw_without_rendering()
    peaks = sorted(line.get_ydata()[0] * 2**20 for line in axes.lines)
    assert peaks == [report.temp_bytes for report in remedies.values()]


@WITH_BARRIERS
def test_what_lean_saves_is_traced_to_the_user_s_lines(remedies):
    first = remedies["jaxops.lean(loss)"].arrays[0]
    assert (first.op, first.count) == ("gelu", 6)
    assert first.source == f"test_remedies.py:{loss.__code__.co_firstlineno + 2}"


def test_a_gpu_s_table_has_the_bytes_moved(gpu_compiler):
    remedies = jaxops.report(lambda w, x: (x @ w).sum(), KERNELS[0][0], X, target="h100").remedies()
    assert remedies["fn"].moved_bytes >= 1024 * 32 * 4
    assert "Bytes moved" in str(remedies)


def test_a_report_holds_no_argument_and_pickles():
    x = jnp.ones(64)
    report, reference = jaxops.report(lambda x: jnp.sin(x).sum(), x), weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None
    copy = pickle.loads(pickle.dumps(report))
    assert copy == report
    with pytest.raises(ValueError, match=r"call jaxops\.report again"):
        copy.remedies()


@pytest.mark.full
def test_offload_is_among_a_gpu_s_remedies(gpu_compiler):
    def deep(kernels, x):
        return lax.scan(lambda x, w: (jax.nn.standardize(jnp.tanh(x @ w), 0), None), x, kernels)[
            0
        ].var()

    types = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((32, 64, 64), (8192, 64)))
    remedies = jaxops.report(deep, *types, target="h100").remedies()
    line, lowest = next(iter(remedies.items()))
    assert "offload=" in line and 32 * 2**20 <= lowest.host_bytes == lowest.plan.offloaded
    assert re.search(r"Host +Waiting", str(remedies))
