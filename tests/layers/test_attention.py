"""The frameworks' attention layers give the same checkpoints and results on the op."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.testing._subject import assert_close
from tests.layers.frameworks import (
    BUILD,
    KEY,
    OURS,
    STOCK,
    by_path,
    disturbed,
    hk,
    linen,
    nnx,
    normal,
    step,
)

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
]
X = normal((2, 6, 8))
REAL = np.arange(6) < np.array([[4], [6]])
PADDED = linen.make_attention_mask(REAL, REAL)  # Its last two queries see no key.
BASE = {
    "nnx": {"num_heads": 4, "in_features": 8, "decode": False},
    "linen": {"num_heads": 4},
    "haiku": {"num_heads": 4, "key_size": 2, "w_init": hk.initializers.RandomNormal(0.5)},
}
DROPOUT = {"dropout_rate": 0.5, "deterministic": False}
MHA = "MultiHeadAttention"

# The framework, the class, its settings, the call's keywords, the input, and whether the op runs.
CASES = {
    "nnx groups": ("nnx", MHA, {"num_kv_heads": 2}, {"mask": PADDED, "is_causal": True}, X, True),
    "nnx evaluation": ("nnx", MHA, DROPOUT, {"deterministic": True}, X[0], True),
    "nnx dropout": ("nnx", MHA, DROPOUT, {}, X, False),
    "nnx sow": ("nnx", MHA, {}, {"sow_weights": True}, X, False),
    "linen padding": ("linen", MHA, {"precision": "highest"}, {"mask": PADDED}, X, True),
    "linen batch axes": (
        "linen", "MultiHeadDotProductAttention", {"normalize_qk": True, "qkv_features": 32},
        {"mask": PADDED}, jnp.stack([X, -X, 2 * X]), True,
    ),
    "linen self": ("linen", "SelfAttention", {}, {"mask": linen.make_causal_mask(REAL)}, X, True),
    "linen dropout": ("linen", MHA, DROPOUT, {}, X, False),
    "linen own function": (
        "linen", MHA, {"attention_fn": lambda query, key, value: query * key * value}, {}, X, False,
    ),
    "haiku": ("haiku", MHA, {"value_size": 3}, {"mask": PADDED}, X, True),
    "haiku wide mask": ("haiku", MHA, {}, {"mask": PADDED}, X[:1], False),
}  # fmt: skip


def run(layer, x, keywords):
    return layer(x, x, x, **keywords) if isinstance(layer, hk.Module) else layer(x, **keywords)


@pytest.mark.one_in(4)
@pytest.mark.parametrize("case", CASES)
def test_same_checkpoint_and_results(case):
    framework, name, settings, keywords, x, uses_op = CASES[case]

    def build(package):
        def make():
            rngs = {"rngs": nnx.Rngs(0)} if framework == "nnx" else {}
            return getattr(package[framework], name)(**BASE[framework] | settings | rngs)

        return BUILD[framework](make, x, keywords, run)

    stock, ours = build(STOCK), build(OURS)
    np.testing.assert_equal(by_path(ours[:2]), by_path(stock[:2]))
    args = disturbed(stock.params), stock.state, x
    got, expected = (by_path(step(built)(*args)) for built in (ours, stock))
    assert got.keys() == expected.keys()
    for path in expected:
        np.testing.assert_allclose(got[path], expected[path], 1e-4, 1e-4, err_msg=path)
    assert ("custom_vjp" in str(jax.make_jaxpr(ours.apply)(*args))) == uses_op


def test_nnx_decodes_as_stock_attends():
    def make(package):
        return package.MultiHeadAttention(4, 8, rngs=nnx.Rngs(0))

    layer = make(jaxops.nnx)
    layer.init_cache(X.shape)
    steps = [layer(X[:, i : i + 1], decode=True) for i in range(6)]
    assert_close(jnp.concatenate(steps, 1), make(nnx)(X, decode=False, is_causal=True), "decoded")


def test_linen_decodes_as_stock_attends():
    variables = linen.MultiHeadAttention(4, decode=True).init(KEY, X)
    decode = jax.jit(
        functools.partial(jaxops.linen.MultiHeadAttention(4, decode=True).apply, mutable="cache")
    )
    expected = linen.MultiHeadAttention(4).apply(variables, X, mask=linen.make_causal_mask(REAL))
    for i in range(6):
        out, cache = decode(variables, X[:, i : i + 1])
        variables = {**variables, **cache}
        assert_close(out[:, 0], expected[:, i], "decoded")


def test_linen_sows_its_weights():
    def sown(package):
        layer = package.MultiHeadAttention(4)
        return layer.apply(layer.init(KEY, X), X, sow_weights=True, mutable="intermediates")[1]

    assert_close(sown(jaxops.linen), sown(linen), "weights")


@pytest.mark.parametrize(
    ("framework", "options"),
    [("nnx", {"dtype": "float16"}), ("linen", {"force_fp32_for_softmax": True})],
)
def test_the_function_has_flax_s_arguments_and_dtypes(framework, options):
    ours, stock = OURS[framework].dot_product_attention, STOCK[framework].dot_product_attention
    args = *(normal((2, 6, 4, 8), np.float16, seed) for seed in range(3)), normal((6, 6)), PADDED
    got, expected = ours(*args, **options, implementation="xla"), stock(*args, **options)
    assert got.dtype == expected.dtype
    assert_close(got, expected, "attention", 2**-8)
    assert pickle.loads(pickle.dumps(ours)) is ours


def test_a_layer_s_implementation_reaches_the_op():
    with pytest.raises(ValueError, match="implementation='cudnn' serves bfloat16"):
        jaxops.linen.SelfAttention(4, implementation="cudnn").init(KEY, X)
