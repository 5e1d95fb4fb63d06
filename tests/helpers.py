import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops._base.compat import CPU_KEEPS_BARRIERS, JAX_VERSION
from jaxops.testing._subject import as_dtype
from jaxops.vjp.core.record import OPS

INF, NAN = np.inf, np.nan
NEWEST = pytest.mark.skipif(JAX_VERSION < (0, 12), reason="the figures depend on XLA's version")
WITH_BARRIERS = pytest.mark.xfail(
    not CPU_KEEPS_BARRIERS, reason="this JAX's CPU drops optimisation barriers", strict=True
)


def normal(*shapes, dtype=jnp.float32, seed=0, mean=0, deviation=1):
    random = np.random.default_rng(seed)
    return [jnp.asarray(random.normal(mean, deviation, shape), dtype) for shape in shapes]


def pull_back(function, *args, cotangent=1.0):
    """The value, then the gradient of each argument, for a broadcast cotangent."""

    @jax.jit
    def run(args, cotangent):
        out, pullback = jax.vjp(function, *args)
        return out, *pullback(jnp.broadcast_to(cotangent.astype(out.dtype), out.shape))

    return run(args, np.asarray(cotangent, np.float64))


def launches_kernel(function, *args):
    """Whether the gradient's program holds a Pallas kernel, interpreted or not."""

    def gradients(*args):
        out, pullback = jax.vjp(function, *args)
        return pullback(out)

    return "jaxops_kernel" in str(jax.make_jaxpr(gradients)(*args))


def subject_launches_kernel(subject, dtype=jnp.float32):
    args = as_dtype(subject.args, dtype)
    return launches_kernel(
        subject.of_floats(subject.function, args), *(args[i] for i in subject.floats)
    )


def assert_near(got, expected, rtol=1e-5, atol=0.0):
    got = np.asarray(got, np.float64)
    np.testing.assert_allclose(got, np.broadcast_to(expected, got.shape), rtol, atol)


def ways(name):
    """The keyword arguments for each exact way to differentiate an op."""
    exact = [key for key, residual in OPS[name].residuals.items() if residual.exact]
    return [{"residual": residual} for residual in exact] + [{"implementation": "autodiff"}]


def every_way(name):
    return pytest.mark.parametrize("way", ways(name), ids=lambda way: next(iter(way.values())))


def matrix_cell(*values, id, quick):
    return pytest.param(*values, id=id, marks=[] if quick else [pytest.mark.full])
