"""``Report.plan`` says what ``lean`` did, and why the rest is still in memory."""

import inspect
import pickle

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxops
from tests.support.lean import without_tiles

X = jax.ShapeDtypeStruct((8192, 128), jnp.float32)
KERNELS = [jax.ShapeDtypeStruct((128, 128), jnp.float32)] * 6


def layer(x, kernel):
    return jax.nn.gelu(x @ kernel)


def network(kernels, x, layer=layer):
    for kernel in kernels:
        x = layer(x, kernel)
    return x.sum()


def plan(loss, *args, recompute=0.0):
    with without_tiles():
        return jaxops.report(jaxops.lean(loss, recompute=recompute), *args).plan


def last_line(function):
    lines, first = inspect.getsourcelines(function)
    return f"test_plan.py:{first + len(lines) - 1}"


def test_without_lean_there_is_none():
    assert jaxops.report(network, KERNELS, X).plan is None


def test_an_allowance_is_in_the_way():
    found = plan(network, KERNELS, X)
    assert found.repeated["tanh"] == 6
    assert ("dot_general" in found.repeated, found.extra_flops) == (False, 0)
    assert found.remaining[0] == jaxops.RemainingArrays(
        "float32[8192,128]",
        6,
        6 * 4 * X.size,
        "dot_general",
        last_line(layer),
        "repeating dot_general needs a larger recompute",
    )


def test_repeated_products_are_counted():
    found = plan(network, KERNELS * 3, X, recompute=0.2)
    # Each layer has three products, but the first has no gradient for its input.
    assert 0 < found.extra_flops == found.repeated["dot_general"] / (3 * 18 - 1) <= 0.2
    assert f"Repeated: {found.repeated['dot_general']} × dot_general" in str(found)


def test_an_unknown_primitive_is_named():
    def transforming(x, kernel):
        return jax.nn.gelu(jnp.linalg.qr(x * kernel[0])[0])

    found = plan(lambda *args: network(*args, transforming), KERNELS, X, recompute=1)
    reasons = {(row.source, row.reason) for row in found.remaining}
    assert (last_line(transforming), "qr is never repeated") in reasons


def test_a_loop_counts_once_for_each_iteration():
    def scanned(kernels, x):
        return lax.scan(lambda x, kernel: (layer(x, kernel), ()), x, jnp.stack(kernels))[0].sum()

    found = plan(jax.jit(scanned), KERNELS, X)
    assert found.repeated["tanh"] == 6
    assert (found.remaining[0].count, found.remaining[0].source) == (6, last_line(layer))


def test_tiles_and_masks():
    def head(x, kernel, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(x @ kernel), labels, 1).mean()

    def loss(kernels, x, labels):
        for kernel in kernels:
            x = jnp.where(x @ kernel > 0, x[::-1], 0)
        return head(x, jnp.tile(kernels[0], 64), labels)

    labels = jax.ShapeDtypeStruct((8192, 1), jnp.int32)
    found = jaxops.report(jaxops.lean(loss), KERNELS, X, labels, argnums=(0, 1)).plan
    ((array, source, tiles),) = found.tiled
    assert (array, source) == ("float32[8192,8192]", last_line(head))
    assert f"Tiled:    1 × {array} at {source} in {tiles} tiles" in str(found)
    assert found.packed == 6
    assert "Packed:   6 masks" in str(found)


def test_a_replacement():
    def attend(x):
        return jax.nn.softmax(x @ x.T) @ x

    found = jaxops.report(jaxops.lean(lambda x: attend(x).sum(), recompute=1), X).plan
    assert found.replaced == {("dot_product_attention", last_line(attend)): 1}


@pytest.mark.parametrize(
    ("name", "change"),
    [("fft", lambda z: jnp.fft.fft(z).real), ("cumsum", lambda z: z.cumsum(0).cumsum(1))],
)
def test_what_keeps_a_large_array_whole_is_named(name, change):
    def loss(x):
        return jnp.sin(change(x[:1024] @ x[:1024].T)).sum()

    found = jaxops.report(jaxops.lean(loss, recompute=1), X).plan
    assert not found.tiled and [op for op, _ in found.not_tiled] == [name]
    assert f"needed whole by {name} at test_plan.py" in str(found)


def test_a_library_function_goes_by_its_own_name():
    def attending(x, kernel):
        return jax.nn.softmax(jax.nn.gelu(x @ kernel)) @ kernel

    found = plan(lambda *args: network(*args, attending), KERNELS, X)
    assert not {row.op for row in found.remaining} & {"custom_jvp_call", "custom_vjp_call"}


def test_a_function_that_is_left_alone():
    found = plan(lambda kernel, x: jnp.tanh(x @ kernel).sum(), KERNELS[0], X)
    assert (found.repeated, found.replaced, found.packed) == ({}, {}, 0)
    assert "leaves the function as JAX compiles it" in str(found)


def test_a_jitted_function_shows_its_plan_each_time():
    loss = jax.jit(jaxops.lean(network))
    first, second = (jaxops.report(loss, KERNELS, X).plan for _ in range(2))
    assert first.tiled == second.tiled != {}


def test_it_pickles():
    found = jaxops.report(jaxops.lean(network), KERNELS, X).plan
    assert pickle.loads(pickle.dumps(found)) == found


@pytest.mark.parametrize("field", ["source", "replaced", "tiled", "not tiled"])
def test_a_file_s_name_stays_text_in_html(field):
    name = "<img src=x>.py:1"
    row = jaxops.RemainingArrays("f32[8]", 1, 32, "sin", name * (field == "source"), "")
    replaced = {("conv", name * (field == "replaced")): 1}
    tiled = {("f32[8]", name * (field == "tiled"), 4): 1}
    whole = (("fft", name * (field == "not tiled")),)
    html = jaxops.PlanSummary({}, replaced, 0, 0.0, (row,), tiled, whole)._repr_html_()
    assert "&lt;img src=x&gt;" in html
    assert "<img" not in html
