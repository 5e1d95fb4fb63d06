"""No test here needs cuDNN. JAX lowers its calls without it, and an imitation gives values."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as fused

import jaxops
from jaxops._base import compat
from jaxops._report.compiler import lower_for, saved_bytes
from jaxops.testing._subject import assert_close
from tests.helpers import INF, NAN
from tests.support.attention import both_passes, closed_form, draw
from tests.support.cudnn import as_if_installed, imitated, imitation, lowered

pytestmark = pytest.mark.usefixtures("quick_compile")
attention = jaxops.dot_product_attention
BF16 = jnp.bfloat16
LENGTHS = {"query_seq_lengths": np.int32([4, 6]), "key_value_seq_lengths": np.int32([6, 0])}
MASK = np.random.default_rng(0).random((2, 1, 6, 6)) < 0.5


@pytest.fixture
def installed():
    with as_if_installed():
        yield


def preferring_cudnn(*args, **options):
    with jaxops.options(implementation="cudnn"):
        return attention(*args, **options)


def calls(text):
    """The result types of each call to cuDNN."""
    return re.findall(r"__cudnn\$fmha.*-> (.*)", text)


def types(*shapes, dtype=BF16):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def step(function=attention, **options):
    return jax.grad(lambda *args: function(*args, **options).astype("float32").sum(), (0, 1, 2))


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ({}, {"is_causal": True}, None),
        ({"dtype": np.float16, "queries": 4}, {"local_window_size": (2, 0), **LENGTHS}, None),
        ({}, {"mask": MASK}, None),
        ({}, {"bias": np.ones((4, 6, 6), BF16)}, None),
        ({"dtype": np.float32}, {}, "got float32"),
        ({}, {"softcap": 30.0}, "has no softcap"),
        ({"features": 12}, {}, "a multiple of 8"),
        ({"features": 264}, {}, "a multiple of 8 up to"),
        ({"queries": 1}, {}, "even numbers of queries and keys"),
        ({}, {"local_window_size": 2}, "a window that ends at its query"),
        ({}, {"local_window_size": (2, 0), "mask": MASK}, "a window only with no bias"),
        ({}, {"mask": MASK[:, :, :1]}, "spans both lengths"),
        ({}, {"bias": np.ones((6, 6), np.float32)}, "a bias of dtype bfloat16"),
    ],
)
def test_which_calls_go_to_cudnn(gpu_compiler, installed, sizes, options, reason):
    args = draw(**{"dtype": BF16} | sizes)[:3]
    text = lowered(step(preferring_cudnn, **options), args)
    passes = re.findall(r"__cudnn\$fmha\w*Softmax(\w*)", text)
    assert sorted(passes) == (["", "Backward"] if reason is None else [])
    if reason is not None:
        with pytest.raises(ValueError, match=f"implementation='cudnn' .*{reason}"):
            attention(*args, **options, implementation="cudnn")


@pytest.mark.parametrize(
    ("function", "layout", "expected"),
    [
        (attention, {}, True),
        (lambda *args: jax.vmap(step())(*(a[None] for a in args)), {}, True),
        (
            lambda *args: jax.vmap(step(preferring_cudnn, mask=MASK))(*(a[None] for a in args)),
            {},
            True,
        ),
        (step(), {"count": 2, "kind": "Explicit", "spec": ("x",)}, True),
        (step(), {"count": 2, "kind": "Explicit", "spec": (None, None, "x")}, True),
        (step(), {"count": 2, "spec": (None, "x")}, False),
        (step(implementation="xla"), {}, False),
    ],
    ids=["inference", "vmap", "mapped mask", "explicit batch", "explicit heads", "auto", "xla"],
)
def test_under_transformations(gpu_compiler, installed, function, layout, expected):
    assert ("__cudnn$fmha" in lowered(function, draw(dtype=BF16)[:3], **layout)) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"is_causal": True, **LENGTHS}, True),
        ({"mask": MASK}, False),
        ({"bias": np.ones((4, 6, 6), BF16)}, False),
    ],
    ids=["lengths", "mask", "bias"],
)
def test_by_default_it_gets_no_bias_or_mask(gpu_compiler, installed, options, expected):
    assert bool(calls(lowered(step(**options), draw(dtype=BF16)[:3]))) == expected


@pytest.mark.parametrize("function", [attention, preferring_cudnn], ids=["default", "preferred"])
@pytest.mark.parametrize(
    ("batch", "expected"),
    [((65535,), True), ((65536,), False), ((255, 257), True), ((256, 256), False),
     ((2, 128, 256), False)],
)  # fmt: skip
def test_a_batch_past_the_grid_is_kept_from_it(gpu_compiler, installed, function, batch, expected):
    gradients = step(function)
    for _ in batch[1:]:
        gradients = jax.vmap(gradients)
    assert bool(calls(lowered(gradients, types(*[(*batch, 2, 1, 8)] * 3)))) == expected


def test_a_batch_past_the_grid_is_refused_by_name(installed):
    with pytest.raises(ValueError, match="serves a batch of at most 65,535; got 65,536"):
        jax.eval_shape(step(implementation="cudnn"), *types(*[(65536, 2, 1, 8)] * 3))


@pytest.mark.parametrize(
    ("version", "expected"), [(90900, True), (91000, False), (91001, False), (91002, True)]
)
def test_two_versions_count_as_missing(monkeypatch, version, expected):
    monkeypatch.setattr(fused, "check_cudnn_version", lambda: version)
    assert compat.has_cudnn.__wrapped__() == expected


@pytest.mark.parametrize(
    ("name", "dtype", "argnums"), [("bias", BF16, 0), ("mask", bool, 0), ("bias", BF16, (0, 3))]
)
def test_only_a_learned_bias_gets_a_gradient(gpu_compiler, installed, name, dtype, argnums):
    def loss(query, key, value, array):
        out = attention(query, key, value, **{name: array}, implementation="cudnn")
        return out.astype("float32").sum()

    args = *types(*[(2, 64, 4, 8)] * 3), *types((2, 1, 64, 64), dtype=dtype)
    forward, *_, backward = calls(lowered(jax.grad(loss, argnums), args))
    assert "64x64" not in forward and ("64x64" in backward) == (argnums != 0)


def test_a_shared_bias_is_saved_as_it_was_given(installed):
    args = *types(*[(8, 256, 4, 8)] * 3, (1, 4, 256, 256)), *types((8, 1, 1, 256), dtype=bool)
    fused, blockwise = (
        saved_bytes(functools.partial(attention, implementation=name), *args)
        for name in ("cudnn", "xla")
    )
    assert fused == blockwise


def test_a_cpu_and_a_deviceless_compile_use_the_blockwise_form(gpu_compiler, installed):
    *args, _, g = draw(dtype=BF16)
    expected = closed_form(*args, None, g)
    assert_close(both_passes(attention, *args, None, g), expected, "attention", 2**-7)
    assert "fmha" not in lower_for("h100", step(), *args).compile().as_text()
    assert "fmha" not in jax.export.export(jax.jit(step()), platforms=["cuda"])(*args).mlir_module()
    with pytest.raises(ValueError, match="implementation='cudnn' needs an NVIDIA GPU"):
        jax.jit(step(implementation="cudnn")).trace(*args).lower(lowering_platforms=("cpu",))


def test_without_cudnn_nothing_is_said_unless_it_is_named(gpu_compiler, monkeypatch, recwarn):
    monkeypatch.setattr(compat, "has_cudnn", lambda: False)
    args = draw(dtype=BF16)[:3]
    with jaxops.options(implementation="cudnn"):
        assert "fmha" not in lowered(step(), args) and not recwarn
    with pytest.raises(ValueError, match="implementation='cudnn' needs cuDNN"):
        attention(*args, implementation="cudnn")


@pytest.fixture(params=["imitated", pytest.param("real", marks=pytest.mark.gpu)])
def through_cudnn(request):
    if request.param == "real":
        yield functools.partial(attention, implementation="cudnn")
    else:
        with imitated(imitation):
            yield preferring_cudnn


@pytest.mark.parametrize(
    "options", [{"local_window_size": (2, 0), **LENGTHS}, {"mask": MASK, "is_causal": True}]
)
def test_values_and_empty_rows(through_cudnn, options):
    query, key, value, _, g = draw(dtype=np.float16)
    expected = closed_form(query, key, value, None, g, **options)
    g[expected[0] == 0] = NAN
    got = both_passes(through_cudnn, query, key, value, None, g, **options)
    assert_close(got, expected, "attention", 2**-9)


def test_a_bias_of_huge_or_infinite_rows(through_cudnn):
    *_, bias, _ = args = draw(dtype=BF16)
    bias[:, :, 1, :2], bias[:, :, 2], bias[:, :, 3, 0] = -(2.0**30), -INF, -INF
    got = both_passes(through_cudnn, *args, is_causal=True)
    assert_close(got, closed_form(*args, is_causal=True), "attention", 2**-6)


@pytest.mark.parametrize(
    ("dtype", "fill"), [(BF16, float(jnp.finfo(BF16).min)), (BF16, -1e30), (np.float16, -65504)]
)
def test_a_very_low_bias_beside_a_mask(through_cudnn, dtype, fill):
    *_, bias, _ = args = draw(dtype=dtype)
    bias[..., :2] = fill
    mask = MASK | (np.arange(6) == 4)
    got = both_passes(through_cudnn, *args, mask=mask)
    assert_close(got, closed_form(*args, mask=mask), "attention", 2**-6)


def test_lengths_outside_the_array(through_cudnn):
    query, key, value, _, g = draw(dtype=np.float16)
    lengths = {"query_seq_lengths": np.int32([7, 4]), "key_value_seq_lengths": np.int32([99, -1])}
    got = both_passes(through_cudnn, query, key, value, None, g, **lengths)
    assert_close(got, closed_form(query, key, value, None, g, **lengths), "attention", 2**-9)


def test_the_log_sum_exp_keeps_a_large_bias(through_cudnn):
    query, key, value, bias, _ = draw(dtype=np.float16)
    bias[:, :, 1] = 4096
    got, expected = (
        jax.jit(functools.partial(function, return_residual=True))(*args)[1]
        for function, args in (
            (through_cudnn, (query, key, value, bias)),
            (jax.nn.dot_product_attention, [a.astype("f") for a in (query, key, value, bias)]),
        )
    )
    np.testing.assert_allclose(got, expected, 2**-9, 2**-9)


def test_vmap_and_forward_mode(through_cudnn):
    query, key, value = draw(dtype=np.float16)[:3]

    def results(function):
        gradients = step(function, mask=MASK[:1] | np.eye(6, dtype=bool))
        mapped = jax.vmap(gradients, (0, None, None))(np.stack([query, -query]), key, value)
        return mapped, jax.jvp(lambda query: gradients(query, key, value), (query,), (query,))

    blockwise = functools.partial(attention, implementation="xla")
    got, expected = (jax.jit(functools.partial(results, f))() for f in (through_cudnn, blockwise))
    assert_close(got, expected, "attention", 2**-8)
