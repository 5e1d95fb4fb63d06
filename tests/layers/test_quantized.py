"""The quantised layers of all three frameworks, against LSQ written out in stock JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import jaxops
from jaxops.layers.lsq import LSQ
from jaxops.testing._subject import assert_close
from jaxops.vjp.core.record import OPS
from tests.helpers import assert_near
from tests.layers.frameworks import (
    BUILD,
    KEY,
    OURS,
    by_path,
    each_framework,
    hk,
    linen,
    nnx,
    normal,
    step,
)

pytestmark = pytest.mark.usefixtures("quick_compile")
GRIDS = [
    (LSQ(4), LSQ(3, signed=False, zero_point=True)),
    (LSQ(2, per_channel=True, zero_point=True), LSQ(8, per_channel=True)),
    (None, LSQ(5)),
]


def layer_of(framework, conv, **options):
    module = OURS[framework]
    if framework == "nnx":
        kind, sizes = (
            (module.QuantizedConv, (4, 6, 3)) if conv else (module.QuantizedLinear, (4, 6))
        )
        return kind(*sizes, rngs=nnx.Rngs(0), **options)
    if framework == "linen":
        return (
            module.QuantizedConv(6, 3, **options) if conv else module.QuantizedDense(6, **options)
        )
    return module.QuantizedConv1D(6, 3, **options) if conv else module.QuantizedLinear(6, **options)


def build(framework, make, x):
    def calibrated():
        layer = make()
        if framework == "nnx":
            jaxops.nnx.calibrate(layer, [x])
        return layer

    return BUILD[framework](calibrated, x, {})


def named(params):
    """The parameters by role, whatever the framework calls them."""
    roles = {}
    for path, leaf in zip(by_path_names(params), jax.tree.leaves(params), strict=True):
        *_, owner, name = ["", *path.split("/")]
        name = {"w": "kernel", "b": "bias"}.get(name, name)
        roles[f"{owner.split('_')[0]}/{name}" if owner.endswith("_quantizer") else name] = leaf
    return roles


def by_path_names(params):
    return by_path(jax.tree.map(lambda _: np.zeros(()), params))


def textbook(grid, x, step, zero_point, count):
    if grid is None:
        return x
    if zero_point is not None:
        zero_point += jax.lax.stop_gradient(jnp.round(zero_point) - zero_point)
    low, high = (
        (-(2 ** (grid.bits - 1)), 2 ** (grid.bits - 1) - 1)
        if grid.signed
        else (0, 2**grid.bits - 1)
    )
    return OPS["lsq_quantize"].stock(
        x,
        step,
        0.0 if zero_point is None else zero_point,
        qmin=low,
        qmax=high,
        grad_scale=(count / step.size * high) ** -0.5,
    )


@each_framework
@pytest.mark.parametrize("conv", [False, True], ids=["dense", "conv"])
@pytest.mark.parametrize(("weights", "inputs"), GRIDS)
def test_a_layer_starts_and_learns_as_in_the_paper(framework, conv, weights, inputs):
    x = normal((5, 7, 4))
    layer = build(framework, lambda: layer_of(framework, conv, weights=weights, inputs=inputs), x)
    start = named(layer.params)
    for side, grid, array in (("input", inputs, x), ("weight", weights, start["kernel"])):
        if grid is not None:
            sizes = np.abs(np.asarray(array, np.float64))
            mean = sizes.mean((0, 1)[: array.ndim - 1] if grid.per_channel else None)
            assert start[f"{side}/step"].shape == mean.shape
            assert_near(start[f"{side}/step"], 2 * mean / np.sqrt(grid.qmax))

    def formula(params, state, x):
        p = named(params)
        x = textbook(inputs, x, p["input/step"], p.get("input/zero_point"), 28 if conv else 4)
        of_kernel = p.get("weight/step"), p.get("weight/zero_point"), p["kernel"].size
        kernel = textbook(weights, p["kernel"], *of_kernel)
        if not conv:
            return x @ kernel + p["bias"], state
        return OPS["conv"].stock(x, kernel, p["bias"], padding="SAME"), state

    arguments = layer.params, layer.state, x
    assert_close(step(layer)(*arguments), step(layer._replace(apply=formula))(*arguments), "layer")


@each_framework
@pytest.mark.parametrize("conv", [False, True], ids=["dense", "conv"])
def test_only_the_unquantised_operands_are_saved_and_no_product_is_repeated(framework, conv):
    x = normal((5, 7, 4))
    layer = build(framework, lambda: layer_of(framework, conv, weights=LSQ(2), inputs=LSQ(2)), x)
    pull_back = jax.vjp(lambda p, x: layer.apply(p, layer.state, x)[0], layer.params, x)[1]
    large = sorted((leaf for leaf in jax.tree.leaves(pull_back) if leaf.size > 6), key=np.size)
    assert_close(large, [named(layer.params)["kernel"], x], "saved", 0)
    program = str(jax.make_jaxpr(step(layer))(layer.params, layer.state, x))
    assert program.count("conv_general_dilated" if conv else "dot_general") == 3


@each_framework
def test_a_lone_quantiser_counts_one_example(framework):
    grid, x = LSQ(3, per_channel=True), normal((5, 4, 7))
    sizes = (4,) * (framework == "nnx")
    layer = build(framework, lambda: OURS[framework].Quantizer(grid, *sizes, axis=1), x)

    def formula(params, state, x):
        return textbook(grid, x, jax.tree.leaves(params)[0][:, None], None, 28), state

    arguments = layer.params, layer.state, x
    assert_close(step(layer)(*arguments), step(layer._replace(apply=formula))(*arguments), "step")


@pytest.mark.parametrize("implementation", [None, "autodiff"])
@pytest.mark.parametrize("rate", [1e-2, 30.0])
@pytest.mark.parametrize("zeros", [np.s_[:, 0], np.s_[:]], ids=["channel", "all"])
def test_steps_stay_positive_and_finite_and_zeros_can_grow(zeros, rate, implementation):
    layer = jaxops.nnx.QuantizedLinear(
        4, 6, weights=LSQ(4, per_channel=True), implementation=implementation, rngs=nnx.Rngs(0)
    )
    layer.kernel[...] = layer.kernel[...].at[zeros].set(0)
    x = normal((32, 4))
    jaxops.nnx.calibrate(layer, [x])
    layer.weight_quantizer.step[...] = layer.weight_quantizer.step[...].at[1].set(0)
    optimizer = nnx.Optimizer(layer, optax.adam(rate), wrt=nnx.Param)

    @nnx.jit
    def train(layer, optimizer):
        optimizer.update(layer, nnx.grad(lambda m: jnp.square(m(x) - x[:, :1]).mean())(layer))

    for _ in range(40):
        train(layer, optimizer)
    weights = jaxops.nnx.export(layer)[""].weights
    assert np.all((weights.scale > 0) & np.isfinite(weights.scale))
    assert np.isfinite(layer(x)).all()
    assert rate > 1 or weights.values[:, :2].any(0).all()


@given(
    st.sampled_from([LSQ(2), LSQ(8, False, True, True), LSQ(4, True, True, True), LSQ(8)]),
    arrays(np.float32, (6, 3), elements=st.floats(-64, 64, width=32)),
    arrays(np.float32, 3, elements=st.floats(-2, 2, width=32)),
    arrays(np.float32, 3, elements=st.floats(-300, 300, width=32)),
)
def test_integers_reproduce_the_fake_quantised_array(grid, x, step, zero_point):
    params = {"step": step if grid.per_channel else step[0]}
    params |= {"zero_point": zero_point} if grid.zero_point else {}
    integers = grid.export(x, **params)
    assert (
        integers.values.dtype == integers.zero_point.dtype == (np.int8 if grid.signed else np.uint8)
    )
    assert grid.qmin <= integers.values.min() <= integers.values.max() <= grid.qmax
    expected = jaxops.linen.Quantizer(grid).apply({"params": params}, jnp.asarray(x))
    np.testing.assert_array_equal(integers.dequantize(), expected)


BATCHES = [normal((2, 4)), 5 * normal((6, 4), seed=1)]
FIRST_STEP = 2 * np.abs(np.concatenate(BATCHES)).mean() / np.sqrt(127)


def test_linen_calibration_completes_a_float_checkpoint():
    class Model(linen.Module):
        dense: type

        @linen.compact
        def __call__(self, x):
            x = self.dense(6, name="first")(x)
            return linen.BatchNorm(use_running_average=False)(x)

    variables = Model(linen.Dense).init(KEY, BATCHES[0])
    result = jaxops.linen.calibrate(Model(jaxops.linen.QuantizedDense), variables, iter(BATCHES))
    assert_near(result["params"]["first"].pop("input_quantizer")["step"], FIRST_STEP)
    del result["params"]["first"]["weight_quantizer"]
    assert_close(result, variables, "the rest", 0)
    with pytest.raises(ValueError, match="none at kernel"):
        jaxops.linen.calibrate(jaxops.linen.QuantizedDense(6), variables, BATCHES)


def test_haiku_calibration_completes_a_float_checkpoint():
    def forward(dense, training):
        return lambda x: hk.BatchNorm(True, True, 0.9)(dense(6, name="first")(x), training)

    params, state = hk.transform_with_state(forward(hk.Linear, True)).init(KEY, BATCHES[0])
    result = jaxops.haiku.calibrate(
        forward(jaxops.haiku.QuantizedLinear, False), params, BATCHES, state
    )
    assert_near(result.pop("first/input_quantizer")["step"], FIRST_STEP)
    del result["first/weight_quantizer"]
    assert_close(result, params, "the rest", 0)


@each_framework
@pytest.mark.parametrize("factors", [(1, 0.01), (0.01, 1, 0)])
def test_a_shared_layer_is_calibrated_for_its_largest_input(framework, factors):
    x = np.concatenate(BATCHES)

    def forward(layer, x):
        return [layer(factor * x) for factor in factors]

    class Model(linen.Module):
        dense: type

        @linen.compact
        def __call__(self, x):
            return forward(self.dense(6, name="head"), x)

    with jax.debug_nans():
        if framework == "nnx":
            model = jaxops.nnx.quantize(nnx.Linear(4, 6, rngs=nnx.Rngs(0)), [x], forward=forward)
            params = nnx.state(model)
        elif framework == "linen":
            model, variables = Model(jaxops.linen.QuantizedDense), Model(linen.Dense).init(KEY, x)
            params = jaxops.linen.calibrate(model, variables, [x])
            assert_near(named(model.init(KEY, x))["input/step"], FIRST_STEP)
        else:
            params = hk.transform(lambda x: hk.Linear(6, name="head")(x)).init(KEY, x)
            params = jaxops.haiku.calibrate(
                lambda x: forward(jaxops.haiku.QuantizedLinear(6, name="head"), x), params, [x]
            )
    assert_near(named(params)["input/step"], FIRST_STEP)


def test_nnx_calibration_weighs_batches_by_size():
    layer = jaxops.nnx.QuantizedLinear(4, 6, rngs=nnx.Rngs(0))
    jaxops.nnx.calibrate(layer, iter(BATCHES))
    assert_near(layer.input_quantizer.step[...], FIRST_STEP)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LSQ(1), "LSQ: bits must be one of 2, .* 8; got 1"),
        (lambda: LSQ(4.0), "bits must be a static integer; got 4.0"),
        (lambda: LSQ(4, zero_point=3), "zero_point must be one of True, False; got 3"),
        (lambda: jaxops.nnx.Quantizer(4), "lsq must be an LSQ; got 4"),
        (
            lambda: jaxops.nnx.Quantizer(LSQ(4, per_channel=True)),
            "num_features must be .* got None",
        ),
        (lambda: jaxops.nnx.Quantizer(LSQ(4, per_channel=True), 3)(BATCHES[0]), r"\(3,\) channels"),
        (lambda: layer_of("nnx", False, weights=4), "weights must be an LSQ or None; got 4"),
        (lambda: LSQ(4).export(np.array([np.nan]), 1.0), "free of NaN"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
