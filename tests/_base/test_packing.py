import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from jaxops._base.packing import bits_for, pack, pack_for_cpu
from jaxops.testing._catalogue import subject_for
from jaxops.testing._suite import CHECKS
from jaxops.vjp.core.record import OPS

pytestmark = pytest.mark.usefixtures("quick_compile")
shapes = array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=19)


@given(shapes, st.sampled_from([1, 2, 4, 8, 16]))
def test_codes_survive_and_take_their_bits(shape, bits):
    codes = np.random.default_rng(0).integers(0, 2**bits, shape).astype(np.int32)
    packed = jax.jit(pack, static_argnums=1)(codes, bits)
    np.testing.assert_array_equal(jax.jit(type(packed).unpack)(packed), codes)
    *rows, length = shape or (1,)
    assert packed.data.nbytes == np.prod(rows) * -(-length * bits // 8)


@given(array_shapes(max_side=19))
def test_masks_are_laid_out_as_numpy_packs_them(shape):
    mask = np.random.default_rng(0).random(shape) < 0.5
    packed = jax.jit(pack, static_argnums=1)(mask, 1)
    np.testing.assert_array_equal(packed.data, np.packbits(mask, axis=-1, bitorder="little"))


@pytest.mark.parametrize(
    ("count", "bits"), [(1, 1), (4, 2), (9, 4), (17, 8), (257, 16), (2**17, 32)]
)
def test_bits_for(count, bits):
    assert bits_for(count) == bits


@pytest.mark.parametrize(("length", "stored"), [(64, 8), (12, 12)])
def test_a_sharded_last_axis_is_packed_only_if_each_shard_has_whole_bytes(length, stored):
    mask = np.arange(length) % 3 == 0
    mesh = jax.make_mesh(
        (4,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    with jax.set_mesh(mesh):
        packed = pack(jax.device_put(jnp.asarray(mask), jax.P("x")), 1)
        assert packed.data.shape == (stored,)
        np.testing.assert_array_equal(packed.unpack(), mask)


@given(
    array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=8),
    st.sampled_from([(bool, 1), (np.int32, 1), (np.int32, 2), (np.int32, 4), (np.int32, 16)]),
)
@example((2, 64, 3), (bool, 1))
@example((32, 5), (np.int32, 2))
def test_codes_packed_for_a_cpu_survive_and_take_no_more(shape, kind):
    dtype, bits = kind
    codes = np.random.default_rng(0).integers(0, 2**bits, shape).astype(dtype)
    packed = jax.jit(pack_for_cpu, static_argnums=1)(codes, bits)
    plain = jax.eval_shape(lambda codes: pack(codes, bits), codes)
    unpacked = jax.jit(type(packed).unpack)(packed)
    np.testing.assert_array_equal(unpacked, codes)
    assert unpacked.dtype == jax.eval_shape(type(plain).unpack, plain).dtype
    assert packed.data.size <= plain.data.size


def test_a_cpu_packs_across_rows_except_on_a_mesh():
    mask = np.random.default_rng(0).random((64, 24)) < 0.5
    expected = np.packbits(mask, axis=0, bitorder="little")
    np.testing.assert_array_equal(pack_for_cpu(jnp.asarray(mask), 1).data, expected)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu")[:4], ("x",))):
        assert pack_for_cpu(jnp.asarray(mask), 1).data.shape == (64, 3)


@pytest.mark.parametrize("shape", [(8, 16), (64, 16), (2, 8, 16), (2, 64, 16)])
def test_rows_that_only_jit_shards_are_not_gathered(shape):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], ("x",))
    rows = jax.NamedSharding(mesh, jax.P(*[None] * (len(shape) - 2), "x"))
    step = jax.jit(lambda mask: pack_for_cpu(mask, 1).unpack(), in_shardings=rows)
    text = step.lower(np.ones(shape, bool)).compile().as_text()
    assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", text)


@pytest.mark.parametrize("check", ["values", "second_order", "vmap", "shard_map"])
@pytest.mark.parametrize("name", ["relu", "abs"])
def test_an_op_with_enough_rows_to_pack_across(name, check):
    CHECKS[check](subject_for(OPS[name], sizes={"batch": 64, "features": 12}))
