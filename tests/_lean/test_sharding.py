"""Across devices, ``lean`` gives the same gradients and adds no collective."""

import collections

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jaxops
from tests.helpers import matrix_cell, normal
from tests.support.communication import collectives
from tests.support.lean import assert_close, taking_plan

WIDTH, CLASSES = 32, 4096
# The partitions of the two kernels of a block, of the head, and of the batch.
LAYOUTS = {
    "data": (P(), P(), P(), P("x")),
    "FSDP": (P("x"), P(None, "x"), P("x"), P("x")),
    "tensor": (P(None, "x"), P("x"), P(None, "x"), P()),
}


def loss(parameters, x, labels, layout=None):
    """Explicit axes need the ``layout``, to be told where a product's sum goes."""
    up, down, head = parameters
    specs = [None] * 3
    if layout is not None:
        batch, wide = ("x", None) if layout[3] == P("x") else (None, "x")
        specs = P(batch, None, wide), P(batch), P(batch, None, wide)
    for activation in (jax.nn.gelu, jax.nn.relu):
        hidden = jnp.dot(jax.nn.standardize(x), up / 6, out_sharding=specs[0])
        x += jnp.dot(activation(hidden) * (hidden > -1), down / 11, out_sharding=specs[1])
    logits = jnp.dot(x, head / 6, out_sharding=specs[2])
    return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(labels, CLASSES)).sum(-1).mean()


def arguments():
    *parameters, x = normal((WIDTH, 128), (128, WIDTH), (WIDTH, CLASSES), (8, 64, WIDTH))
    return parameters, x, jnp.arange(8 * 64).reshape(8, 64)


def arrays_sent(compiled):
    """How many arrays each kind of collective sends. XLA groups them as it sees fit.

    Scalars are left out, as the head may add one to the loss's sum, for its constant term.
    """
    return collections.Counter(each.kind for each in collectives(compiled) if each.shape)


def mesh_of(kind):
    return jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("name", "kind", "recompute"),
    [
        matrix_cell(name, kind, share, id=f"{name}-{kind.name}-{share}", quick=(i + j + k) % 2 == 0)
        for i, name in enumerate(LAYOUTS)
        for j, kind in enumerate([AxisType.Auto, AxisType.Explicit])
        for k, share in enumerate([0, 0.34])
    ],
)
def test_a_sharded_step(name, kind, recompute):
    layout = LAYOUTS[name]
    expected = jax.jit(jax.value_and_grad(loss))(*arguments())

    def objective(*args):
        return loss(*args, layout if kind is AxisType.Explicit else None)

    with jax.set_mesh(mesh_of(kind)):
        args = jax.device_put(arguments(), ([*layout[:3]], layout[3], layout[3]))
        ours, stock = (
            jax.jit(jax.value_and_grad(f), out_shardings=(P(), [*layout[:3]]))
            .lower(*args)
            .compile()
            for f in (jaxops.lean(objective, recompute=recompute), objective)
        )
        assert_close(ours(*args), expected, 2e-5)
    assert collections.Counter() < arrays_sent(ours) <= arrays_sent(stock)
    peaks = [step.memory_analysis().temp_size_in_bytes for step in (ours, stock)]
    assert peaks[0] <= 1.02 * peaks[1]


@pytest.mark.parametrize("place", ["inner", "outer"])
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(place, check_vma):
    specs = {"in_specs": (P(), P("x"), P("x")), "out_specs": P(), "check_vma": check_vma}

    def step(inner=lambda f: f, outer=lambda f: f):
        mapped = jax.shard_map(inner(lambda *args: lax.pmean(loss(*args), "x")), **specs)
        return jax.jit(jax.grad(outer(mapped)))

    expected = jax.jit(jax.grad(loss))(*arguments())
    with jax.set_mesh(mesh_of(AxisType.Explicit)), taking_plan(-1):
        args = jax.device_put(arguments(), specs["in_specs"])
        ours, stock = step(**{place: jaxops.lean}).lower(*args), step().lower(*args)
        assert_close(ours.compile()(*args), expected, 2e-5)
    assert arrays_sent(ours.compile()) <= arrays_sent(stock.compile())
    assert "/tiles/" in ours.as_text(debug_info=True)
