"""Every 16-bit value, and a dense float32 sample, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._formula import stable_math
from jaxops.vjp.core.record import OPS
from jaxops.vjp.elementwise import inverted
from scripts import fit_inverses, fit_normal_tail
from tests.helpers import matrix_cell
from tests.support.closed_forms import CURVES, DTYPES, measure, sample

# In float32 the rounding of the exponent is magnified by its size, up to 70 in GELU's tail.
FLOAT32_ULPS = {"gelu": 256, "silu": 32, "mish": 32}


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("exact", "dtype"),
    [
        # The 16-bit dtypes take turns.
        matrix_cell(
            exact,
            dtype,
            id=f"{exact}-{dtype.dtype}",
            quick=dtype in (jnp.float32, (jnp.bfloat16, jnp.float16)[turn % 2]),
        )
        for turn, exact in enumerate(CURVES)
        for dtype in DTYPES
    ],
)
def test_sweep(exact, dtype):
    limit = FLOAT32_ULPS.get(exact.op, 8) if dtype == jnp.float32 else 1
    for name, residual in OPS[exact.op].residuals.items():
        errors = measure(exact, exact.function(residual=name), dtype)
        assert errors.nans == 0
        assert errors.value_ulp <= limit
        if name in ("input", "mask"):
            assert errors.slope_ulp <= limit
        elif name == "inverted":
            assert errors.slope_absolute <= {4: 5e-4, 2: 2e-2}[np.dtype(dtype).itemsize]
            assert errors.slope_absolute <= residual.error_bounds[np.dtype(dtype).name]
        else:
            assert (
                errors.slope_absolute <= (8 if dtype == jnp.float32 else 2) * jnp.finfo(dtype).eps
            )


def test_the_normal_tail_is_what_its_script_fits():
    coefficients, error = fit_normal_tail.fit()
    np.testing.assert_allclose(stable_math.TAIL, coefficients, atol=1e-8)
    assert error < 4e-8


def test_the_inverses_are_what_their_script_fits():
    for name, fitted in fit_inverses.fit().items():
        for field, value in vars(fitted).items():
            np.testing.assert_allclose(getattr(inverted.INVERSES[name], field), value, atol=1e-6)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("exact", [e for e in CURVES if e.op in ("gelu", "silu")], ids=str)
def test_inverted_at_the_minimum_and_the_ends(exact):
    slope = jax.grad(exact.function(residual="inverted"))
    near = np.float32(exact.root + np.linspace(-2e-3, 2e-3, 40001))
    np.testing.assert_allclose(
        jax.jit(jax.vmap(slope))(near), exact.slope(np.float64(near)), atol=5e-4
    )
    np.testing.assert_array_equal(
        jax.vmap(slope)(np.float32([-np.inf, np.inf, np.nan])), [0, 1, np.nan]
    )

    curvature = jax.jit(jax.vmap(jax.grad(slope)))
    assert np.isfinite(curvature(np.concatenate([near, sample(jnp.float32)]))).all()
    x = np.concatenate([np.linspace(-8, 8, 1601), exact.root + np.linspace(-0.2, 0.2, 4001), near])
    expected = (exact.slope(x + 1e-6) - exact.slope(x - 1e-6)) / 2e-6
    np.testing.assert_allclose(curvature(np.float32(x)), expected, atol=1e-2)
    forward = jax.jit(jax.vmap(jax.hessian(exact.function(residual="inverted"))))
    np.testing.assert_allclose(forward(np.float32(x)), expected, atol=1e-2)
    np.testing.assert_allclose(
        np.float32(forward(jnp.bfloat16(exact.root)[None])), expected[-20000], atol=0.05
    )
