"""``lean`` around a block inside a Linen or Haiku module gives what the plain block gives."""

import contextlib

import jax
import jax.numpy as jnp
import pytest

import jaxops
from tests.helpers import normal
from tests.support.lean import assert_close, equations

nn = pytest.importorskip("flax.linen", reason="needs the extra flax")
hk = pytest.importorskip("haiku", reason="needs the extra haiku")
pytestmark = pytest.mark.usefixtures("quick_compile")

(X,) = normal((8, 4))
KEY = jax.random.key(0)
SCALE = jnp.array(2.0)  # It is concrete, and so is `SCALE > 0` outside any jit.


def plain(fn):
    return fn


def expecting(runs_unchanged):
    warns = pytest.warns(UserWarning, match="jaxops.lean: fn runs unchanged")
    return warns if runs_unchanged else contextlib.nullcontext()


def is_planned(function, *args):
    names = {equation.primitive.name for equation in equations(jax.make_jaxpr(function)(*args))}
    return "jaxops_lean" in names


class Table(nn.Module):
    """It is used inside the block and after it, and so is what its ``setup`` computes."""

    def setup(self):
        self.table = jnp.cos(jnp.arange(4.0)) * self.param("scale", nn.initializers.ones, (4,))

    def __call__(self, x):
        self.sow("seen", "input", x)
        return x * self.table


def linen_dropout(x):
    return nn.Dropout(0.5, deterministic=False)(x)


# By name, what follows a dense layer and dropout in the block, and whether it can be traced.
LINEN_BLOCKS = {
    "pure": (lambda self, x: x, True),
    "a scanned layer": (lambda self, x: nn.RNN(nn.GRUCell(4))(x[None])[0], True),
    "a batch norm": (lambda self, x: nn.BatchNorm(use_running_average=False)(x), False),
    "sow": (lambda self, x: x * self.sow("intermediates", "seen", x), False),
    "sow in a module with a setup": (lambda self, x: x, False),
    "a value is read": (lambda self, x: x if SCALE > 0 else -x, False),
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", LINEN_BLOCKS)
def test_linen(name):
    rest, can_be_traced = LINEN_BLOCKS[name]

    def model(wrap):
        class Model(nn.Module):
            @nn.compact
            def __call__(self, x):
                table, dropout = Table(), nn.Dropout(0.5, deterministic=False)
                block = wrap(lambda x: rest(self, linen_dropout(dropout(table(nn.Dense(4)(x))))))
                x = block(block(nn.Dense(4)(x)))
                return (dropout(table(nn.Dense(4)(x))) ** 2).sum()

        return Model()

    def init(wrap):
        return jax.vmap(model(wrap).init, (0, None))(KEY[None], X)

    def step(wrap):
        mutable = ["batch_stats", "intermediates", *["seen"] * ("setup" in name)]

        def loss(parameters):
            given = variables | {"params": parameters}
            return model(wrap).apply(given, X, rngs={"dropout": KEY}, mutable=mutable)

        step = jax.value_and_grad(loss, has_aux=True)
        if can_be_traced and wrap is not plain:
            assert is_planned(loss, variables["params"])
        return (step if name == "a value is read" else jax.jit(step))(variables["params"])

    variables = model(plain).init(KEY, X)
    assert_close(init(jaxops.lean), init(plain), 0)
    with expecting(runs_unchanged=not can_be_traced):
        assert_close(step(jaxops.lean), step(plain), 1e-4)


def test_a_bound_linen_module_is_updated():
    norm = nn.BatchNorm(use_running_average=False)

    def step(wrap):
        def loss(variables):
            bound = norm.bind(variables, mutable=["batch_stats"])
            return wrap(lambda x: (bound(x) ** 3).sum())(X), bound.variables["batch_stats"]

        return jax.jit(jax.grad(loss, has_aux=True))(norm.init(KEY, X))

    with expecting(runs_unchanged=True):
        assert_close(step(jaxops.lean), step(plain), 1e-5)


def test_a_linen_setup_that_cannot_be_run_again_is_refused():
    class Noisy(nn.Module):
        def setup(self):
            self.noise = jax.random.normal(self.make_rng("noise"))

        def __call__(self, x):
            return self.sow("intermediates", "seen", x) * self.noise

    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            noisy = Noisy()
            return jaxops.lean(lambda x: noisy(x))(x)

    with pytest.raises(RuntimeError, match=r"jaxops\.lean.*wrap the loss"):
        jax.jit(lambda x: Model().apply({}, x, rngs={"noise": KEY}, mutable=True))(X)


HAIKU_BLOCKS = {
    "pure": (lambda x: x, True),
    "dropout": (lambda x: hk.dropout(hk.next_rng_key(), 0.5, x), False),
    "a batch norm": (lambda x: hk.BatchNorm(True, True, 0.5)(x, is_training=True), False),
    "a value is read": (lambda x: x if SCALE > 0 else -x, False),
}


@pytest.mark.parametrize("in_module", [False, True])
@pytest.mark.parametrize("name", HAIKU_BLOCKS)
def test_haiku(name, in_module):
    rest, can_be_traced = HAIKU_BLOCKS[name]

    def model(wrap):
        def forward(x):
            block = wrap(lambda x: rest(jnp.tanh(hk.Linear(4)(x))))
            x = hk.Linear(4)(block(block(hk.Linear(4)(x))))
            return (hk.dropout(hk.next_rng_key(), 0.5, x) ** 2).sum()

        in_a_module = lambda x: hk.to_module(forward)(name="model")(x)  # noqa: E731
        return hk.transform_with_state(in_a_module if in_module else forward)

    def step(wrap):
        step = jax.value_and_grad(model(wrap).apply, has_aux=True)
        return (step if name == "a value is read" else jax.jit(step))(*variables, KEY, X)

    variables = model(plain).init(KEY, X)
    inits = (jax.vmap(model(wrap).init, (0, None))(KEY[None], X) for wrap in (jaxops.lean, plain))
    assert_close(*inits, 0)
    with expecting(runs_unchanged=not can_be_traced):
        assert_close(step(jaxops.lean), step(plain), 1e-4)
    if can_be_traced:
        assert is_planned(model(jaxops.lean).apply, *variables, KEY, X)
