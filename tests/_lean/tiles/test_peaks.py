"""What tiles gain for an H100, and how large they are."""

import functools

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops._lean.plans import listening
from jaxops._report.compiler import tracing_for
from tests.helpers import NEWEST, matrix_cell, normal
from tests.support import ordinary
from tests.support.large_arrays import PROGRAMS, at_once
from tests.support.lean import assert_close, plan_of, tiles_in

# The allowance, and the most MiB.
BOUNDS = {
    "smoothed": (0, 700),
    "distillation": (0, 1000),
    "preference": (0.34, 700),
    "contrastive": (2 / 3, 400),
    "alibi": (0.14, 500),
    "pairwise": (0, 150),
    "long_mlp": (0, 1400),
    "messages": (0.34, 600),
    "physics": (0, 400),
    "towers": (1 / 3, 600),
}
QUICK = "distillation", "preference", "contrastive", "alibi", "messages"


@pytest.mark.one_in(5)
@NEWEST
@pytest.mark.parametrize("name", [matrix_cell(n, id=n, quick=n in QUICK) for n in PROGRAMS])
def test_the_peak_for_an_h100(name, gpu_compiler):
    (loss, types), (recompute, most) = PROGRAMS[name](1, jnp.bfloat16), BOUNDS[name]
    lean = jaxops.lean(functools.partial(loss, at_once), recompute=recompute)
    report = jaxops.report(lean, *types, has_aux=True, target="h100")
    assert report.temp_bytes <= most * 2**20
    if name in ("smoothed", "distillation", "preference"):
        assert [16384 // count for *_, count in report.plan.tiled] == [1024]


@pytest.mark.one_in(2)
@NEWEST
@pytest.mark.parametrize("name", ["few tokens", "capped head"])
def test_a_head_whose_kernel_is_about_as_large_as_its_logits(name, gpu_compiler):
    loss, types = ordinary.PROGRAMS[name](1, jnp.bfloat16)
    stock, ours = (jaxops.report(f, *types, target="h100") for f in (loss, jaxops.lean(loss)))
    assert ours.temp_bytes <= 0.6 * stock.temp_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["distillation", "alibi"])
def test_on_a_card(name):
    loss, types = PROGRAMS[name](2, jnp.float32)
    loss = functools.partial(loss, at_once)

    def filled(like):
        return (normal(like.shape)[0] / 8).astype(like.dtype)

    arguments = jax.tree.map(filled, types)
    with listening() as plans:
        ours = jax.jit(jax.grad(jaxops.lean(loss, recompute=2 / 3), has_aux=True))(*arguments)
    assert tiles_in(plans.values())
    assert_close(ours[0], jax.jit(jax.grad(loss, has_aux=True))(*arguments)[0], 1e-3)


def rows_in_a_tile(elsewhere):
    """An FFT over ``elsewhere`` numbers makes a peak that no tile can lower."""

    def loss(operands):
        x, kernel, signal = operands
        scale = jnp.sin(jnp.fft.fft(jnp.fft.fft(signal) ** 2).real).mean()
        return jnp.sin(jnp.tanh(scale * x @ kernel) ** 3).mean()

    shapes = (2**16, 16), (16, 1024), (elsewhere,)
    plan = plan_of(loss, [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes])
    return [option.sized.size for option in tiles_in([plan])]


def test_tiles_are_no_smaller_than_the_peak_elsewhere_makes_useful():
    (alone,), (beside,) = rows_in_a_tile(16), rows_in_a_tile(2**23)
    assert beside >= 4 * alone
    assert not rows_in_a_tile(2**32)


def test_a_cpu_runs_no_convolution_in_a_loop():
    loss, types = ordinary.PROGRAMS["first convolution"](1, jnp.float32)
    assert not tiles_in([plan_of(loss, *types)])


@NEWEST
def test_a_tied_table_is_not_copied_for_the_loop():
    def loss(operands, labels, is_tied):
        hidden, table = operands
        return ordinary.cross_entropy(hidden @ (table.T if is_tied else table), labels).mean()

    hidden, labels = ordinary.array(jnp.float32, 2048, 512), ordinary.array(jnp.int32, 2048)
    tied, untied = (
        jaxops.report(jaxops.lean(functools.partial(loss, is_tied=is_tied)), operands, labels)
        for is_tied, operands in [
            (True, (hidden, ordinary.array(jnp.float32, 8192, 512))),
            (False, (hidden, ordinary.array(jnp.float32, 512, 8192))),
        ]
    )
    assert tied.plan.tiled
    assert tied.temp_bytes <= untied.temp_bytes


def test_a_large_tied_head_leaves_the_allowance_to_the_layers(gpu_compiler):
    """Tiles of the classes would be smaller, but they make the logits twice more."""

    def loss(operands, labels):
        hidden, table = operands
        return ordinary.cross_entropy((hidden @ table.T).astype(jnp.float32), labels).mean()

    operands = [ordinary.array(jnp.bfloat16, rows, 2048) for rows in (8192, 128256)]
    with tracing_for("h100", operands, ordinary.array(jnp.int32, 8192)) as placed:
        plan = plan_of(loss, *placed, recompute=1)
    assert [option.work.flops for option in tiles_in([plan])] == [0]
