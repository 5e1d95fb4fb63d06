import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._dispatch.devices import Device
from jaxops.testing._subject import assert_close, score
from jaxops.vjp.core.record import OPS
from jaxops.vjp.norm import rules
from tests.helpers import assert_near, every_way, normal, pull_back

pytestmark = pytest.mark.usefixtures("quick_compile")
near_one = functools.partial(normal, mean=1, deviation=0.3)


def closed_form(x, scale, g, epsilon, centers):
    """Of one row in float64: the value, dx and dscale."""
    x, scale, g = (np.broadcast_to(np.float64(a), np.shape(x)) for a in (x, scale, g))
    centered = x - centers * x.mean()
    deviation = np.sqrt(np.mean(centered**2) + epsilon)
    unit = centered / deviation
    jacobian = (np.eye(len(x)) - (centers + np.outer(unit, unit)) / len(x)) / deviation
    return unit * scale, jacobian @ (g * scale), g * unit


@every_way("layer_norm")
@pytest.mark.parametrize(
    ("dtype", "x"),
    [
        ("float32", [40000, 40001, 40002, 40003]),
        ("float16", [300, -500, 700, 900]),
        ("float32", [5] * 4),
    ],
    ids=["large mean", "squares overflow float16", "constant"],
)
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_hard_rows(name, dtype, x, way):
    function = functools.partial(getattr(jaxops, name), epsilon=1e-5, **way)
    got = pull_back(function, jnp.asarray(x, dtype), jnp.ones(4, dtype), cotangent=[1, 0, 0, 0])
    expected = closed_form(x, 1, [1, 0, 0, 0], 1e-5, name == "layer_norm")
    assert_close(got, expected, name, 1e-3 if dtype == "float16" else 1e-6)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_zero_scale_is_exact_from_the_input_and_nan_from_the_output(name):
    x, scale = jnp.float32([1, 2, 4]), jnp.float32([0, 1, 1])
    function = functools.partial(getattr(jaxops, name), epsilon=1e-5)
    assert_close(
        pull_back(function, x, scale), closed_form(x, scale, 1, 1e-5, name == "layer_norm"), name
    )
    _, dx, dscale = pull_back(functools.partial(function, residual="output"), x, scale)
    assert np.isnan(dx[0]) and np.isnan(dscale[0])
    expected = closed_form(x, scale, 1, 1e-5, name == "layer_norm")
    assert_close((dx[1:], dscale[1:]), (expected[1][1:], expected[2][1:]), name)


@pytest.mark.parametrize(
    ("dtype", "limit"), [("bfloat16", 25), ("float16", 100), ("float32", 41000)]
)
def test_the_output_is_trusted_up_to_the_documented_ratio_of_bias_to_scale(dtype, limit):
    x, function = (
        jnp.asarray([1, 2, 4], dtype),
        functools.partial(jaxops.layer_norm, residual="output"),
    )
    for bias, usable in [(limit, True), (1.02 * limit, False)]:
        _, dx, dscale, _ = pull_back(
            function, x, jnp.ones(3, dtype), jnp.asarray([bias, 0, 0], dtype)
        )
        assert np.isfinite(np.float32([dx, dscale])).tolist() == [[usable, True, True]] * 2


@pytest.mark.parametrize("name", ["layer_norm", "group_norm", "batch_norm"])
def test_one_small_scale_beside_a_bias_spoils_nothing_in_bfloat16(name):
    x, g = jnp.asarray(np.random.default_rng(0).normal(size=(2, 64, 16)), jnp.bfloat16)
    scale, bias = jnp.ones(16, x.dtype).at[0].set(0.04), jnp.full(16, 0.5, x.dtype)
    options = {"num_groups": 2} if name == "group_norm" else {}

    def gradients(function, dtype):
        first = lambda *args: jax.tree.leaves(function(*args, **options))[0]  # noqa: E731
        return pull_back(first, *(a.astype(dtype) for a in (x, scale, bias)), cotangent=g)[1:]

    got = gradients(functools.partial(getattr(jaxops, name), residual="output"), x.dtype)
    for part, expected in zip(got, gradients(OPS[name].stock, jnp.float32), strict=True):
        assert np.linalg.norm(np.float32(part) - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.one_in(2)
@every_way("layer_norm")
@pytest.mark.parametrize(
    ("name", "layer", "ours", "theirs", "shape"),
    [
        ("layer_norm", "LayerNorm", {"axis": 1}, {"reduction_axes": 1, "feature_axes": 1}, (4,)),
        (
            "layer_norm",
            "LayerNorm",
            {"axis": [3, 1]},
            {"reduction_axes": (1, 3), "feature_axes": (1, 3)},
            (4, 6),
        ),
        ("layer_norm", "LayerNorm", {"axis": (1, 2, 3)}, {"reduction_axes": (1, 2, 3)}, (6,)),
        (
            "rms_norm",
            "RMSNorm",
            {"axis": (2, 3)},
            {"reduction_axes": (2, 3), "feature_axes": (2, 3)},
            (5, 6),
        ),
        ("group_norm", "GroupNorm", {"num_groups": 3}, {"num_groups": 3}, (6,)),
        ("group_norm", "GroupNorm", {"num_groups": 6}, {"num_groups": 6}, (6,)),
        ("batch_norm", "BatchNorm", {"axis": 1}, {"axis": 1, "use_running_average": False}, (4,)),
    ],
)
def test_axes_and_defaults_as_in_flax(name, layer, ours, theirs, shape, way):
    linen = pytest.importorskip("flax.linen")
    x, scale, bias = near_one((3, 4, 5, 6), shape, shape)
    parameters = {"scale": scale} if name == "rms_norm" else {"scale": scale, "bias": bias}
    module = getattr(linen, layer)(**theirs, use_fast_variance=False)
    variables = module.init(jax.random.key(0), x)

    def losses(x, parameters):
        y = jax.tree.leaves(getattr(jaxops, name)(x, **parameters, **ours, **way))[0]
        return score(y), score(
            module.apply({**variables, "params": parameters}, x, mutable=True)[0]
        )

    got, expected = (
        jax.jit(jax.value_and_grad(lambda *a, i=i: losses(*a)[i], (0, 1)))(x, parameters)
        for i in (0, 1)
    )
    assert_close(got, expected, name)


def test_16_bit_statistics_and_sums_are_kept_in_float32():
    x = jnp.asarray(np.resize([1, 3], (8192, 1)), jnp.bfloat16)
    _, mean, variance = jaxops.batch_norm(x)
    assert (mean.dtype, mean[0], variance[0]) == (jnp.float32, 2, 1)
    _, _, dbias = pull_back(
        lambda x, bias: jaxops.batch_norm(x, None, bias)[0], x, jnp.zeros(1, x.dtype)
    )
    assert_near(dbias, 8192)


@every_way("batch_norm")
def test_the_statistics_alone_are_differentiable(way):
    x = jnp.float32([[1], [2], [6]])
    assert_near(pull_back(lambda x: jaxops.batch_norm(x, **way)[1], x)[1], 1 / 3)
    assert_near(
        pull_back(lambda x: jaxops.batch_norm(x, **way)[2], x)[1], 2 * (x - 3) / 3, atol=1e-6
    )


@every_way("batch_norm")
@pytest.mark.parametrize(
    "mapping", ["shard_map", "unchecked shard_map", "vmap", "gradient inside vmap"]
)
def test_statistics_across_devices_equal_those_of_the_whole_batch(mapping, way):
    x, scale, bias = near_one((8, 3, 5), 5, 5)

    def whole(x, scale, bias):
        return score(jaxops.batch_norm(x, scale, bias, implementation="autodiff"))

    def part(x, scale, bias):
        y, mean, variance = jaxops.batch_norm(x, scale, bias, axis_name="i", **way)
        return score(y) + (score(mean) + score(variance)) / 4

    def gradients(x, scale, bias):
        if "shard_map" in mapping:
            mesh = jax.sharding.Mesh(jax.devices("cpu"), "i")
            specs = {"in_specs": (jax.P("i"), jax.P(), jax.P()), "out_specs": jax.P("i")}
            mapped = jax.shard_map(
                lambda *a: part(*a)[None], mesh=mesh, check_vma=mapping == "shard_map", **specs
            )
            return jax.grad(lambda *a: mapped(*a).sum(), (0, 1, 2))(x, scale, bias)
        over_parts = functools.partial(jax.vmap, in_axes=(0, None, None), axis_name="i")
        parts = x.reshape(4, 2, 3, 5)
        if mapping == "vmap":
            dx, *rest = jax.grad(lambda *a: over_parts(part)(*a).sum(), (0, 1, 2))(
                parts, scale, bias
            )
        else:
            dx, *rest = over_parts(jax.grad(part, (0, 1, 2)))(parts, scale, bias)
            rest = [gradient.sum(0) for gradient in rest]
        return dx.reshape(x.shape), *rest

    expected = jax.jit(jax.grad(whole, (0, 1, 2)))(x, scale, bias)
    assert_close(jax.jit(gradients)(x, scale, bias), expected, mapping)


@pytest.mark.parametrize("outliers", [0, 1, 64], ids="{} outliers".format)
@pytest.mark.parametrize("name", ["layer_norm", "group_norm", "batch_norm"])
def test_the_one_pass_statistics_of_a_gpu_do_not_cancel(name, outliers, monkeypatch):
    """The outliers lie where the sample is taken, and the mean is 10,000 deviations from 0."""
    monkeypatch.setattr(rules, "target_device", lambda _: Device("H100", is_gpu=True))
    row = 1e4 + np.random.default_rng(0).normal(size=4096)
    row[:outliers] += 300
    shape, options = {
        "layer_norm": ((1, 4096), {}),
        "group_norm": ((1, 64, 64, 1), {"num_groups": 1}),
        "batch_norm": ((1, 64, 64, 1), {}),
    }[name]
    x = np.float32(row).reshape(shape)
    function = functools.partial(getattr(jaxops, name), epsilon=1e-9 * (1 + outliers), **options)
    assert "slice" in str(jax.make_jaxpr(function)(x))
    exact = np.float64(x)
    # The mean itself is rounded to a thousandth of a deviation.
    assert_near(jax.tree.leaves(function(x))[0], (exact - exact.mean()) / exact.std(), 1e-4, 1e-3)
