"""The memory in use over a step."""

import copy

import jax
import jax.numpy as jnp
import pytest

import jaxops

ROWS, WIDTH, DEPTH = 8192, 64, 12
ARRAY = ROWS * WIDTH * 4
TYPES = [jax.ShapeDtypeStruct(s, jnp.float32) for s in ((DEPTH, WIDTH, WIDTH), (ROWS, WIDTH))]


def unrolled(kernels, x):
    for kernel in kernels:
        x = jnp.tanh(x @ kernel)
    return x.sum()


def scanned(kernels, x):
    return jax.lax.scan(lambda x, kernel: (jnp.tanh(x @ kernel), ()), x, kernels)[0].sum()


@pytest.mark.one_in(2)
def test_it_rises_by_an_array_for_each_layer_and_falls_again(target):
    report = jaxops.report(unrolled, *TYPES, target=target)
    live = report.timeline()
    assert (DEPTH - 1) * ARRAY <= live.max() <= report.temp_bytes
    assert live[0] < ARRAY and live[-1] < live.max() / 2
    assert {*(live[: live.argmax()] // ARRAY)} >= {*range(2, DEPTH - 1)}


def test_a_loop_s_stack_counts_once():
    report = jaxops.report(scanned, *TYPES)
    assert 0.9 * report.temp_bytes <= report.timeline().max() <= report.temp_bytes


def test_a_comparison_draws_each_variant():
    figure = pytest.importorskip("matplotlib.figure", reason="needs the extra plot").Figure()
    found = jaxops.compare({"stock": unrolled, "lean": jaxops.lean(unrolled)}, *TYPES)
    stock, lean = found.plot_timeline(figure.subplots()).lines
    assert (stock.get_label(), lean.get_label()) == ("stock", "lean")
    assert lean.get_ydata().max() < stock.get_ydata().max() / 2


def test_a_copy_says_why_it_has_none():
    with pytest.raises(ValueError, match="a copied report has no function"):
        copy.copy(jaxops.report(scanned, *TYPES)).timeline()
