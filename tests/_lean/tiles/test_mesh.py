"""On a mesh each device tiles its own shard, and nothing is sent once for each tile."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jaxops
from jaxops._lean.plans import listening
from jaxops._report.compiler import peak_bytes
from tests.helpers import matrix_cell, normal
from tests.support.communication import communicated_bytes
from tests.support.lean import assert_close, tiles_in

# The partitions of the kernel, of the tokens, and of the logits.
LAYOUTS = {
    "data": (P(), P(("p", "q")), P(("p", "q"))),
    "FSDP": (P(("p", "q")), P(("p", "q")), P(("p", "q"))),
    "FSDP and tensor": (P("p", "q"), P("p"), P("p", None, "q")),
    "batch and length": (P(), P("p", "q"), P("p", "q")),
}


def head(logits, kernel, x, place):
    targets = jax.nn.one_hot((x[..., 0] > 0) * 7, logits.shape[-1])
    return -(jax.nn.log_softmax(logits + kernel.mean()) * targets).sum(-1).mean()


def mlp(hidden, kernel, x, place):
    """One of the masks is sharded, and under Explicit axes the other is whole on each device."""
    draw = functools.partial(jax.random.uniform, jax.random.key(0), hidden.shape)
    kept = (place(draw) if len(x) > 4 else draw()) < 0.9
    return (
        jnp.square(place(jnp.einsum, "btv,dv->btd", jnp.tanh(hidden) * kept, kernel).cumsum(2))
        .mean(0)
        .var()
    )


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    ("layout", "kind", "ending", "shape"),
    [
        matrix_cell(
            layout,
            kind,
            ending,
            shape,
            id=f"{layout}-{kind.name}-{ending.__name__}-{shape[0]}",
            quick=(i + j + 2 * k) % 4 == (3 * n if i else n),
        )
        for i, layout in enumerate(LAYOUTS)
        for j, kind in enumerate([AxisType.Auto, AxisType.Explicit])
        for k, ending in enumerate([head, mlp])
        for n, shape in enumerate([(4, 1010), (4036, 2)])
    ],
)
def test_a_tiled_step(layout, kind, ending, shape):
    weights, tokens, wide = LAYOUTS[layout]

    def loss(kernel, x):
        def place(function, *args, spec=tokens):
            if kind is AxisType.Explicit:
                return function(*args, out_sharding=spec)
            return lax.with_sharding_constraint(function(*args), spec)

        return ending(place(jnp.dot, x, kernel, spec=wide), kernel, x, place)

    with jax.set_mesh(jax.make_mesh((2, 2), ("p", "q"), (kind,) * 2, devices=jax.devices("cpu"))):
        args = jax.device_put(normal((16, 2048), (*shape, 16)), [weights, tokens])
        with listening() as plans:
            ours, stock = (
                jax.jit(jax.value_and_grad(f), out_shardings=(P(), weights)).lower(*args).compile()
                for f in (jaxops.lean(loss, recompute=0.5), loss)
            )
        assert_close(ours(*args), stock(*args), 1e-4)
    assert [option.sized.count > 3 for option in tiles_in(plans.values())] == [True]
    assert peak_bytes(ours) < peak_bytes(stock) / 3
    # A second loop gathers the kernel once more.
    allowed = communicated_bytes(stock).total() + (ending is mlp) * args[0].nbytes
    assert communicated_bytes(ours).total() <= 1.01 * allowed
