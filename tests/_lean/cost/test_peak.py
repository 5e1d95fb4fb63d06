"""The estimator, on programs whose arrays can be counted by eye."""

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AbstractMesh, AxisType

from jaxops._lean.cost.peak import estimate
from jaxops._lean.cost.target import Target
from jaxops._lean.graph.jaxprs import from_jaxpr
from jaxops._lean.graph.sharding import laid_out, mesh_in
from jaxops._report.compiler import lower_for, peak_bytes
from tests.helpers import NEWEST

# Beside an array of 1 GiB, a library's workspace rounds to nothing.
X = jax.ShapeDtypeStruct((2**20, 256), jnp.float32)
W = jax.ShapeDtypeStruct((256, 256), jnp.float32)
GIB = 2**30
barrier = lax.optimization_barrier


def skip_connection(x, w):
    first = x @ w
    return (first * (first @ w @ w)).sum()


def slow_and_shared(x, w):
    wave = jnp.sin(x)
    return ((wave - wave.mean(0)) ** 2).sum()


def two_totals(x, w):
    stored = barrier(2 * x)
    return barrier(-stored).max(), (stored**2).sum(), (stored**3).sum()


def stacking_loop(x, w):
    return lax.scan(lambda x, _: (x @ w, x), x, length=5)[1].sum()


def accumulating_loop(x, w):
    total, _ = lax.scan(lambda total, n: (total + x @ (n * w), None), x, jnp.arange(5.0))
    return total.max()


def branches(x, w):
    return lax.cond(x[0, 0] > 0, skip_connection, lambda x, w: (x @ w).sum(), x, w)


# Each has the number of arrays like X that a GPU holds at once.
PROGRAMS = {
    "a formula is fused into its sum": (lambda x, w: (jnp.tanh(x) * x + 1).sum(), 0),
    "a product is stored": (lambda x, w: (x @ w).max(), 1),
    "an operand is freed after its last reader": (lambda x, w: (x @ w @ w @ w @ w).max(), 2),
    "pointwise work overwrites its input": (lambda x, w: barrier(-barrier(2 * x)).max(), 1),
    "but not beside two of its totals": (two_totals, 2),
    "a later reader keeps an array": (skip_connection, 3),
    "equal steps are merged": (lambda x, w: ((x @ w) * (x @ w)).max(), 1),
    "a dead step is dropped": (lambda x, w: (x @ w, x.sum())[1], 0),
    "a barrier stores its operand": (lambda x, w: barrier(2 * x).max(), 1),
    "a result is not counted": (lambda x, w: x @ w, 0),
    "a result's buffer is lent until it is written": (lambda x, w: x @ w @ w @ w, 1),
    "a call is inlined": (lambda x, w: jax.checkpoint(jnp.tanh)(x @ w).max(), 1),
    "the larger branch counts": (branches, 3),
    "a slow result with two readers is stored": (slow_and_shared, 1),
    "a loop holds its stack, its carry and its body's product": (stacking_loop, 5 + 1 + 1),
    "a product is added to a carry in place": (accumulating_loop, 1),
}


def estimated(function, *types):
    graph = from_jaxpr(jax.make_jaxpr(function)(*types))
    mesh = mesh_in(graph)
    return estimate(laid_out(graph, mesh), Target(mesh))


@pytest.mark.parametrize("name", PROGRAMS)
def test_by_eye(name):
    function, arrays = PROGRAMS[name]
    assert estimated(function, X, W).peak == pytest.approx(arrays * GIB, abs=GIB / 1000)


@NEWEST
@pytest.mark.parametrize("name", PROGRAMS)
def test_xla_agrees(name, gpu_compiler):
    function, arrays = PROGRAMS[name]
    compiled = lower_for("h100", function, X, W).compile({"xla_gpu_enable_triton_gemm": False})
    assert peak_bytes(compiled) == pytest.approx(arrays * GIB, abs=GIB / 16)


def test_it_tells_what_is_in_memory():
    alive = estimated(skip_connection, X, W).alive
    assert [(each.step.name, each.bytes) for each in alive] == [("dot_general", GIB)] * 3


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["Auto", "Explicit"])
@pytest.mark.parametrize(("spec", "devices"), [(P("a"), 2), (P("b"), 4), (P(("a", "b")), 8)])
def test_bytes_are_for_one_device(spec, devices, kind):
    """An Auto axis that no constraint names is taken to split the batch."""
    devices = 8 if kind is AxisType.Auto else devices
    place = jax.sharding.reshard if kind is AxisType.Explicit else lax.with_sharding_constraint
    with jax.sharding.use_abstract_mesh(AbstractMesh((2, 4), ("a", "b"), (kind,) * 2)):
        found = estimated(lambda x, w: skip_connection(place(x, spec), w), X, W)
    assert found.peak == pytest.approx(3 * GIB / devices, rel=1e-3)


def test_a_weight_is_gathered_once_and_its_gradient_is_whole_at_first():
    mesh = AbstractMesh((4,), ("a",), (AxisType.Explicit,))
    rows = jax.NamedSharding(mesh, P("a"))
    x = jax.ShapeDtypeStruct((2**16, 2**14), jnp.float32, sharding=rows)  # 1 GiB a device
    w = jax.ShapeDtypeStruct((2**14, 2**14), jnp.float32, sharding=rows)  # 1 GiB in all

    def alive(function):
        with jax.sharding.use_abstract_mesh(mesh):
            return sorted(each.bytes / GIB for each in estimated(function, x, w).alive)

    def dot(left, right):
        return jnp.dot(left, right, out_sharding=P("a"))

    assert alive(lambda x, w: dot(dot(x, w), w).max()) == [1, 1, 1]
    assert alive(lambda x, w: dot(x.T, x).max()) == [1 / 4, 1]
