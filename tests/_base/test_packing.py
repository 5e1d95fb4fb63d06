import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from jaxops._base.packing import bits_for, pack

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
