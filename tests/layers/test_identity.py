"""What is done with a layer's class: subclasses, filters, policies, interceptors."""

import abc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.layers.shell import choices
from tests.layers.frameworks import KEY, OURS, STOCK, each_framework, hk, linen, nnx, normal

X = normal((2, 3, 4))


@each_framework
def test_a_stock_layer_is_an_instance_of_ours(framework):
    ours, stock = OURS[framework].LayerNorm, STOCK[framework].LayerNorm
    mine = type("Mine", (ours,), {})
    assert issubclass(stock, ours)
    assert isinstance(object.__new__(stock), ours)
    assert not issubclass(stock, mine)
    assert not issubclass(STOCK[framework].RMSNorm, ours)


def test_nnx_filters_find_the_layers_that_flax_built():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), jaxops.nnx.Dropout(0.5, rngs=rngs))
    model.set_attributes(jaxops.nnx.Dropout, deterministic=True)
    np.testing.assert_array_equal(model(X), X)


@pytest.mark.parametrize("first", [True, False], ids=["set first", "set last"])
@pytest.mark.parametrize("framework", ["nnx", "haiku"])
@pytest.mark.parametrize("chosen", [None, "output"])
def test_a_subclass_keeps_its_own_residual(framework, first, chosen):
    arguments = {"num_features": 4, "rngs": nnx.Rngs(0)} if framework == "nnx" else {"axis": -1}

    class Skip(OURS[framework].RMSNorm):
        def __init__(self):
            if first:
                self.residual = True
            super().__init__(**arguments, residual=chosen)
            if not first:
                self.residual = True

    def run():
        layer = Skip()
        assert layer(X).shape == X.shape
        assert layer.residual is True
        assert choices(layer)["residual"] == chosen

    run() if framework == "nnx" else hk.transform(run).init(KEY)


def test_a_choice_can_be_changed_after_construction():
    layer = jaxops.nnx.RMSNorm(4, residual="output", rngs=nnx.Rngs(0))
    assert (layer.residual, layer.implementation) == ("output", None)
    layer.residual, layer.implementation = None, "autodiff"
    assert choices(layer) == {"residual": None, "implementation": "autodiff"}


class _Skip(jaxops.linen.RMSNorm, abc.ABC):
    @linen.compact
    def __call__(self, x):
        skipped = self.residual(x) if callable(self.residual) else self.residual * x
        return super().__call__(x) + skipped


class _Field(_Skip):
    residual: bool = True


class _Constant(_Skip):
    residual = True


class _Method(_Skip):
    def residual(self, x):
        return x


class _Submodule(_Skip):
    def setup(self):
        self.residual = linen.Dropout(0.5, deterministic=True)


@pytest.mark.parametrize("kind", [_Field, _Constant, _Method, _Submodule])
def test_a_linen_subclass_keeps_its_own_residual(kind):
    expected = linen.RMSNorm().init_with_output(KEY, X)[0] + X
    np.testing.assert_allclose(kind().apply(kind().init(KEY, X), X), expected, atol=1e-5)


@pytest.mark.parametrize("setter", ["ours", "stock"])
@pytest.mark.parametrize("builder", ["ours", "stock"])
def test_a_haiku_policy_reaches_both_classes(setter, builder):
    sides = {"ours": jaxops.haiku, "stock": hk}
    policy = pytest.importorskip("jmp").get_policy("p=f32,c=f32,o=f16")
    policies, kind = sides[setter].mixed_precision, sides[setter].BatchNorm
    model = hk.transform_with_state(lambda x: sides[builder].BatchNorm(True, True, 0.9)(x, True))
    x = X.astype(jnp.bfloat16)
    with policies.push_policy(kind, policy):
        assert policies.get_policy(kind) == policy
        params, state = model.init(KEY, x)
        assert model.apply(params, state, KEY, x)[0].dtype == jnp.float16
    assert params["batch_norm"]["scale"].dtype == jnp.float32
    assert model.init(KEY, x)[0]["batch_norm"]["scale"].dtype == jnp.bfloat16


# Each of these runs in the stock code.
FALLBACKS = {
    "linen": [
        lambda nn: nn.BatchNorm(use_running_average=True)(X),
        lambda nn: nn.LayerNorm()(X, mask=X > 0),
        lambda nn: nn.Conv(2, (1,), precision="highest")(X),
        lambda nn: nn.Dropout(0.5, deterministic=True)(X),
    ],
    "haiku": [
        lambda nn: nn.GroupNorm(1, data_format="NCW")(X),
        lambda nn: nn.Conv1D(2, 1)(X, precision="highest"),
        lambda nn: nn.LayerNorm(-1, False, False)(X.astype(jnp.complex64)),
    ],
}


@pytest.mark.parametrize("framework", FALLBACKS)
def test_an_interceptor_runs_once(framework):
    calls = []

    def count(method, args, kwargs, context):
        calls.append(context.method_name == "__call__")
        return method(*args, **kwargs)

    class Model(linen.Module):
        @linen.compact
        def __call__(self, use):
            with linen.intercept_methods(count):
                use(jaxops.linen)

    for use in FALLBACKS[framework]:
        calls.clear()
        if framework == "linen":
            Model().init(KEY, use)
        else:
            with hk.intercept_methods(count):
                hk.transform(use).init(KEY, jaxops.haiku)
        assert sum(calls) == 1


@pytest.mark.parametrize("mask", [None, X > 0], ids=["op", "stock code"])
def test_intermediates_are_captured_once(mask):
    layer = jaxops.linen.LayerNorm()
    _, state = layer.apply(layer.init(KEY, X), X, mask=mask, capture_intermediates=True)
    assert len(state["intermediates"]["__call__"]) == 1

    class Pair(nnx.Module):
        def __init__(self):
            self.ours = jaxops.nnx.LayerNorm(4, rngs=nnx.Rngs(0))
            self.stock = nnx.LayerNorm(4, rngs=nnx.Rngs(0))

        def __call__(self):
            return self.ours(X, mask=mask), self.stock(X, mask=mask)

    _, found = nnx.capture(Pair(), nnx.Intermediate, method_outputs=nnx.Intermediate)()
    assert len(jax.tree.leaves(found["ours"])) == len(jax.tree.leaves(found["stock"])) == 1
