"""What our layers promise beyond their namesakes, and odd input that those accept."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.helpers import assert_near
from tests.layers.frameworks import BUILD, KEY, OURS, STOCK, each_framework, hk, nnx, normal

F16 = jnp.float16
each_flax = pytest.mark.parametrize("framework", ["nnx", "linen"])


def flax_layer(framework, name, features, modules=OURS, **options):
    kind = getattr(modules[framework], name)
    return kind(features, rngs=nnx.Rngs(0), **options) if framework == "nnx" else kind(**options)


def output(framework, make, x, **keywords):
    built = BUILD[framework](make, x, keywords)
    return built.apply(built.params, built.state, x)[0]


@pytest.mark.one_in(3)
@each_framework
def test_evaluation_reads_a_running_variance_beyond_float16(framework):
    x = jnp.array([[-300.0], [300.0]], F16)

    def built(training, like):
        if framework == "haiku":

            def run(layer, x, _):
                return layer(x, True) if hk.running_init() else layer(x, training)

            return BUILD[framework](
                lambda: jaxops.haiku.BatchNorm(False, False, 0.0), like, {}, run
            )
        options = {"momentum": 0.0, "dtype": F16, "use_running_average": not training}
        return BUILD[framework](lambda: flax_layer(framework, "BatchNorm", 1, **options), like, {})

    train, evaluate = (built(training, x) for training in (True, False))
    state = train.apply(train.params, train.state, x)[1]
    assert max(leaf.max() for leaf in jax.tree.leaves(state)) == 90000
    y = evaluate.apply(train.params, state, x)[0]
    assert y.dtype == F16
    assert_near(y, [[-1], [1]], 1e-3)


@pytest.mark.parametrize("source", ["a float16 checkpoint", "a mixed precision policy"])
def test_haiku_s_running_variance_outgrows_float16_from(source):
    jmp = pytest.importorskip("jmp", reason="comes with Haiku")
    x = jnp.array([[-300.0], [300.0]], F16)

    def model(kind):
        def forward(x, training):
            layer = kind(False, False, 0.5)
            if source == "a float16 checkpoint":
                return layer(x, training)
            with hk.mixed_precision.push_policy(kind, jmp.get_policy("p=f32,c=f16,o=f16")):
                return layer(x, training)

        return hk.without_apply_rng(hk.transform_with_state(forward))

    _, state = model(hk.BatchNorm).init(None, x, True)
    for _ in range(3):
        _, state = model(jaxops.haiku.BatchNorm).apply({}, state, x, True)
    assert_near(model(jaxops.haiku.BatchNorm).apply({}, state, x, False)[0], [[-1], [1]], 1e-3)


@each_flax
@pytest.mark.parametrize(
    ("name", "axis", "options"),
    [
        ("LayerNorm", 1, {}),
        ("GroupNorm", 1, {"num_groups": 1}),
        ("BatchNorm", 0, {"use_running_average": False}),
    ],
)
def test_a_masked_variance_does_not_cancel(framework, name, axis, options):
    x = 100 + 0.01 * normal((64, 64))
    exact = np.asarray(x, np.float64)
    expected = (exact - exact.mean(axis, keepdims=True)) / exact.std(axis, keepdims=True)

    def make():
        return flax_layer(framework, name, 64, epsilon=0.0, **options)

    assert_near(output(framework, make, x, mask=x > 0), expected, 0, 0.01)


def test_haiku_group_norm_computes_in_float32_in_the_stock_code():
    x = jnp.array([[[-300.0, 300.0]]], F16)
    y = output("haiku", lambda: jaxops.haiku.GroupNorm(1, data_format="NCW"), x)
    assert y.dtype == F16
    assert_near(y, [[[-1, 1]]], 1e-3)


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "BatchNorm"])
def test_a_norm_takes_float8(name):
    x = normal((4, 8)).astype(jnp.float8_e4m3fn)
    got, expected = (flax_layer("nnx", name, 8, m, dtype=jnp.float32)(x) for m in (OURS, STOCK))
    assert_near(got, expected, 0, 1e-5)


@each_flax
@pytest.mark.parametrize("rate", [-0.5, 1.5, float("nan")])
def test_a_bad_dropout_rate_is_refused(framework, rate):
    with pytest.raises(ValueError, match=rf"Dropout: rate must be in \[0, 1\]; got {rate}"):
        output(framework, lambda: OURS[framework].Dropout(rate, deterministic=False), jnp.ones(4))


@pytest.mark.parametrize("rate", [0.25, np.float32(0.25)], ids=["weak", "strong"])
def test_haiku_dropout_with_a_traced_rate_is_stocks(rate):
    x = jnp.full(64, 3.0, jnp.bfloat16)
    got, expected = (jax.jit(module.dropout)(KEY, rate, x) for module in (jaxops.haiku, hk))
    assert got.dtype == expected.dtype
    np.testing.assert_array_equal(got, expected)


@each_framework
def test_max_pool_takes_an_integer_padding(framework):
    x = jnp.arange(4.0)[None, :, None]
    sizes = (2, 2) if framework == "haiku" else ((2,), (2,))
    np.testing.assert_array_equal(OURS[framework].max_pool(x, *sizes, 1).ravel(), [0, 2, 3])
