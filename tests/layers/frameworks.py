"""One way to build and run a layer in each framework."""

from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

import jaxops
from tests import helpers

hk = pytest.importorskip("haiku", reason="needs the extra haiku")
linen = pytest.importorskip("flax.linen", reason="needs the extra flax")
nnx = pytest.importorskip("flax.nnx", reason="needs the extra flax")
KEY = jax.random.key(7)


class Built(NamedTuple):
    params: Any
    state: Any
    apply: Any  # (params, state, x) -> (y, state)


def call(layer, x, keywords):
    return layer(x, **keywords)


def build_nnx(make, x, keywords, run=call):
    graph, params, state = nnx.split(make(), nnx.Param, ...)

    def apply(params, state, x):
        layer = nnx.merge(graph, params, state, copy=True)
        return run(layer, x, keywords), nnx.split(layer, nnx.Param, ...)[2]

    return Built(params, state, apply)


def build_linen(make, x, keywords, run=call):
    class Twice(linen.Module):
        @linen.compact
        def __call__(self, x):
            make()  # takes the first automatic name
            return run(make(), x, keywords)

    state = Twice().init(KEY, x)

    def apply(params, state, x):
        return Twice().apply({"params": params, **state}, x, rngs=KEY, mutable=list(state))

    return Built(state.pop("params", {}), state, apply)


def build_haiku(make, x, keywords, run=call):
    @hk.transform_with_state
    def twice(x):
        make()
        return run(make(), x, keywords)

    return Built(*twice.init(KEY, x), lambda params, state, x: twice.apply(params, state, KEY, x))


BUILD = {"nnx": build_nnx, "linen": build_linen, "haiku": build_haiku}
STOCK = {"nnx": nnx, "linen": linen, "haiku": hk}
OURS = {name: getattr(jaxops, name) for name in STOCK}
each_framework = pytest.mark.parametrize("framework", STOCK)


def normal(shape, dtype=np.float32, seed=0):
    return helpers.normal(shape, dtype=dtype, seed=seed)[0]


def disturbed(tree):
    """Away from the zeros and ones of initialisation, behind which a fault could hide."""
    random = np.random.default_rng(1)

    def moved(leaf):
        if not jax.numpy.issubdtype(leaf.dtype, jax.numpy.floating):
            return leaf
        shifted = np.asarray(leaf) + random.uniform(0.1, 0.4, leaf.shape)
        return jax.numpy.asarray(shifted.astype(leaf.dtype))

    return jax.tree.map(moved, tree)


def is_key(leaf):
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def by_path(tree):
    leaves = jax.tree.flatten_with_path(tree)[0]
    return {
        jax.tree_util.keystr(path, simple=True, separator="/").removesuffix("/value"): (
            np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        )
        for path, leaf in leaves
    }


def step(built):
    """Compiles the output, the new state, and the gradients of the parameters and the input."""

    def run(params, state, x):
        y, pull_back, state = jax.vjp(
            lambda params, x: built.apply(params, state, x), params, x, has_aux=True
        )
        return {"y": y, "state": state, "gradient": pull_back(normal(y.shape, y.dtype, 2))}

    return jax.jit(run)


def push(built):
    """Compiles the output's tangent, in forward mode, along the parameters and the input."""

    def run(params, state, x):
        tangents = jax.tree.map(lambda leaf: normal(leaf.shape, leaf.dtype, 3), (params, x))
        return jax.jvp(lambda params, x: built.apply(params, state, x)[0], (params, x), tangents)[1]

    return jax.jit(run)
