import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxops
from jaxops._lean.graph.rules import product_flops
from jaxops._report.compiler import lower_for, peak_bytes, saved_bytes
from jaxops.testing._catalogue import subject_for
from jaxops.testing._subject import assert_close
from jaxops.vjp.core.record import OPS
from tests.helpers import INF, NAN, assert_near, every_way
from tests.support.attention import both_passes, closed_form, draw, every_check
from tests.support.checks import ALL_CHECKS
from tests.tiers import examples

pytestmark = pytest.mark.usefixtures("quick_compile")
attention = jaxops.dot_product_attention
MODULE = importlib.import_module(attention.__globals__["__name__"])


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(MODULE, "_CPU_BLOCK", 3)
    monkeypatch.setattr(MODULE, "_GPU_BLOCK", 3)


def gradient_step(**options):
    return jax.grad(lambda *args: attention(*args, **options).astype("float32").sum(), (0, 1, 2))


@examples(quick=5, full=20)
@given(st.data(), st.integers(1, 11), st.integers(1, 11), st.sampled_from([1, 2, 4]))
def test_any_lengths_and_masks(small_blocks, data, queries, keys, key_heads):
    query, key, value, _, g = draw(queries=queries, keys=keys, key_heads=key_heads)
    random = np.random.default_rng(1)
    shapes = st.tuples(*(st.sampled_from([size, 1]) for size in (2, 4, queries, keys)))
    bias = data.draw(st.none() | shapes.map(lambda shape: np.float32(random.normal(size=shape))))
    options = {
        "mask": st.none() | shapes.map(lambda shape: random.random(shape) < 0.7),
        "is_causal": st.booleans(),
        "local_window_size": st.none() | st.integers(0, 5) | st.tuples(*[st.integers(-1, 12)] * 2),
        "query_seq_lengths": st.none() | st.tuples(*[st.integers(0, queries)] * 2),
        "key_value_seq_lengths": st.none() | st.tuples(*[st.integers(0, keys)] * 2),
        "softcap": st.none() | st.just(1.5),
    }
    options = data.draw(st.fixed_dictionaries(options))
    args = query, key, value[..., :5], bias, g[..., :5]
    pairs = zip(
        both_passes(attention, *args, **options), closed_form(*args, **options), strict=True
    )
    for got, expected in pairs:
        assert_near(got, expected, atol=1e-5)


@pytest.mark.one_in(3)
@every_check(quick=("second_order", "shard_map", "vmap"))
def test_transformations_of_the_loop(small_blocks, check):
    ALL_CHECKS[check](subject_for(OPS["dot_product_attention"], 1))


@every_way("dot_product_attention")
def test_a_row_that_sees_no_key_is_zero(way):
    query, key, value, bias, g = draw()
    bias[:, :, 1], mask = -INF, np.arange(6)[:, None] != 2
    got = both_passes(attention, query, key, value, bias, g, mask=mask, **way)
    assert not got[0][:, 1:3].any() and not got[1][:, 1:3].any()
    assert_close(got, closed_form(query, key, value, bias, g, mask=mask), "attention")


def test_nan_in_padding_does_not_spread():
    args = query, key, value, bias, g = draw()
    lengths = {"query_seq_lengths": [4, 6], "key_value_seq_lengths": [6, 3], "is_causal": True}
    expected = closed_form(*args, **lengths)
    query[0, 4:] = g[0, 4:] = key[1, 3:] = value[1, 3:] = bias[:, :, 0, 1:] = NAN
    assert_close(both_passes(attention, *args, **lengths), expected, "attention")


@pytest.mark.parametrize("low", [-1e9, float(np.finfo(np.float32).min)])
def test_a_row_of_huge_biases_has_stock_s_gradients(low):
    *_, bias, _ = args = draw()
    bias[:, :, 0] = low
    got, expected = (both_passes(f, *args) for f in (attention, jax.nn.dot_product_attention))
    assert_close(got, expected, "attention")


def test_unbatched_input_and_a_traced_scale():
    query, key, value = (array[0] for array in draw()[:3])

    def step(function):
        loss = lambda scale: jnp.sin(function(query, key, value, scale=scale)).sum()  # noqa: E731
        return function(query, key, value), jax.jit(jax.grad(loss))(0.3)

    assert_close(step(attention), step(jax.nn.dot_product_attention), "attention")


@pytest.mark.parametrize("empty", ["queries", "keys"])
def test_no_queries_or_no_keys(empty):
    args = draw(**{empty: 0})
    assert_close(both_passes(attention, *args), closed_form(*args), "attention")


def test_export_with_any_length(small_blocks):
    (length,) = jax.export.symbolic_shape("length")
    types = [jax.ShapeDtypeStruct((2, length, heads, 8), "float32") for heads in (4, 2, 2)]
    exported = jax.export.export(jax.jit(gradient_step(is_causal=True)))(*types)
    *args, _, g = draw(queries=7, keys=7)
    expected = closed_form(*args, None, np.ones_like(g), is_causal=True)[1:]
    assert_close(exported.call(*args), expected, "gradients")


@pytest.mark.parametrize(
    ("kind", "axis", "key_heads"), [("Auto", 2, 4), ("Explicit", 2, 2), ("Explicit", 1, 2)]
)
def test_sharded_heads_and_lengths(small_blocks, kind, axis, key_heads):
    mesh = jax.make_mesh(
        (4,), ("x",), (getattr(jax.sharding.AxisType, kind),), devices=jax.devices("cpu")
    )
    *args, _, g = draw(queries=8, keys=8, heads=8, key_heads=key_heads)
    specs = [jax.P(*[None] * axis, "x" if a.shape[axis] % 4 == 0 else None) for a in args]
    placed = jax.device_put(args, [jax.NamedSharding(mesh, spec) for spec in specs])
    with jax.set_mesh(mesh):
        compiled = jax.jit(gradient_step(is_causal=True)).lower(*placed).compile()
    expected = closed_form(*args, None, np.ones_like(g), is_causal=True)[1:]
    assert_close(compiled(*placed), expected, "gradients")
    assert kind == "Explicit" or "all-" not in compiled.as_text()


def types(length, dtype="float32"):
    return [jax.ShapeDtypeStruct((2, length, 8, 64), dtype)] * 3


def test_it_saves_operands_output_and_two_numbers_per_row():
    assert saved_bytes(attention, *types(1000)) == 2 * 1000 * 8 * (4 * 64 + 2) * 4


@pytest.mark.one_in(2)
def test_the_peak_is_linear_in_the_length_and_the_program_does_not_grow(target):
    step = gradient_step(is_causal=True)
    short, long = (lower_for(target, step, *types(n, "bfloat16")) for n in (1024, 10240))
    assert peak_bytes(long.compile()) <= 12 * peak_bytes(short.compile())
    assert len(long.as_text()) < 1.05 * len(short.as_text())


@pytest.mark.parametrize(
    ("options", "share"), [({"is_causal": True}, 0.54), ({"local_window_size": (256, 0)}, 0.13)]
)
def test_hidden_blocks_are_skipped(options, share):
    def flops(**options):
        return product_flops(jax.make_jaxpr(gradient_step(**options))(*types(8192)))

    assert flops(**options) <= share * flops()


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "bias": draw()[3]},
        {"query_seq_lengths": np.int32([4, 6]), "key_value_seq_lengths": np.int32([6, 3])},
    ],
    ids=["plain", "bias", "padded"],
)
def test_the_log_sum_exp_is_stock_s_and_has_no_gradient(options):
    def results(function, *args):
        call = functools.partial(function, **options, return_residual=True)
        out, pullback = jax.vjp(call, *args)
        tangents = jax.jvp(call, args, args)[1]
        return out, pullback((out[0], jnp.ones_like(out[1]))), tangents

    got, expected = (
        jax.jit(functools.partial(results, function))(*draw()[:3])
        for function in (attention, jax.nn.dot_product_attention)
    )
    for ours, stock in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        np.testing.assert_allclose(ours, stock, 1e-5, 1e-5, strict=True)


def test_the_log_sum_exp_without_a_batch_and_on_a_mesh():
    args = draw(dtype=jnp.bfloat16)[:3]
    with_residual = jax.jit(functools.partial(attention, return_residual=True))
    _, expected = jax.nn.dot_product_attention(*(a.astype("f") for a in args), return_residual=True)
    _, first = with_residual(*(array[0] for array in args))
    assert first.dtype == jnp.bfloat16
    np.testing.assert_allclose(first.astype("f"), expected[0], 2**-7, strict=True)
    kinds = (jax.sharding.AxisType.Explicit,) * 2
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), kinds, devices=jax.devices("cpu"))):
        _, sharded = with_residual(*jax.device_put(args, jax.P("x", None, "y", None)))
    assert sharded.sharding.spec == jax.P("x", None, "y")
    np.testing.assert_allclose(np.asarray(sharded, "f"), expected, 2**-7)


@pytest.mark.parametrize(
    ("argument", "value", "shown"),
    [
        ("query", np.ones((1, 2, 6, 4, 8)), "shape (1, 2, 6, 4, 8)"),
        ("key", np.ones((2, 6, 3, 8)), "shape (2, 6, 3, 8)"),
        ("key", np.ones((2, 6, 2, 7)), "shape (2, 6, 2, 7)"),
        ("value", np.ones((2, 5, 2, 8)), "shape (2, 5, 2, 8)"),
        ("bias", np.ones((2, 6, 6)), "shape (2, 6, 6)"),
        ("bias", np.ones((6, 6), bool), "dtype bool"),
        ("mask", np.ones((6, 6)), "dtype float32"),
        ("scale", np.ones(2), "shape (2,)"),
        ("scale", NAN, "nan"),
        ("is_causal", "no", "'no'"),
        ("query_seq_lengths", [1, 2, 3], "shape (3,)"),
        ("key_value_seq_lengths", [1.0, 2.0], "dtype float32"),
        ("local_window_size", (1, 2, 3), "(1, 2, 3)"),
        ("local_window_size", 1.5, "1.5"),
        ("softcap", 0.0, "0.0"),
        ("return_residual", "yes", "'yes'"),
    ],
)
def test_bad_arguments(argument, value, shown):
    call = functools.partial(
        attention, **dict(zip(("query", "key", "value"), draw(), strict=False))
    )
    with pytest.raises((TypeError, ValueError)) as error:
        call(**{argument: value})
    assert str(error.value).startswith(f"jaxops.dot_product_attention: {argument} must be ")
    assert str(error.value).endswith(f"; got {shown}")
