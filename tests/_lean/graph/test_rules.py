"""What the table of primitives allows to be repeated is repeated, with the same gradients."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType

import jaxops
from jaxops._lean.graph.rules import product_flops
from tests.helpers import normal
from tests.support.lean import assert_agrees, plan_of, repeated_by, taking_plan

pytestmark = pytest.mark.usefixtures("quick_compile")
W, X = normal((64, 64), (128, 64))
CODES = (37 * jnp.arange(128 * 64) % 256).astype(jnp.uint8).reshape(X.shape)
SIZES = jnp.array([100, 28])

# By a primitive, a function that uses it on the way from one saved array to another.
USES = {
    "name": lambda x: checkpoint_name(x, "hidden"),
    "gather": lambda x: x[jnp.arange(512) % 128].reshape(4, *x.shape),
    "and": lambda x: x * (CODES & 15),
    "shift_right_logical": lambda x: x * (CODES >> 4),
    "bitcast_convert_type": lambda x: x * lax.bitcast_convert_type(CODES, jnp.int8),
    "argmax": lambda x: x * jnp.stack([CODES, 255 - CODES]).argmax(0),
    "random_bits": lambda x: x * jax.random.normal(jax.random.key(0), x.shape),
    "ragged_dot_general": lambda x: lax.ragged_dot(x, jnp.stack([W, -W]) / 8, SIZES),
}


def check_is_repeated(name, use):
    def loss(w, x):
        return (jnp.sin(use(jnp.tanh(x @ w / 8)) / 16) ** 2 @ w).mean()

    with taking_plan(-1):
        assert repeated_by(plan_of(loss, W, X, recompute=1)).get(name)
        assert_agrees(loss, W, X, recompute=1)


@pytest.mark.parametrize("name", USES)
def test_it_is_repeated(name):
    check_is_repeated(name, USES[name])


@pytest.mark.parametrize(
    ("name", "kind", "place"),
    [
        ("sharding_constraint", AxisType.Auto, lax.with_sharding_constraint),
        ("reshard", AxisType.Explicit, jax.sharding.reshard),
    ],
    ids=["Auto", "Explicit"],
)
def test_a_placement_is_repeated(name, kind, place):
    def block(x, w):
        return place(jnp.sin(place(x, P("a")) @ w / 8) ** 2, P("a")) ** 3

    def loss(w, x):
        return (block(block(x, w), w) @ w).mean()

    mesh = jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh), taking_plan(-1):
        x = jax.device_put(X, P("a"))
        assert repeated_by(plan_of(loss, W, x)).get(name)
        assert_agrees(loss, W, x)


def test_a_repeated_draw_is_not_a_second_use_of_its_key():
    def loss(w, key):
        return jnp.sin(X @ w * jax.random.normal(key, X.shape)).sum()

    with jax.debug_key_reuse(True), taking_plan(-1):
        ours, stock = (
            jax.jit(jax.grad(f))(W, jax.random.key(0)) for f in (jaxops.lean(loss), loss)
        )
    assert jnp.allclose(ours, stock, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("function", "flops"),
    [
        (lambda: X @ W, 2 * 128 * 64 * 64),
        (lambda: lax.ragged_dot(X, jnp.stack([W, W]), SIZES), 2 * 128 * 64 * 64),
        (lambda: jnp.convolve(X.ravel(), W[0], "same"), 2 * X.size * 64),
        (lambda: lax.scan(lambda x, _: (x @ W, ()), X, length=3), 3 * 2 * 128 * 64 * 64),
        (lambda: jnp.tanh(X).sum(), 0),
    ],
    ids=["product", "ragged product", "convolution", "loop", "no product"],
)
def test_flops(function, flops):
    assert product_flops(jax.make_jaxpr(function)().jaxpr) == flops
