"""Each op's kernel passes two gates: the interpreter, and a compile for an H100."""

import jax
import jax.numpy as jnp
import pytest

from jaxops._base import compat
from jaxops._dispatch.run import force_forward
from jaxops._report.compiler import lower_for
from jaxops.testing._catalogue import RAGGED, subject_for, variants
from jaxops.testing._numerics import compare
from jaxops.testing._subject import as_dtype
from tests.helpers import matrix_cell, subject_launches_kernel

pytestmark = pytest.mark.usefixtures("quick_compile")
DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)

KERNELS = [v for v in variants() if v[0].gpu_kernels is not None]


def each_kernel(is_quick):
    """The dtypes take turns, and ``is_quick`` takes the number of a turn."""
    return pytest.mark.parametrize(
        ("variant", "dtype"),
        [
            matrix_cell(
                (op, sample, residual),
                dtype,
                id=f"{op.name}-{sample}-{residual}-{dtype.dtype}",
                quick=dtype is DTYPES[turn % 3] and is_quick(turn),
            )
            for turn, (op, sample, residual) in enumerate(KERNELS)
            for dtype in DTYPES
        ],
    )


@each_kernel(lambda turn: turn % 7 == 0)
def test_interprets_without_races(variant, dtype):
    subject = subject_for(*variant, "interpret", RAGGED)
    with force_forward(True):
        assert subject_launches_kernel(subject, dtype)
    compare(subject, dtype)
    assert not compat.interpreter_found_races()


@each_kernel(lambda turn: turn % 5 == 2)
def test_compiles_for_an_h100(variant, dtype, gpu_compiler):
    subject = subject_for(*variant, "pallas", RAGGED)
    args = as_dtype(subject.args, dtype)
    floats = [args[position] for position in subject.floats]

    def backward(args, g):
        floats = [args[position] for position in subject.floats]
        return jax.vjp(subject.of_floats(subject.function, args), *floats)[1](g)

    g = jax.eval_shape(subject.of_floats(subject.function, args), *floats)
    with force_forward(True):
        assert "mosaic_gpu" in lower_for("h100", backward, args, g).compile().as_text()


@pytest.mark.gpu
@each_kernel(lambda turn: True)
def test_runs_on_a_gpu(variant, dtype):
    compare(subject_for(*variant, "pallas", RAGGED), dtype)
