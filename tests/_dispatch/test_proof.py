"""A kernel must agree with XLA before it is used. The interpreter stands for the card."""

import contextlib
import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._dispatch import choice, proof, trial, tuning, views
from jaxops._dispatch.backends import Choice
from jaxops._dispatch.devices import Device, available_kernel, deviceless, present_card
from jaxops._dispatch.run import force_forward
from jaxops._dispatch.tuning import Point, Table
from jaxops.pallas.config import Config
from jaxops.testing._catalogue import RAGGED, subject_for, variants
from jaxops.testing._subject import assert_close
from tests.helpers import matrix_cell, pull_back, subject_launches_kernel
from tests.support.attention import both_passes, closed_form, draw
from tests.support.cudnn import imitated, imitation

pytestmark = pytest.mark.usefixtures("quick_compile")
X, G = np.random.default_rng(0).normal(size=(2, 8, 256)).astype(np.float32)
H100 = Device("NVIDIA H100 80GB HBM3", True, 90)


@pytest.fixture(autouse=True)
def trials(monkeypatch, _without_proofs):
    """The dtype of each proof that has run, in what is like a new process with a card."""
    seen, run = [], proof._run
    monkeypatch.setattr(proof, "present_card", lambda device, interpret: jax.devices()[0])
    monkeypatch.setattr(proof, "_passed", set())
    monkeypatch.setattr(proof, "_failures", {})
    monkeypatch.setattr(proof, "_run", lambda *args: seen.append(args[2]) or run(*args))
    monkeypatch.setattr(trial, "ELEMENTS", 2048)
    jax.clear_caches()
    yield seen
    jax.clear_caches()


@pytest.fixture
def by_default(monkeypatch):
    """The rule for an H100 picks the interpreted kernel for each backward pass."""
    kernel = Choice("pallas", Config(), interpret=True)
    monkeypatch.setattr(
        choice, "_by_rule", lambda _, __, stage, ___: kernel if stage == "backward" else choice.XLA
    )


def one_wrong(results):
    return {name: result.at[1, -1].multiply(1.1) for name, result in results.items()}


def does_not_compile(results):
    raise RuntimeError("ptxas ran out of registers")


FAULTS = {
    "1 elements differ": one_wrong,
    "elements differ": lambda results: jax.tree.map(lambda result: result * jnp.nan, results),
    "RuntimeError: ptxas ran out": does_not_compile,
}


@pytest.fixture
def plant(monkeypatch):
    launch = views.launch
    return lambda fault: monkeypatch.setattr(views, "launch", lambda *args: fault(launch(*args)))


def gradient(function, x=X):
    return pull_back(function, x, cotangent=G[: len(x), : x.shape[1]])[1]


def has_kernel(function, x=X):
    return "jaxops_kernel" in str(jax.make_jaxpr(functools.partial(gradient, function))(x))


@contextlib.contextmanager
def no_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "jaxops")
        yield


def test_a_right_kernel_is_proved_once_for_each_dtype_and_width(by_default, trials):
    with no_warning():
        for x in (X, X[:6], X.astype(jnp.bfloat16), X[:, :128], X[:5]):
            assert has_kernel(jaxops.softmax, x)
    assert trials == [np.float32, jnp.bfloat16, np.float32]


@pytest.mark.parametrize("reason", FAULTS)
def test_xla_takes_over_from_a_wrong_kernel_with_one_warning(reason, by_default, plant, trials):
    plant(FAULTS[reason])
    message = f"jaxops.softmax: XLA takes the place .*{reason}.*report .*jaxops check softmax"
    with pytest.warns(UserWarning, match=message) as warned:
        for x in (X, X[:6], X[:, :128]):
            expected = gradient(jax.nn.softmax, x)
            np.testing.assert_allclose(gradient(jaxops.softmax, x), expected, atol=1e-6)
    assert len([each for each in warned if "jaxops" in str(each.message)]) == len(trials) == 1


def test_a_named_kernel_raises_each_time_and_a_preferred_one_gives_way(plant):
    plant(one_wrong)
    with jaxops.options(implementation="interpret"), pytest.warns(UserWarning, match="XLA takes"):
        assert not has_kernel(jaxops.softmax)
    for x in (X, X[:6]):
        with pytest.raises(ValueError, match="implementation='interpret' failed its check"):
            gradient(functools.partial(jaxops.softmax, implementation="interpret"), x)


@pytest.mark.parametrize(("version", "count"), [(jax.__version__, 0), ("0.1.0", 1)])
def test_a_tuning_file_of_this_jax_counts_as_proof(version, count, trials):
    point = Point("softmax", "backward", False, 256, "float32", X.size)
    with tuning.override(Table("cpu", version, {point: Choice("pallas", Config())})):
        assert has_kernel(functools.partial(jaxops.softmax, implementation="interpret"))
    assert len(trials) == count


def on_a_mesh(function):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "x")
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))


@pytest.mark.parametrize(
    "transform",
    [jax.checkpoint, jaxops.lean, on_a_mesh, lambda f: lambda x: jax.vmap(f)(x[None])[0]],
    ids=["checkpoint", "lean", "shard_map", "vmap"],
)
def test_the_proof_is_free_of_the_caller_s_transformations(transform, by_default, plant):
    plant(one_wrong)
    with pytest.warns(UserWarning, match="1 elements differ"), jax.numpy_rank_promotion("raise"):
        jax.make_jaxpr(jax.grad(lambda x: transform(jaxops.softmax)(x).sum()))(X)


class Card:
    device_kind = H100.kind


def test_only_a_card_that_is_there_proves_anything(monkeypatch):
    assert (present_card(H100, False) is None) or available_kernel() == "pallas"
    card = Card()
    monkeypatch.setattr(jax, "local_devices", lambda backend: [card])
    assert present_card(H100, False) is card
    assert present_card(H100, True) is None
    assert present_card(H100._replace(kind="NVIDIA B200"), False) is None
    with deviceless(True):
        assert present_card(H100, False) is None


def has_default_kernel(op):
    return bool(op.gpu_kernels.forward_widths or op.gpu_kernels.backward_widths)


KERNELS = [variant for variant in variants() if variant[0].gpu_kernels is not None]
DTYPES = (jnp.bfloat16, jnp.float32, jnp.float16)


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    ("variant", "dtype"),
    [
        matrix_cell(
            (op, sample, residual),
            DTYPES[turn % 3],
            id=f"{op.name}-{sample}-{residual}",
            quick=(sample, residual) == (0, next(iter(op.residuals)))
            and (has_default_kernel(op) or op.name in ("relu", "max_pool")),
        )
        for turn, (op, sample, residual) in enumerate(KERNELS)
    ],
)
def test_no_right_kernel_fails(variant, dtype, trials):
    with force_forward(True):
        assert subject_launches_kernel(subject_for(*variant, "interpret", RAGGED), dtype)
    assert trials


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["softmax", "layer_norm", "rms_norm"])
def test_on_a_gpu(name, trials, monkeypatch):
    monkeypatch.setattr(proof, "present_card", present_card)
    monkeypatch.setattr(trial, "ELEMENTS", 2**21)
    x = jax.ShapeDtypeStruct((8192, 4096), jnp.bfloat16)
    with no_warning():
        assert (
            "mosaic_gpu"
            in jax.jit(jax.grad(lambda x: getattr(jaxops, name)(x)[0, 0])).lower(x).as_text()
        )
    assert trials


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"local_window_size": (2, 0), "key_value_seq_lengths": np.int32([6, 4])},
        {"is_causal": True, "mask": np.eye(6, dtype=bool), "bias": np.ones((6, 6), np.float16)},
    ],
    ids=["plain", "window", "bias"],
)
def test_a_right_cudnn_passes(options, trials):
    attention = functools.partial(jaxops.dot_product_attention, **options, implementation="cudnn")
    with imitated(imitation):
        for key_heads in (1, 2):
            jax.eval_shape(
                attention, *draw(heads=2 * key_heads, key_heads=key_heads, dtype=np.float16)[:3]
            )
    assert trials == [np.float16]


def test_a_wrong_cudnn_gives_way_or_raises():
    def wrong(*args, scale, **options):
        return imitation(*args, scale=1.2 * scale, **options)

    query, key, value, _, g = draw(dtype=jnp.bfloat16)
    with imitated(wrong):
        with pytest.warns(UserWarning, match="XLA takes the place of the cudnn kernel"):
            got = both_passes(jaxops.dot_product_attention, query, key, value, None, g)
        with pytest.raises(ValueError, match="implementation='cudnn' failed its check"):
            jaxops.dot_product_attention(query, key, value, implementation="cudnn")
    assert_close(got, closed_form(query, key, value, None, g), "attention", 2**-7)
