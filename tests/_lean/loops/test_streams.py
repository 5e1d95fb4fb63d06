"""The steps around a scan run in chunks with it, with stock JAX's values and derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import P, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import AxisType

import jaxops
from jaxops._base.compat import SCAN_KEEPS_CUSTOM_JVP
from tests.helpers import normal
from tests.support.lean import assert_close, in_chunks_of_time, results
from tests.tiers import examples

BATCH, WIDTH = 4, 3
THROUGH_RULES = pytest.mark.skipif(
    not SCAN_KEEPS_CUSTOM_JVP, reason="on this JAX a stream ends at a custom_jvp"
)


def recur(w, xs, start=None, reverse=False):
    """The last state, and every state. The batch comes first, as in Flax."""

    def cell(h, x):
        h = jnp.tanh(h @ w / 3 + x) + jax.nn.relu(x) / 9
        return h, h

    start = jnp.zeros_like(xs[:, 0]) if start is None else start
    last, ys = lax.scan(cell, start, xs.swapaxes(0, 1), reverse=reverse)
    return last, ys.swapaxes(0, 1)


def layer(w, xs, **options):
    return recur(w, xs, **options)[1]


def with_dropout(w, xs):
    ys = layer(w, xs)
    return jnp.where(jax.random.bernoulli(jax.random.key(0), 0.7, ys.shape), ys, 0)


def decoded(w, xs):
    """The second scan starts where the first ends, so they cannot share a loop."""
    last, ys = recur(w, xs)
    return layer(w.T, ys, start=last)


def with_rule(function, tangent):
    """Its derivative is ``tangent(x, t)``, which need not be that of ``function``."""
    custom = jax.custom_jvp(function)
    custom.defjvp(lambda xs, ts: (custom(*xs), tangent(*xs, *ts)))
    return custom


def by_time(xs):
    return jnp.cos(jnp.arange(xs.shape[1]))[:, None]


@jax.custom_jvp
def scaled(x, scale):
    return x * scale


@functools.partial(scaled.defjvp, symbolic_zeros=True)
def _(primals, tangents):
    """Each tangent that is present changes the other's share."""
    given = [t for t in tangents if not isinstance(t, SymbolicZero)]
    return scaled(*primals), sum(primals[0] * t for t in given) / len(given)


def refuse(x, t):
    raise RuntimeError("It has no derivative.")


rounded = with_rule(jnp.floor, lambda x, t: t * jnp.cos(x) * by_time(x) / x.shape[1])
mixing_rule = with_rule(jnp.sin, lambda x, t: t - t.mean(1, keepdims=True))
mixing_second_rule = with_rule(jnp.sin, lambda x, t: t * mixing_rule(x))
RULES = {
    "relu": lambda w, xs: jax.nn.relu(xs),
    "softplus": lambda w, xs: jax.nn.softplus(xs),
    "a rule of its own": lambda w, xs: rounded(xs),
    "a rule with a weight": lambda w, xs: scaled(xs, w[0]) + scaled(xs, jnp.ones(WIDTH)),
    "a rule that mixes times": lambda w, xs: mixing_rule(xs),
    "a second rule that mixes times": lambda w, xs: mixing_second_rule(xs),
    "no derivative": lambda w, xs: xs + with_rule(jnp.sin, refuse)(lax.stop_gradient(xs)),
    "custom_vjp": lambda w, xs: jaxops.gelu(xs),
}
LAYERS = RULES | {
    "forward": layer,
    "backward": lambda w, xs: layer(w, xs, reverse=True),
    "projection": lambda w, xs: jnp.sin(xs @ w),
    "flattened": lambda w, xs: (xs.reshape(-1, WIDTH) @ w).reshape(xs.shape),
    "residual": lambda w, xs: xs + layer(w, xs),
    "dropout": with_dropout,
    "centred": lambda w, xs: xs - xs.mean(1, keepdims=True),
    "positions": lambda w, xs: xs * by_time(xs),
    "shifted": lambda w, xs: xs + jnp.roll(xs, 1, 1),
    "decoded": decoded,
}
ENDS = {
    "mean square": lambda ys: jnp.mean(ys**2),
    "last": lambda ys: ys[:, -1],
    "part of one time": lambda ys: ys[1:, 17, ::2],
    "each time": lambda ys: (ys**2).sum(2),
    "pooled": lambda ys: ys.mean(1) + ys.max(1),
    "all": lambda ys: ys,
}


def network(names, end):
    def run(w, xs):
        for name in names:
            xs = LAYERS[name](w, xs)
        return ENDS[end](xs)

    return run


def check(function, length=67, through=results, place=lambda *args: args):
    with jax.enable_x64(True):
        args = place(*normal((WIDTH, WIDTH), (BATCH, length, WIDTH), dtype=float))
        with in_chunks_of_time() as changed:
            ours = through(jaxops.lean(function, recompute=1 / 3), *args)
        assert changed
        assert_close(ours, through(function, *args), 1e-10)


@pytest.mark.usefixtures("quick_compile")
class TestValues:
    @pytest.mark.one_in(2)
    @pytest.mark.parametrize(
        ("names", "end"),
        [
            (("projection", "dropout", "flattened", "residual"), "mean square"),
            (("backward", "positions"), "each time"),
            (("centred", "forward"), "last"),
            (("backward",), "part of one time"),
            (("decoded", "softplus"), "pooled"),
        ],
        ids=str,
    )
    def test_examples(self, names, end):
        check(network(names, end), length=149)

    @examples(quick=2, full=25)
    @given(
        st.lists(st.sampled_from([*LAYERS]), max_size=3),
        st.sampled_from(["forward", "backward"]),
        st.sampled_from([*ENDS]),
        st.integers(64, 300),
        st.data(),
    )
    def test_random_networks(self, names, scan, end, length, data):
        check(network(data.draw(st.permutations([*names, scan])), end), length)

    @pytest.mark.one_in(2)
    @pytest.mark.parametrize("name", RULES)
    def test_custom_rules_hold(self, name):
        check(network([name, "forward", name], "mean square"))

    @pytest.mark.one_in(4)
    @pytest.mark.parametrize("name", ["projection", *RULES])
    def test_forward_mode_over_the_gradient(self, name):
        def curvature(function, w, xs):
            return jax.jit(lambda w: jax.jvp(lambda w: jax.grad(function)(w, xs), [w], [w]))(w)

        check(network(["forward", name], "mean square"), through=curvature)

    @THROUGH_RULES
    def test_a_rule_that_mixes_times_only_in_its_third_derivative_is_refused_there(self):
        third = with_rule(jnp.sin, lambda x, t: t * mixing_second_rule(x))
        w, xs = normal((WIDTH, WIDTH), (BATCH, 67, WIDTH))
        loss = jaxops.lean(lambda s: third(layer(s * w, xs)).sum(), recompute=1 / 3)
        with in_chunks_of_time(), pytest.raises(NotImplementedError, match="mixes the steps"):
            jax.eval_shape(jax.jacfwd(jax.jacfwd(jax.grad(loss))), 1.0)

    @pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["Auto", "Explicit"])
    def test_with_the_batch_sharded(self, kind):
        with jax.set_mesh(jax.make_mesh((2,), ("data",), (kind,))):
            function = network(["forward", "projection", "relu"], "mean square")
            check(function, place=lambda w, xs: (w, jax.device_put(xs, P("data"))))

    def test_a_16_bit_weight_s_gradient_is_summed_in_float32(self):
        """In bfloat16 a sum of equal terms stops growing after 256 of them."""
        length = 2**16

        def loss(w, start):
            _, ys = lax.scan(lambda h, _: (h, h), start, length=length)
            return (ys @ w).astype(jnp.float32).sum()

        ones = jnp.ones(2, jnp.bfloat16)
        with in_chunks_of_time() as changed:
            gradient, _ = jax.jit(jax.grad(jaxops.lean(loss, recompute=1 / 3), (0, 1)))(ones, ones)
        assert changed
        np.testing.assert_array_equal(gradient.astype(float), length)


@THROUGH_RULES
@pytest.mark.one_in(2)
@pytest.mark.parametrize("end", ["mean square", "last"])
def test_two_recurrent_layers_need_far_less_than_one_stack(end):
    def loss(weights, xs):
        for w in weights[1:]:
            xs = layer(w, jax.nn.relu(xs @ (weights[0] if xs.shape[2] == 2 else w)))
        return ENDS[end](xs).sum()

    shapes = (2, 128), (128, 128), (128, 128), (32, 4099, 2)
    *weights, xs = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)
    stack = 32 * 4099 * 128 * 4
    assert jaxops.report(jaxops.lean(loss, recompute=1 / 3), weights, xs).temp_bytes < stack / 4
