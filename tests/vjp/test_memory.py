"""Small residuals must lower the compiled peak, which takes the barriers."""

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops._base import compat
from jaxops._report.compiler import lower_for, peak_bytes
from jaxops.testing._catalogue import subject_for
from jaxops.vjp.core.record import OPS
from tests.helpers import matrix_cell
from tests.support import workloads
from tests.support.workloads import STOCK, Style


def peak(workload, style, target):
    arguments = workload.arguments(style, jnp.float32 if target == "cpu" else jnp.bfloat16)
    return peak_bytes(lower_for(target, workload.step(style), *arguments).compile())


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    "scan",
    [matrix_cell(False, id="unrolled", quick=True), matrix_cell(True, id="scan", quick=False)],
)
def test_a_cnn_needs_a_fraction_of_the_memory(target, scan):
    workload = workloads.pooled_blocks((32, 32, 32, 16), depth=12)
    stock, ours = (peak(workload, Style(ops, scan=scan), target) for ops in (STOCK, jaxops))
    assert stock / ours >= 2.8


@pytest.mark.one_in(4)
@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_no_broadcast_constant_is_moved_out_of_a_scan(op):
    """There it would be a full array, which takes memory and is read at every step."""
    for sample in range(len(op.samples)):
        subject = subject_for(op, sample, sizes={"batch": 64, "features": 32})
        stepped = [i for i, axis in enumerate(subject.axes["batch"]) if axis is not None]
        stepped += [
            i
            for i, arg in enumerate(subject.args)
            if jax.dtypes.issubdtype(arg.dtype, jax.dtypes.prng_key)
        ]

        def loss(*args, subject=subject, stepped=stepped):
            def step(parts):
                return subject.function(*(parts.get(i, arg) for i, arg in enumerate(args)))

            return jax.tree.leaves(jax.lax.map(step, {i: args[i] for i in stepped}))[0].sum()

        args = [jnp.stack([arg] * 2) if i in stepped else arg for i, arg in enumerate(subject.args)]
        program, _ = compat.opened(jax.make_jaxpr(subject.differentiate(loss))(*args))
        loop = next(equation for equation in program.eqns if equation.primitive.name == "scan")
        hoisted = [var.aval for var in loop.invars if all(var is not arg for arg in program.invars)]
        # Stock JAX moves the counters of a random draw out as well.
        assert not [
            a for a in hoisted if a.size >= 512 and a.dtype.name not in ("uint32", "uint64")
        ]


@pytest.mark.full
@pytest.mark.parametrize("scan", [False, True], ids=["unrolled", "scan"])
def test_an_mlp_needs_no_more_than_with_its_matrix_products_checkpointed(scan):
    blocks = pytest.importorskip("tests.support.blocks", reason="needs Flax")
    workload = blocks.mlp((4, 256, 128), depth=8)
    rival = Style(blocks.FLAX, jax.checkpoint_policies.dots_saveable, scan)
    assert peak(workload, Style(blocks.LEAN, scan=scan), "cpu") <= peak(workload, rival, "cpu")


@pytest.mark.one_in(2)
def test_a_head_never_holds_all_logits(target):
    blocks = pytest.importorskip("tests.support.blocks", reason="needs Flax")
    tokens, classes = 4099, 8191
    assert peak(blocks.lm_head(tokens, 64, classes), Style(), target) < tokens * classes / 2


@pytest.mark.full
@pytest.mark.parametrize("scan", [False, True], ids=["unrolled", "scan"])
def test_quantised_layers_need_a_fraction_of_the_memory(scan):
    blocks = pytest.importorskip("tests.support.blocks", reason="needs Flax")
    workload = blocks.lsq((32, 32, 32, 16))
    stock, ours = (
        peak(workload, Style(ops, scan=scan), "cpu") for ops in (blocks.FLAX, blocks.LEAN)
    )
    assert stock / ours >= 2.8
