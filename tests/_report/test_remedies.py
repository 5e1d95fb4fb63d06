"""``remedies`` and ``fit``, held to compiles of the lines that they give."""

import gc
import pickle
import re
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from jaxops._base.compat import CPU_KEEPS_BARRIERS
from jaxops._report import fit as fitting
from jaxops._report import measure
from jaxops._report.compiler import total_bytes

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
    for line in ("loss", "jaxops.lean(loss)", "jaxops.lean(loss, recompute=1/3)"):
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


def test_only_a_slow_search_shows_progress(capsys, monkeypatch):
    for seconds, expected in ((600, ""), (0, "Compiling jaxops.lean(sum), 1 of at most 5\n")):
        monkeypatch.setattr(measure, "_SECONDS_IN_SILENCE", seconds)
        jaxops.fit(jnp.sum, X, memory="1 GB")
        assert capsys.readouterr().err == expected


def test_fit_takes_the_least_recompute_that_fits(remedies, monkeypatch):
    calls = []
    monkeypatch.setattr(
        measure, "measure", lambda s, run=measure.measure: calls.append(s) or run(s)
    )
    free = remedies["jaxops.lean(loss)"].total_bytes
    assert jaxops.fit(loss, KERNELS, X, memory=free).recompute == 0 and len(calls) == 1
    fitted = jaxops.fit(loss, KERNELS, X, memory=int(0.8 * free))
    assert len(calls) <= 1 + 5
    less = max(share for share in fitting._SHARES if share < fitted.recompute)
    cheaper = jaxops.lean(loss, recompute=less)
    assert total_bytes(compiled(fitted)) <= 0.8 * free < total_bytes(compiled(cheaper))


@pytest.mark.parametrize(
    ("target", "memory", "has"), [("l4", "80 GB", "22.4 GiB"), ("H100", "80GiB", "79.1 GiB")]
)
def test_fit_refuses_more_memory_than_the_target_has(target, memory, has):
    with pytest.raises(ValueError, match=rf"fit: memory must be at most .*{has}.*; got '{memory}'"):
        jaxops.fit(jnp.sum, X, memory=memory, target=target)


def test_fit_refuses_more_memory_than_the_present_device_may_allocate(monkeypatch):
    card = mock.Mock(memory_stats=lambda: {"bytes_limit": 2**30})
    monkeypatch.setattr("jaxops._report.compiler.jax.local_devices", lambda: [card])
    with pytest.raises(ValueError, match=r"at most the 1,073,741,824 bytes .*MEM_FRACTION"):
        jaxops.fit(jnp.sum, X, memory=2**30 + 1)


def test_fit_says_how_near_it_came():
    with pytest.raises(ValueError, match=r"nothing fits in memory of 1\.0 KiB") as error:
        jaxops.fit(loss, KERNELS[:2], X, memory="1KiB")
    assert re.search(r"The least is [\d.]+ MiB, with jaxops.lean\(loss", str(error.value))
    assert re.search(r"× float32\[1024,\d+\] for .* at test_remedies.py", str(error.value))


@pytest.mark.parametrize(
    ("memory", "expected"),
    [
        ("40GiB", 40 * 2**30),
        ("80 GB", 80e9),
        (" 1.5\N{NO-BREAK SPACE}tib\n", 1.5 * 2**40),
        ("512mb", 512e6),
        ("4096", 4096),
        ("8e9 bytes", 8e9),
        (40e9, 40e9),
        (np.int64(7), 7),
    ],
)
def test_memory_as_people_write_it(memory, expected):
    assert fitting._as_bytes(memory) == expected


@pytest.mark.parametrize(
    "memory",
    ["", "lots", "40 G", "1,5 GB", "-1GB", "0 B", "80%", 0, -5, np.nan, np.inf, None, True],
)
def test_an_unreadable_memory_is_named(memory):
    message = f"jaxops.fit: memory must be .*; got {re.escape(repr(memory))}"
    with pytest.raises((TypeError, ValueError), match=message):
        jaxops.fit(loss, KERNELS, X, memory=memory)


@settings(derandomize=True, max_examples=50)
@given(st.integers(1, 999), st.integers(0, 3), st.sampled_from(["", " "]))
def test_both_kinds_of_unit(number, power, space):
    text = f"{number}{space}{'KMGT'[power]}"
    assert fitting._as_bytes(f"{text}B") == number * 1000 ** (power + 1)
    assert fitting._as_bytes(f"{text}iB") == number << 10 * (power + 1)
