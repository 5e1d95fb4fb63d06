"""``fit``, held to compiles of what it gives and of what it advises."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import jaxops
from jaxops._lean.guards import PinnedMemoryWarning
from jaxops._report import compiler, traced
from tests.helpers import NEWEST, normal
from tests.support.lean import _with_target, assert_close
from tests.support.models.long_context import Llama

KERNELS = jax.ShapeDtypeStruct((12, 64, 64), jnp.float32)
GIB = 2**30


def batch(size=1024):
    return dict.fromkeys(["x", "y"], jax.ShapeDtypeStruct((size, 64), jnp.float32))


def loss(kernels, batch):
    def layer(x, kernel):
        return jax.nn.standardize(jax.nn.gelu(x @ kernel), 0), None

    return jnp.mean((lax.scan(layer, batch["x"], kernels)[0] - batch["y"]) ** 2)


def total(fn, size=1024):
    step = jax.jit(jax.value_and_grad(fn))
    return compiler.total_bytes(step.lower(KERNELS, batch(size)).compile())


@pytest.fixture
def compiles():
    with mock.patch.object(compiler, "compile_for", wraps=compiler.compile_for) as spy:
        yield spy


@pytest.fixture(scope="module")
def free():
    return total(jaxops.lean(loss))


def test_what_fits_with_no_extra_work_takes_one_compile(free, compiles):
    fitted = jaxops.fit(loss, KERNELS, batch(), memory=free)
    assert (fitted.recompute, fitted.total_bytes, compiles.call_count) == (0, free, 1)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("doubt", [-0.45, 2])
def test_it_fits_in_three_compiles_however_wrong_the_estimate_is(free, compiles, doubt):
    with _with_target(doubt=doubt):
        fitted = jaxops.fit(loss, KERNELS, batch(), memory=0.8 * free)
        assert total(fitted) == fitted.total_bytes <= 0.8 * free
    assert fitted.recompute > 0 and compiles.call_count <= 3


@pytest.mark.full
def test_the_result_takes_larger_arguments_and_its_recompute_fits_too(free):
    fitted = jaxops.fit(loss, KERNELS, batch(), memory=0.8 * free)
    assert total(jaxops.lean(loss, recompute=fitted.recompute)) <= 0.8 * free
    kernels, x = normal((3, 64, 64), (16384, 64))
    ours, stock = (jax.jit(jax.grad(f))(kernels / 8, {"x": x, "y": x}) for f in (fitted, loss))
    assert_close(ours, stock, 1e-4)


@pytest.mark.full
def test_the_batch_that_it_advises_fits_and_a_larger_one_does_not(free, compiles):
    with pytest.raises(ValueError, match="nothing fits in memory of") as error:
        jaxops.fit(loss, KERNELS, batch(), memory=free / 4)
    text = str(error.value)
    assert compiles.call_count <= 3 and re.search(r"× float32\[1024,64\] .* at test_fit.py", text)
    size = int(re.search(r"largest batch that fits is (\d+), where this has 1,024", text)[1])
    assert total(jaxops.fit(loss, KERNELS, batch(size), memory=free / 4), size) <= free / 4
    with pytest.raises(ValueError, match="about 2 devices"):
        jaxops.fit(loss, KERNELS, batch(size * 5 // 4), memory=free / 4)


def test_an_axis_of_a_frozen_weight_is_not_taken_for_the_batch():
    w, x, frozen = (jax.ShapeDtypeStruct(s, jnp.float32) for s in ((8, 16), (1, 4096, 8), (16, 4)))
    with pytest.raises(ValueError, match=r"largest length on axis 1 that fits .* this has 4,096"):
        jaxops.fit(lambda w, x, v: jnp.sin(x @ w @ v).sum(), w, x, frozen, memory="100kB")


def test_where_the_weights_do_not_fit_it_asks_for_devices():
    weights = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    with pytest.raises(ValueError, match=r"No smaller batch would fit.\nIt needs about 4 devices"):
        jaxops.fit(lambda w, x: (x @ w).sum(), weights, jnp.ones((8, 1024)), memory="3MiB")


def test_only_a_slow_compile_shows_progress(capsys, monkeypatch):
    for seconds, expected in ((600, ""), (0, "Compiling sum under jaxops.lean, 1 of at most 3\n")):
        monkeypatch.setattr(traced, "_SECONDS_IN_SILENCE", seconds)
        jaxops.fit(jnp.sum, KERNELS, memory="1 GB")
        assert capsys.readouterr().err == expected


@pytest.mark.parametrize(
    ("target", "memory", "has"),
    [
        ("l4", "80 GB", "22.4 GiB"),
        ("H100", "80GiB", "79.1 GiB"),
        ("A100 40GB", "40GiB", "39.4 GiB"),
    ],
)
def test_it_refuses_more_memory_than_the_target_has(target, memory, has):
    with pytest.raises(ValueError, match=rf"fit: memory must be at most .*{has}.*; got '{memory}'"):
        jaxops.fit(jnp.sum, KERNELS, memory=memory, target=target)


def test_it_refuses_more_memory_than_the_present_device_may_allocate(monkeypatch):
    card = mock.Mock(memory_stats=lambda: {"bytes_limit": 2**30})
    monkeypatch.setattr("jaxops._report.compiler.jax.local_devices", lambda: [card])
    with pytest.raises(ValueError, match=r"at most the 1,073,741,824 bytes .*MEM_FRACTION"):
        jaxops.fit(jnp.sum, KERNELS, memory=2**30 + 1)
    monkeypatch.setattr("jaxops._report.compiler.jax.default_backend", lambda: "gpu")
    assert compiler.allocatable_bytes(None) == 2**30


def test_by_default_it_has_jax_s_share_of_the_card(monkeypatch, gpu_compiler):
    weights = jax.ShapeDtypeStruct((6 * GIB // 4,), jnp.float32)  # With gradients, that is 12 GiB.
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(ValueError, match=r"nothing fits in memory of 10\.9 GiB"):
        jaxops.fit(lambda w: (w**2).sum(), weights, target="t4")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".9")
    assert jaxops.fit(lambda w: (w**2).sum(), weights, target="t4").total_bytes > 12 * GIB


def test_on_a_cpu_it_has_the_machine_s_memory():
    with pytest.raises(ValueError, match="nothing fits"):
        jaxops.fit(jnp.sum, jax.ShapeDtypeStruct((2**22, 2**22), jnp.float32))
    assert jaxops.fit(jnp.sum, KERNELS).recompute == 0


@pytest.mark.full
@NEWEST
@pytest.mark.parametrize(("length", "gib"), [(2**19, 56), (2**20, 79)])
def test_llama_8b_with_a_very_long_sequence(length, gib, gpu_compiler):
    model, options = Llama(), {"optimizer": optax.adamw(1e-4), "target": "h100"}
    with pytest.warns(PinnedMemoryWarning, match="XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"):
        fitted = jaxops.fit(
            model.loss, *model.argument_types(length), memory=gib * GIB, offload="256GiB", **options
        )
    assert fitted.total_bytes <= gib * GIB and 0 < fitted.host_bytes <= 256 * GIB
    assert fitted.recompute <= 0.5  # With frozen weights, a forward pass is half of the step.
