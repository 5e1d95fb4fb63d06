"""``jaxops.nnx.quantize`` and ``export``."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.layers.lsq import LSQ
from jaxops.testing._subject import assert_close
from tests.helpers import assert_near
from tests.layers.frameworks import KEY, by_path, nnx, normal

pytestmark = pytest.mark.usefixtures("quick_compile")
X = normal((8, 5, 3))
quantize, export = jaxops.nnx.quantize, jaxops.nnx.export


class Model(nnx.Module):
    def __init__(self):
        rngs, mask = nnx.Rngs(0), np.arange(36).reshape(3, 3, 4) % 2
        self.conv = nnx.Conv(3, 4, 3, mask=mask, input_dilation=2, padding=1, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.blocks = nnx.List([jaxops.nnx.GatedMLP(4, 8, rngs=rngs)])
        self.head = nnx.Linear(4, 4, rngs=rngs)
        self.tied = self.head

    def __call__(self, x):
        return self.tied(self.head(self.blocks[0](self.norm(self.conv(x)))))


def test_the_copy_is_close_to_the_model_and_shares_nothing_with_it():
    model = Model()
    before = by_path(nnx.state(model))
    copy = quantize(model, [X])
    assert set(export(copy)) == {"conv", "blocks.0.gate", "blocks.0.up", "blocks.0.down", "head"}
    assert copy.tied is copy.head
    after = by_path(nnx.state(copy))
    assert_close({path: after[path] for path in before}, before, "float parameters", 0)
    assert 0 < np.abs(copy(X) - Model()(X)).mean() < 0.2 * np.abs(Model()(X)).mean()
    copy.head.kernel[...] += 1
    assert type(model.head) is nnx.Linear
    np.testing.assert_equal(by_path(nnx.state(model)), before)


def test_layers_can_be_skipped_or_set_apart():
    copy = quantize(
        Model(),
        weights=lambda path: LSQ(2 if path == "conv" else 4),
        inputs=None,
        skip=["blocks.0"],
    )
    assert (copy.conv.weight_quantizer.lsq.bits, copy.head.weight_quantizer.lsq.bits) == (2, 4)
    assert list(export(copy)) == ["conv", "head"]
    assert list(export(quantize(Model(), [X], skip=["blocks", "tied"]))) == ["conv"]


def test_a_float_model_with_the_exported_weights_computes_the_same():
    model = Model()
    copy = quantize(model, weights=LSQ(3, False, True, True), inputs=None, skip="blocks")
    for path, layer in export(copy).items():
        getattr(model, path).kernel[...] = jnp.asarray(layer.weights.dequantize())
    np.testing.assert_array_equal(copy(X), model(X))


def test_integer_arithmetic_gives_the_layer_s_output():
    grid = LSQ(4, signed=False, zero_point=True)
    layer = quantize(
        nnx.Linear(3, 4, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0)), [X], inputs=grid
    )
    weights, bias, scale, zero_point = export(layer)[""]
    codes = np.clip(np.round(np.asarray(X) / scale) + zero_point, 0, 15).astype(np.int32)
    total = (codes - zero_point) @ (weights.values.astype(np.int32) - weights.zero_point)
    assert_near(layer(X), total * scale * weights.scale + bias, atol=1e-6)


def test_stacked_layers_get_a_step_each():
    stack = nnx.vmap(lambda key: nnx.Linear(3, 3, rngs=nnx.Rngs(key)))(jax.random.split(KEY))

    def forward(stack, x):
        return nnx.scan(lambda x, layer: 9 * layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(
            x, stack
        )

    copy = quantize(stack, [X], forward=forward)
    first, second = copy.input_quantizer.step[...]
    assert_near(first, 2 * np.abs(X).mean() / np.sqrt(127))
    assert second > 3 * first
    weights = export(copy)[""].weights
    assert np.all(np.abs(weights.dequantize() - stack.kernel[...]) <= weights.scale / 2)


def test_a_checkpoint_of_the_copy_fits_layers_built_directly():
    copy = quantize(nnx.Conv(3, 4, 3, rngs=nnx.Rngs(0)), [X])
    direct = jaxops.nnx.QuantizedConv(3, 4, 3, rngs=nnx.Rngs(1))
    nnx.update(direct, nnx.state(copy))
    np.testing.assert_array_equal(direct(X), copy(X))


class Scaled(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: quantize(Model()), "batches must be at least one batch"),
        (lambda: quantize(Model(), X), r"batches must be an iterable of batches, such as \[x\]"),
        (lambda: quantize(Model(), [X], skip=["haed"]), "skip must be paths .* got 'haed'"),
        (lambda: quantize(Model(), [X], weights=4), "weights must be an LSQ or None; got 4"),
        (lambda: quantize(Scaled(3, 3, rngs=nnx.Rngs(0)), [X]), "the subclass Scaled"),
        (lambda: quantize(nnx.Dropout(0.1), [X]), "Linear or Conv left to quantise"),
        (
            lambda: quantize(Model(), [X], forward=lambda model, x: model.conv(x)),
            "none that reaches 'blocks.0.down.input_quantizer'",
        ),
    ],
)
def test_nothing_is_left_out_silently(run, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run()
