import jax
import pytest

from jaxops.testing._subject import assert_close
from tests.layers.frameworks import (
    BUILD,
    OURS,
    by_path,
    disturbed,
    each_framework,
    nnx,
    normal,
    step,
)

pytestmark = pytest.mark.usefixtures("quick_compile")


@pytest.mark.one_in(2)
@each_framework
@pytest.mark.parametrize(
    ("name", "options", "activation"),
    [
        ("MLP", {}, jax.nn.gelu),
        ("GatedMLP", {}, jax.nn.silu),
        ("GatedMLP", {"activation": jax.nn.soft_sign}, jax.nn.soft_sign),
    ],
)
def test_a_block_is_its_formula_and_saves_no_activated_array(framework, name, options, activation):
    x, kind = normal((2, 5, 4)), getattr(OURS[framework], name)
    sizes, extra = ((4, 16), {"rngs": nnx.Rngs(0)}) if framework == "nnx" else ((16,), {})
    block = BUILD[framework](lambda: kind(*sizes, **options, **extra), x, {})
    params = disturbed(block.params)
    names = ["/".join(path.split("/")[-2:]) for path in by_path(params)]
    kernel, bias = ("w", "b") if framework == "haiku" else ("kernel", "bias")

    def formula(params, state, x):
        leaves = dict(zip(names, jax.tree.leaves(params), strict=True))

        def dense(name, x):
            return x @ leaves[f"{name}/{kernel}"] + leaves[f"{name}/{bias}"]

        up = dense("up", x)
        return dense(
            "down", activation(up) if name == "MLP" else activation(dense("gate", x)) * up
        ), state

    arguments = params, block.state, x
    assert_close(step(block)(*arguments), step(block._replace(apply=formula))(*arguments), name)
    pull_back = jax.vjp(lambda params: block.apply(params, block.state, x)[0], params)[1]
    wide = [leaf for leaf in jax.tree.leaves(pull_back) if leaf.shape == (2, 5, 16)]
    assert len(wide) == (1 if name == "MLP" else 2)
