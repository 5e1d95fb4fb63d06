"""What ``linear_cross_entropy`` adds to the loss, and what it needs in memory and communication."""

import collections
import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._report.compiler import lower_for, peak_bytes
from jaxops.testing._subject import assert_close
from jaxops.vjp.core.record import OPS
from tests.helpers import INF, NEWEST, assert_near, matrix_cell, pull_back
from tests.support import heads
from tests.support.communication import collectives

head, stock = jaxops.linear_cross_entropy, OPS["linear_cross_entropy"].stock
CPUS = jax.devices("cpu")
FEW, MANY = 4, 64  # At a width of 8, these fall on both sides of the choice of what to save.


def draw(tokens, width=8, classes=32, dtype=np.float32):
    random = np.random.default_rng(0)
    labels = random.integers(0, classes, tokens, np.int32)
    hidden, kernel = (
        random.normal(size=(*labels.shape, width)),
        random.normal(size=(width, classes)),
    )
    return hidden.astype(dtype), (kernel / math.sqrt(width)).astype(dtype), labels


@pytest.mark.parametrize(("tokens", "softcap"), [(FEW, None), (MANY, 2.0)])
def test_bias_temperature_and_softcap(tokens, softcap):
    hidden, kernel, labels = draw(tokens)

    def results(function):
        def loss(hidden, kernel, bias, temperature, softcap):
            return function(
                hidden, kernel, labels, bias=bias, temperature=temperature, softcap=softcap
            )

        return pull_back(loss, hidden, kernel, kernel[0], 0.7, softcap, cotangent=0.3)

    assert_close(results(head), results(stock), "head")


def test_a_class_that_the_bias_rules_out_gives_no_nan():
    def loss(temperature):
        bias = jnp.float32([1, 0, -INF])
        return head(jnp.zeros((1, 2)), jnp.zeros((2, 3)), [0], bias=bias, temperature=temperature)

    assert_near(jax.grad(loss)(1.0), 1 / (1 + math.e))


def test_a_float32_loss_from_16_bit_operands():
    args = jnp.zeros((4, 2), "bfloat16"), jnp.zeros((2, 32000), "bfloat16"), [0] * 4
    assert head(*args).dtype == jnp.bfloat16
    assert_near(head(*args, dtype="float32"), math.log(32000), rtol=1e-6)


@pytest.mark.parametrize("tokens", [FEW, MANY])
def test_a_loss_scale_keeps_a_tiny_float16_gradient_alive(tokens):
    hidden = np.ones((tokens, 8), np.float16) * np.eye(8, dtype=np.float16)[0]
    kernel = np.zeros((8, 32), np.float16)
    kernel[0, 31] = -14
    loss = functools.partial(head, labels=[0] * tokens, dtype="float32")
    gradient = pull_back(loss, hidden, kernel, cotangent=2.0**15)[2]
    assert_near(gradient[0, 31], 2**15 * math.exp(-14) / 31, rtol=0.005)


@pytest.mark.parametrize("tokens", [FEW, MANY])
@pytest.mark.parametrize(
    ("reduction", "weight", "scale"), [("mean", 1e5, 1), ("sum", 1e-7, 2**20), ("sum", 1e5, 1e-5)]
)
def test_float16_gradients_at_any_weights(tokens, reduction, weight, scale):
    *args, labels = draw(tokens, dtype=np.float16)
    options = {"labels": labels, "weights": np.full(tokens, weight, "f"), "reduction": reduction}
    got = pull_back(functools.partial(head, **options), *args, cotangent=scale)
    expected = pull_back(
        functools.partial(stock, **options), *map(np.float32, args), cotangent=scale
    )
    assert_close(got, expected, "float16", 2**-10)


@pytest.mark.one_in(3)
@pytest.mark.parametrize(("tokens", "reduction"), [(FEW, "sum"), (MANY, "mean"), (MANY, "none")])
def test_a_gradient_has_a_derivative_by_a_weight_of_zero(tokens, reduction):
    hidden, kernel, labels = draw(tokens)

    def mixed(function, weights):
        def loss(hidden, kernel, weights):
            return function(hidden, kernel, labels, weights=weights, reduction=reduction).sum()

        def probe(weights):
            return sum(
                jnp.sin(g + 1).sum() for g in jax.grad(loss, (0, 1))(hidden, kernel, weights)
            )

        return jax.grad(probe)(weights)

    got, expected = jax.jit(lambda w: (mixed(head, w), mixed(stock, w)))(np.arange(tokens) % 2.0)
    assert_close(got, expected, "mixed derivative")


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    "mapping", [jax.lax.map, lambda f, batch: jax.vmap(f)(batch)], ids=["scan", "vmap"]
)
@pytest.mark.parametrize(
    "tokens", [matrix_cell(n, id=str(n), quick=n in (16, 300)) for n in (16, 128, 250, 300, 1024)]
)
def test_micro_batches_need_no_more_than_stock(mapping, tokens):
    def peak(function):
        def loss(kernel, *batch):
            return mapping(lambda each: function(each[0], kernel, each[1]), batch).mean()

        shapes = ((128, 16000), "float32"), ((32, tokens, 128), "float32"), ((32, tokens), "int32")
        types = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
        return peak_bytes(lower_for("cpu", jax.value_and_grad(loss), *types).compile())

    assert peak(head) <= 1.05 * peak(stock)


@pytest.mark.full
@pytest.mark.parametrize(
    ("tokens", "argnums", "most"),
    [
        pytest.param(32, (0, 1), INF, id="32"),
        pytest.param(2048, (0, 1), 1500, id="2048"),
        pytest.param(4096, (0, 1), INF, id="4096"),
        pytest.param(8192, (0, 1), 2650, id="8192"),
        pytest.param(8192, 0, 1377, id="8192 frozen"),
    ],
)
@NEWEST
def test_a_large_vocabulary_on_an_h100(gpu_compiler, tokens, argnums, most):

    peak, moved = heads.tied_head_cost(head, tokens, argnums)
    stock_peak, stock_moved = heads.tied_head_cost(heads.stock, tokens, argnums)
    assert peak <= min(most * 2**20, 1.05 * stock_peak)
    assert moved <= stock_moved


LAYOUTS = {  # The specs of the tokens and of the kernel.
    "data": (jax.P(("a", "b")), jax.P()),
    "FSDP": (jax.P(("a", "b")), jax.P(("a", "b"))),
    "FSDP over classes": (jax.P(("a", "b")), jax.P(None, ("a", "b"))),
    "vocabulary": (jax.P(), jax.P(None, ("a", "b"))),
    "FSDP and vocabulary": (jax.P("a"), jax.P("a", "b")),
}


@pytest.mark.one_in(5)
@pytest.mark.parametrize(
    ("layout", "kinds", "length"),
    [
        matrix_cell(
            layout, kinds, length, id=f"{layout}-{kinds}-{length}", quick=(i + j + length) % 3 == 0
        )
        for i, layout in enumerate(LAYOUTS)
        for j, kinds in enumerate(["Auto Auto", "Explicit Explicit", "Explicit Auto"])
        for length in (8, 256)
    ],
)
def test_a_sharded_head_gathers_once_and_reduces_once(layout, kinds, length):
    hidden, kernel, labels = draw((4, length), 16, 16384)
    axis_types = tuple(getattr(jax.sharding.AxisType, kind) for kind in kinds.split())
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types, devices=CPUS)
    tokens, weights = (jax.NamedSharding(mesh, spec) for spec in LAYOUTS[layout])

    def step(function):
        def loss(hidden, kernel, bias, softcap, labels):
            return function(hidden, kernel, labels, bias=bias, softcap=softcap, z_loss=0.01)

        return jax.jit(jax.value_and_grad(loss, (0, 1, 2, 3)))

    args = hidden, kernel, kernel[0], np.float32(3), labels
    placed = jax.device_put(args, (tokens, weights, None, None, tokens))
    compiled = step(head).lower(*placed).compile()
    assert_close(compiled(*placed), step(stock)(*args), "sharded")
    large = [found for found in collectives(compiled) if found.size >= kernel.size // 4]
    assert not [found for found in large if found.is_in_a_loop or found.size > kernel.size]
    # XLA takes one step for each axis of the kernel that it has to gather.
    steps = 2 if layout == "FSDP and vocabulary" and "Auto" in kinds else 1
    # A permutation only swaps two devices' shards, so it is neither a gather nor a reduction.
    sent = {found.instruction: found.kind for found in large if found.kind != "collective-permute"}
    counts = collections.Counter(kind == "all-gather" for kind in sent.values())
    assert counts[True] <= steps and counts[False] <= 1


@pytest.mark.one_in(2)
@pytest.mark.parametrize("length", [8, 256])
@pytest.mark.parametrize("tokens", [jax.P(), jax.P("a")], ids=["whole", "split"])
def test_classes_that_an_auto_axis_splits_stay_where_they_are(tokens, length):
    args = draw((4, length), 16, 16384)
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2, devices=CPUS)
    with jax.set_mesh(mesh):
        placed = jax.device_put(args, (tokens, jax.P(None, "b"), tokens))
        compiled = jax.jit(jax.value_and_grad(head, (0, 1))).lower(*placed).compile()
    assert_close(compiled(*placed), jax.jit(jax.value_and_grad(stock, (0, 1)))(*args), "sharded")
    sizes = [found.size for found in collectives(compiled)]
    assert 0 < max(sizes) <= args[1].size // 2


@pytest.mark.parametrize(
    ("argument", "value", "shown"),
    [
        ("bias", np.ones(3), "shape (3,)"),
        ("temperature", 0, "0"),
        ("temperature", np.ones(2), "shape (2,)"),
        ("softcap", INF, "inf"),
        ("dtype", "int32", "'int32'"),
        ("dtype", "flaot32", "'flaot32'"),
    ],
)
def test_bad_arguments(argument, value, shown):
    message = rf"jaxops.linear_cross_entropy: {argument} must be .*; got {re.escape(shown)}"
    with pytest.raises((TypeError, ValueError), match=message):
        head(*draw(FEW), **{argument: value})
