import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._report.compiler import saved_bytes
from jaxops.testing import check_op
from tests.helpers import assert_near, pull_back

pytestmark = pytest.mark.usefixtures("quick_compile")
X = np.random.default_rng(0).uniform(-2, 2, (64, 128)).astype(np.float32)


def shrink(x, limit=0.5):
    return jnp.where(jnp.abs(x) > limit, x - jnp.sign(x) * limit, 0)


softshrink = jaxops.elementwise(
    "softshrink",
    shrink,
    {
        "mask": lambda g, branch: jnp.where(branch, g, 0),
        "output": {
            "x": lambda g, out: jnp.where(out != 0, g, 0),
            "limit": lambda g, out: jnp.where(out == 0, 0, jnp.where(out > 0, -g, g)),
        },
    },
    branch=lambda x, limit: jnp.abs(x) > limit,
)


@pytest.mark.full
def test_it_passes_the_checks_of_the_built_in_ops():
    assert "shard_map" in check_op(softshrink, X[:4, :8], np.float32(0.4), reference=shrink)


@pytest.mark.parametrize(("residual", "size"), [(None, X.size // 8), ("output", X.nbytes)])
def test_it_saves_what_its_formula_reads_and_has_a_kernel(residual, size):
    op = functools.partial(softshrink, residual=residual)
    assert saved_bytes(op, X) == size
    got = pull_back(functools.partial(op, implementation="interpret"), X, cotangent=X)[1]
    assert_near(got, X * (np.abs(X) > 0.5))


def declared(gradients, value=lambda x, a=1.0: a * x, **options):
    return jaxops.elementwise("mine", value, gradients, **options)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda: declared({"input": lambda g, y: g}), "function of g, x, a, out; got one of y"),
        (lambda: declared({"input": lambda x: x}), "a function of the cotangent g"),
        (
            lambda: declared({"inputs": lambda g: g}),
            "one of 'input', 'output', 'mask'; got 'inputs'",
        ),
        (lambda: declared({"mask": lambda g: g}), "branch must be given"),
        (lambda: declared({"input": lambda g: g}, lambda z: z), "value must be a function of x"),
        (
            lambda: declared({"mask": lambda g: g}, branch=lambda x: x)(1.0),
            "branch must be boolean",
        ),
        (
            lambda: jax.grad(declared({"input": lambda g, a: g * a}), 1)(1.0, 2.0),
            "mine: gradients must be declared, under one residual, for all of a",
        ),
    ],
)
def test_a_faulty_declaration_is_refused(run, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run()
