"""``lean(memory=...)`` fits its budget with little work, or says what it can reach."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxops
from jaxops._lean.plans import listening
from jaxops._report.compiler import peak_bytes, tracing_for
from tests.helpers import NEWEST, normal
from tests.support.large_arrays import PROGRAMS, at_once
from tests.support.lean import assert_close, loops_in

TYPES = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((16, 2, 64, 256), (2048, 64))]


def layer(x, kernels):
    mixed = jax.nn.gelu(x @ kernels[0]) @ kernels[1].T
    return x + mixed - mixed.mean(0)


def unrolled(kernels, x):
    return functools.reduce(layer, kernels[:8], x).var()


def scanned(kernels, x):
    return lax.scan(lambda x, each: (layer(x, each), None), x, kernels)[0].var()


def long_loop(kernels, x):
    return lax.fori_loop(0, 500, lambda _, x: jnp.sin(x * kernels[0, 0, :, 0]), x).var()


def traced(loss, **options):
    with listening() as plans:
        step = jax.jit(jax.grad(jaxops.lean(loss, **options))).trace(*TYPES)
    return step, next(iter(plans.values()))


@pytest.mark.one_in(2)
@NEWEST
@pytest.mark.parametrize(
    "loss", [pytest.param(unrolled, marks=pytest.mark.full), scanned, long_loop]
)
def test_it_compiles_to_near_the_budget_and_less_memory_takes_more_work(loss):
    free, times = traced(loss)[1], [0]
    for share in (0.85, 0.55):
        step, plan = traced(loss, memory=share * free.peak)
        assert 0.6 <= peak_bytes(step.lower().compile()) / (share * free.peak) <= 1.1
        times.append(plan.work.time)
    assert times[0] < times[1] < times[2]


def test_ample_memory_takes_no_work():
    ample, free = (traced(scanned, **options)[0] for options in ({"memory": "1 GB"}, {}))
    assert ample.lower().as_text() == free.lower().as_text()


def test_only_the_layers_that_must_take_a_costly_plan_do():
    kernels, x = normal(*(each.shape for each in TYPES))
    lean = jaxops.lean(memory=0.85 * traced(scanned)[1].peak)(scanned)
    with listening() as plans:
        ours = jax.jit(jax.grad(lean))(kernels / 16, x)
    (loop,) = loops_in(plans.values())
    assert 2 <= loop.split.nested <= 10 and loop.split.nested + loop.split.tail == 16
    assert_close(ours, jax.jit(jax.grad(scanned))(kernels / 16, x), 1e-4)


def test_the_least_that_the_error_gives_can_be_reached():
    with pytest.raises(ValueError, match=r"lean: no plan fits in memory of 1\.0 KiB") as error:
        traced(long_loop, memory="1KiB")
    assert re.search(r"× float32\[2048,64\] from \w+ at test_budget.py", str(error.value))
    least = re.search(r"memory='(.*)'", str(error.value))[1]
    assert traced(long_loop, memory=least)[1].peak < traced(long_loop, recompute=2 / 3)[1].peak


def test_recompute_caps_the_work():
    lowest = traced(long_loop, recompute=1 / 3)[1].peak
    assert traced(long_loop, memory=0.7 * lowest)[1].peak < 0.7 * lowest
    with pytest.raises(ValueError, match="Try a smaller batch, or a larger recompute"):
        traced(long_loop, memory=0.7 * lowest, recompute=1 / 3)


def test_a_budget_matters_only_to_a_gradient():
    lean, x = jaxops.lean(lambda x: jnp.sin(jnp.sin(x) @ x).sum(), memory=1), jnp.zeros((64, 64))
    assert jax.jit(lean)(x) == 0
    for gradient in (jax.grad(lean), jax.grad(jax.jit(lean)), jax.grad(jaxops.lean(lean))):
        with pytest.raises(ValueError, match="no plan fits"):
            gradient(x)


@pytest.mark.one_in(2)
@NEWEST
@pytest.mark.parametrize(("name", "mib"), [("distillation", 320), ("preference", 288)])
def test_tiles_shrink_to_fit(name, mib, gpu_compiler):
    loss, types = PROGRAMS[name](1, jnp.bfloat16)
    lean = jaxops.lean(functools.partial(loss, at_once), memory=f"{mib}MiB")
    with tracing_for("h100", *types) as placed:
        compiled = jax.jit(jax.grad(lean, has_aux=True)).lower(*placed).compile()
    assert peak_bytes(compiled) <= mib * 2**20
