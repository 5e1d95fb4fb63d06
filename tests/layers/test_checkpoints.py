"""What users have stored must keep opening: these names and shapes are a format."""

import jax
import numpy as np
import pytest

import jaxops
from jaxops.layers.lsq import LSQ
from tests.layers.frameworks import BUILD, OURS, by_path, disturbed, each_framework, nnx, normal

pytestmark = pytest.mark.usefixtures("quick_compile")


def model(layers, seed):
    rngs = nnx.Rngs(seed)
    norms = (layers.BatchNorm, layers.LayerNorm, layers.RMSNorm)
    return nnx.Sequential(
        layers.Conv(3, 4, (3, 3), rngs=rngs),
        *(norm(4, rngs=rngs) for norm in norms),
        layers.GroupNorm(4, 2, rngs=rngs),
        layers.Dropout(0.5, rngs=rngs),
    )


def test_orbax_restores_stock_layers_into_ours_and_back(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint")
    stock, ours, again = model(nnx, 0), model(jaxops.nnx, 1), model(nnx, 2)
    nnx.update(stock, disturbed(nnx.state(stock)))
    with orbax.StandardCheckpointer() as checkpointer:
        for name, source, target in (("there", stock, ours), ("back", ours, again)):
            checkpointer.save(tmp_path / name, nnx.state(source))
            checkpointer.wait_until_finished()
            nnx.update(target, checkpointer.restore(tmp_path / name, nnx.state(target)))
    np.testing.assert_equal(by_path(nnx.state(again)), by_path(nnx.state(stock)))
    x = normal((2, 5, 5, 3))
    np.testing.assert_allclose(ours(x), stock(x), rtol=1e-4, atol=1e-5)


QUANTIZERS = {
    "input_quantizer/step": (),
    "weight_quantizer/step": (6,),
    "weight_quantizer/zero_point": (6,),
}
SCOPES = {
    "nnx": ("", ""),
    "linen": ("GatedMLP_1/", "QuantizedDense_1/"),
    "haiku": ("gated_mlp_1/", "quantized_linear_1/"),
}


@each_framework
def test_the_parameters_of_our_own_layers(framework):
    layers, (block, dense) = OURS[framework], SCOPES[framework]
    sizes, options = ((4, 6), {"rngs": nnx.Rngs(0)}) if framework == "nnx" else ((6,), {})
    kernel, bias = ("w", "b") if framework == "haiku" else ("kernel", "bias")

    def shapes(kind, **more):
        built = BUILD[framework](lambda: kind(*sizes, **options, **more), normal((2, 4)), {})
        return jax.tree.map(np.shape, by_path(built.params))

    assert shapes(layers.GatedMLP) == {
        f"{block}{name}/{leaf}": shape
        for name, size in {"gate": (4, 6), "up": (4, 6), "down": (6, 4)}.items()
        for leaf, shape in ((kernel, size), (bias, size[1:]))
    }
    kind = layers.QuantizedDense if framework == "linen" else layers.QuantizedLinear
    expected = QUANTIZERS | {kernel: (4, 6), bias: (6,)}
    grid = LSQ(4, per_channel=True, zero_point=True)
    assert shapes(kind, weights=grid) == {dense + path: shape for path, shape in expected.items()}
