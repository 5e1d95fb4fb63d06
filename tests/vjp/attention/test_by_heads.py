"""Attention takes a few heads at a time, or else smaller blocks."""

import sys

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType

import jaxops
from jaxops._report.compiler import lower_for, peak_bytes
from jaxops.testing._catalogue import subject_for
from jaxops.vjp.core.record import OPS
from tests.helpers import assert_near
from tests.support.attention import both_passes, closed_form, draw, every_check
from tests.support.checks import ALL_CHECKS
from tests.tiers import examples

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.fixture
def one_head_at_a_time(monkeypatch):
    module = sys.modules[jaxops.dot_product_attention.__globals__["__name__"]]
    monkeypatch.setattr(module, "_CPU_SCORES", 1)
    monkeypatch.setattr(module, "_GPU_SCORES", 1)
    jax.clear_caches()
    yield
    jax.clear_caches()


@examples(quick=4, full=10)
@given(st.data(), st.sampled_from([2, 4]))
def test_each_head_gets_its_own_operands(one_head_at_a_time, data, key_heads):
    query, key, value, _, g = draw(queries=5, keys=7, key_heads=key_heads)
    random = np.random.default_rng(1)
    shapes = st.tuples(*(st.sampled_from([size, 1]) for size in (2, 4, 5, 7)))
    bias = data.draw(st.none() | shapes.map(lambda shape: np.float32(random.normal(size=shape))))
    options = {
        "mask": st.none() | shapes.map(lambda shape: random.random(shape) < 0.7),
        "is_causal": st.booleans(),
        "key_value_seq_lengths": st.none() | st.tuples(*[st.integers(0, 7)] * 2),
        "softcap": st.none() | st.just(1.5),
    }
    options = data.draw(st.fixed_dictionaries(options))

    def with_constant_bias(query, key, value, *_, **options):
        return jaxops.dot_product_attention(query, key, value, bias, **options)

    args = query, key, value[..., :5], bias, g[..., :5]
    got, expected = both_passes(with_constant_bias, *args, **options), closed_form(*args, **options)
    for pair in zip(got[:4], expected[:4], strict=True):
        assert_near(*pair, atol=1e-5)


@pytest.mark.one_in(3)
@every_check(quick=("second_order", "vmap", "auto_sharding"))
def test_transformations(one_head_at_a_time, check):
    ALL_CHECKS[check](subject_for(OPS["dot_product_attention"], 0))


def test_the_peak_does_not_hold_a_block_for_every_head():
    x = jax.ShapeDtypeStruct((4, 256, 64, 8), "float32")
    step = jax.grad(lambda *qkv: jaxops.dot_product_attention(*qkv).sum(), (0, 1, 2))
    one_block_each = 4 * 64 * 256**2 * 4
    assert peak_bytes(lower_for("cpu", step, x, x, x).compile()) < one_block_each / 2


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_nor_does_the_peak_of_a_device_on_a_mesh(kind):
    step = jax.grad(lambda *qkv: jaxops.dot_product_attention(*qkv).sum(), (0, 1, 2))
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu"))):
        x = jax.ShapeDtypeStruct((8, 256, 64, 8), "float32", sharding=jax.P("x"))
        peak = peak_bytes(jax.jit(step).lower(x, x, x).compile())
    # With a block for every head, the weights and their cotangent would be in memory together.
    assert peak < 2 * (4 * 64 * 256**2 * 4) * 0.6
