"""What the loss does not depend on gets no cotangent, since even a 0 would meet infinite slopes."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxops
from jaxops._report.compiler import peak_bytes
from tests.helpers import normal
from tests.support.lean import assert_close, taking_plan

pytestmark = pytest.mark.usefixtures("quick_compile")
X = jnp.array([0.0, 1.0, 4.0, 9.0])  # A root's slope is infinite at the first.


def sharded(function):
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))


def scanned(function):
    def call(root, x):
        def body(carry, _):
            out, metric = function(root, carry[0])
            return (out, carry[1] + metric), metric

        return lax.scan(body, (x, root), length=2)[0]

    return call


def branched(function):
    return lambda root, x: lax.cond(x.sum() > 0, function, lambda root, x: (x, root), root, x)


def logged(root, x):
    jax.debug.callback(lambda _: None, root)
    return jnp.sin(x), x


# Each takes a root and its argument. Only the first of its two results is used.
FUNCTIONS = {
    "compared": lambda root, x: (jnp.where(root > 1, x, 2 * x), x),
    "stopped": lambda root, x: (lax.stop_gradient(root) * jnp.sin(x), x),
    "logged": logged,
    "in a metric": lambda root, x: (jnp.sin(x), root * x),
    "a metric with a root": lambda root, x: (jnp.sin(x), jnp.sqrt(x * x)),
}
# Each takes ``lean`` or nothing, and a function.
PLACES = {
    "lean": lambda wrap, f: wrap(f),
    "jit of lean": lambda wrap, f: jax.jit(wrap(f)),
    "vmap of lean": lambda wrap, f: (
        lambda *args: [y[0] for y in jax.vmap(wrap(f))(*(arg[None] for arg in args))]
    ),
    "scan of lean": lambda wrap, f: scanned(wrap(f)),
    "lean of scan": lambda wrap, f: wrap(scanned(f)),
    "lean of cond": lambda wrap, f: wrap(branched(f)),
    "lean of shard_map": lambda wrap, f: wrap(sharded(f)),
    "lean of nested bodies": lambda wrap, f: wrap(sharded(scanned(branched(f)))),
}


def assert_finite_and_stock_s(derivative, name, place):
    def found(wrap):
        function = PLACES[place](wrap, FUNCTIONS[name])
        return jax.jit(derivative(lambda x: function(jnp.sqrt(x), x)[0].sum()))(X)

    stock = found(lambda f: f)
    assert jnp.isfinite(stock).all()
    with taking_plan(-1):
        assert_close(found(jaxops.lean), stock, 1e-6)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_infinite_slope_outside_the_loss_gives_no_nan(name, place):
    assert_finite_and_stock_s(jax.grad, name, place)


def test_a_second_derivative_has_no_nan_either():
    assert_finite_and_stock_s(jax.hessian, "in a metric", "lean of scan")


def test_an_unused_carry_costs_no_memory():
    def loss(w, xs):
        def body(carry, x):
            h = jnp.tanh(carry[0] @ w + x)
            return (h, carry[1] + jnp.exp(jnp.cos(h[:, None] - h[..., None])).sum()), None

        (h, metric), _ = lax.scan(body, (xs[0], 0.0), xs)
        return h.sum(), metric

    args = normal((32, 32), (40, 16, 32))
    ours, stock = (
        peak_bytes(jax.jit(jax.value_and_grad(f, has_aux=True)).lower(*args).compile())
        for f in (jaxops.lean(loss), loss)
    )
    assert ours <= 1.02 * stock
