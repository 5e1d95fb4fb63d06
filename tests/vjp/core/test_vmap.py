"""``grad`` of ``vmap`` makes one gradient of a shared weight; ``vmap`` of ``grad`` stays lean."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._base.compat import JAX_VERSION
from jaxops._dispatch.run import force_forward
from jaxops._report.compiler import lower_for, peak_bytes
from jaxops.testing._subject import assert_close
from jaxops.vjp.core.record import OPS
from tests.helpers import assert_near, matrix_cell, pull_back

BATCH = 64
# An example's arguments, the shared ones, and any others.
WEIGHTED = {
    "activation_linear": ([(512,)], [(512, 256), (256,)], {"activation": jaxops.gelu}),
    "gated_linear": ([(512,), (512,)], [(512, 256), (256,)], {}),
    "conv": ([(1, 4, 4, 128)], [(3, 3, 128, 128), (128,)], {"padding": "SAME"}),
    "linear_cross_entropy": ([(8, 256)], [(256, 4096)], {"labels": np.arange(8)}),
    "layer_norm": ([(4096,)], [(4096,), (4096,)], {}),
    "rms_norm": ([(4096,)], [(4096,)], {}),
    "group_norm": ([(1, 4096)], [(4096,), (4096,)], {"num_groups": 8}),
    "batch_norm": ([(2, 4096)], [(4096,), (4096,)], {}),
    "lsq_quantize": ([(4096,)], [(4096,)], {"qmin": -8, "qmax": 7}),
    "leaky_relu": ([(4096,)], [(4096,)], {}),
}
CASES = [(name, {}) for name in WEIGHTED] + [("linear_cross_entropy", {"reduction": "none"})]
# An op and a depth, with the first JAX whose CPU compiler meets the bound for them.
MET_FROM = {
    ("activation_linear", 1): (0, 12),
    **{("rms_norm", depth): (0, 12) for depth in (1, 2)},
    **{("linear_cross_entropy", depth): (0, 11) for depth in (1, 2)},
}


def peak(function, *shapes):
    types = jax.tree.map(
        lambda shape: jax.ShapeDtypeStruct(shape, "float32"),
        list(shapes),
        is_leaf=lambda s: type(s) is tuple,
    )
    return peak_bytes(lower_for("cpu", function, *types).compile())


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "depth",
    [matrix_cell(1, id="vmap", quick=False), matrix_cell(2, id="vmap of jit of vmap", quick=True)],
)
@pytest.mark.parametrize(("name", "more"), CASES)
def test_no_op_needs_more_than_stock(name, more, depth, request):
    examples, weights, options = WEIGHTED[name]
    if not more and MET_FROM.get((name, depth), ()) > JAX_VERSION:
        request.applymarker(pytest.mark.xfail(reason="this JAX's CPU makes copies", strict=True))

    def step(function):
        def loss(weights, examples):
            def one(examples):
                out = function(*map(jnp.sin, examples), *weights, **options, **more)
                return jnp.square(jax.tree.leaves(out)[0]).sum()

            mapped = jax.vmap(one) if depth == 1 else jax.vmap(jax.jit(jax.vmap(one)))
            return mapped(examples).sum()

        return jax.value_and_grad(loss, (0, 1))

    batch = (BATCH,) if depth == 1 else (8, BATCH // 8)
    shapes = weights, [(*batch, *shape) for shape in examples]
    ours, stock = (peak(step(f), *shapes) for f in (OPS[name].function, OPS[name].stock))
    assert ours <= 1.05 * stock, f"{ours} against {stock}"


def test_per_example_gradients_keep_their_gain():
    def step(conv, relu, max_pool):
        def loss(kernels, image):
            x = image[None]
            for kernel in kernels:
                x = max_pool(relu(conv(x, kernel, padding="SAME")), (2, 2), (2, 2))
            return jnp.square(x).sum()

        return jax.vmap(jax.grad(loss), (None, 0))

    names, shapes = ("conv", "relu", "max_pool"), ([(3, 3, 1, 32), (3, 3, 32, 64)], (64, 28, 28, 1))
    ours = peak(step(*(OPS[name].function for name in names)), *shapes)
    assert peak(step(*(OPS[name].stock for name in names)), *shapes) >= 2 * ours


@pytest.mark.parametrize("function", [jaxops.multiply, jaxops.rms_norm])
def test_a_shared_16_bit_gradient_is_summed_before_it_is_rounded(function):
    # Half of the examples have the gradient -1, and half 1 + 2**-9, which would round to 1.
    x, g = jnp.ones((256, 2, 1), jnp.bfloat16), np.resize([1, 2**-9, -1, 0], (256, 2, 1))
    mapped = functools.partial(jax.vmap(function, (0, None)), x)
    assert_near(pull_back(mapped, jnp.ones(1, jnp.bfloat16), cotangent=g)[1], 0.25, rtol=2**-8)


@pytest.mark.parametrize("implementation", ["xla", "interpret"])
@pytest.mark.parametrize("name", ["layer_norm", "softmax", "relu"])
def test_a_mapped_axis_is_not_confused_with_another_of_its_size(name, implementation):
    x = np.random.default_rng(0).normal(size=(4, 4, 128)).astype(np.float32)
    ours = functools.partial(OPS[name].function, implementation=implementation)

    def results(function):
        out, pullback = jax.vjp(jax.jit(jax.vmap(function, 1)), x)
        return out, pullback(np.cos(x))

    with force_forward(True):
        assert_close(results(ours), results(OPS[name].stock), name)
