"""Every 16-bit value, and a dense float32 sample, against float64."""

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.accuracy import CURVES, DTYPES, measure
from jaxops.vjp import normal
from jaxops.vjp.record import OPS
from scripts import fit_normal_tail

# In float32 the rounding of the exponent is magnified by its size, up to 70 in GELU's tail.
FLOAT32_ULPS = {"gelu": 256, "silu": 32, "mish": 32}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("exact", CURVES, ids=str)
def test_sweep(exact, dtype):
    limit = FLOAT32_ULPS.get(exact.op, 8) if dtype == jnp.float32 else 1
    for name, residual in OPS[exact.op].residuals.items():
        errors = measure(exact, exact.function(residual=name), dtype)
        assert errors.nans == 0
        assert errors.value_ulp <= limit
        if name in ("input", "mask"):
            assert errors.slope_ulp <= limit
        elif residual.exact:
            assert (
                errors.slope_absolute <= (8 if dtype == jnp.float32 else 2) * jnp.finfo(dtype).eps
            )


def test_the_normal_tail_is_what_its_script_fits():
    coefficients, error = fit_normal_tail.fit()
    np.testing.assert_allclose(normal.TAIL, coefficients, atol=1e-8)
    assert error < 4e-8
