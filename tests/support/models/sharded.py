"""A Llama in plain JAX on a mesh, with constraints on its activations as production code has."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import AxisType

import jaxops
from tests.support.models.style import classification_loss

# The mesh's sizes, and the axes that split the batch, the weights' width, and the wide features.
# No name hints at its role.
LAYOUTS = {
    "one device": ((1, 1), None, None, None),
    "data": ((4, 1), "p", None, None),
    "FSDP": ((4, 1), "p", "p", None),
    "tensor": ((1, 4), None, None, "q"),
    "FSDP and tensor": ((2, 2), "p", "p", "q"),
}
HEAD_SIZE = 32


def llama(
    layout, kind, devices, *, scan=False, dtype=jnp.float32, tokens=(16, 128), width=128, depth=4
):
    """The mesh, the loss, and the types of its arguments. The parameters are float32."""
    sizes, batch, sharded, wide = LAYOUTS[layout]
    grid = np.array(devices[: sizes[0] * sizes[1]]).reshape(sizes)
    mesh = jax.sharding.Mesh(grid, ("p", "q"), (kind,) * 2)
    narrow_spec, wide_spec = P(batch, None, None), P(batch, None, wide)

    def placed(function, spec, *args):
        if kind is AxisType.Explicit:
            return function(*args, out_sharding=spec)
        return lax.with_sharding_constraint(function(*args), spec)

    def dense(x, kernel, spec):
        return placed(jnp.dot, spec, x, kernel.astype(dtype))

    def norm(x):
        wider = x.astype(jnp.float32)
        return (wider * lax.rsqrt(jnp.mean(wider**2, -1, keepdims=True) + 1e-6)).astype(dtype)

    def block(x, layer):
        normed = norm(x)
        heads = [dense(normed, layer[name], wide_spec) for name in "qkv"]
        query, key, value = (each.reshape(*x.shape[:2], -1, HEAD_SIZE) for each in heads)
        scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) / HEAD_SIZE**0.5
        weights = jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9))
        mixed = jnp.einsum("bhqk,bkhd->bqhd", weights, value).reshape(x.shape)
        x += dense(mixed, layer["out"], narrow_spec)
        gate, up = (dense(norm(x), layer[name], wide_spec) for name in ("gate", "up"))
        return x + dense(jax.nn.silu(gate) * up, layer["down"], narrow_spec), None

    def loss(parameters, inputs, labels):
        lookup = parameters["table"].at[inputs].get
        x = placed(lookup, narrow_spec).astype(dtype)
        if scan:
            x, _ = lax.scan(block, x, parameters["layers"])
        else:
            x = functools.reduce(lambda x, layer: block(x, layer)[0], parameters["layers"], x)
        logits = dense(norm(x), parameters["head"], wide_spec).astype(jnp.float32)
        if kind is AxisType.Explicit:  # JAX will not gather along a sharded axis.
            is_label = jnp.arange(logits.shape[-1]) == labels[..., None]
            return -jnp.mean(jnp.sum(jax.nn.log_softmax(logits) * is_label, -1))
        return classification_loss(logits, labels)

    def array(shape, *spec, dtype=jnp.float32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, P(*spec)))

    def kernel(rows, columns, *spec):
        return array((depth, rows, columns), None, *spec) if scan else array((rows, columns), *spec)

    layer = dict.fromkeys("qkv", kernel(width, width, sharded, wide))
    layer |= dict.fromkeys(("gate", "up"), kernel(width, 4 * width, sharded, wide))
    layer |= {
        name: kernel(n * width, width, wide, sharded) for name, n in (("out", 1), ("down", 4))
    }
    parameters = {
        "table": array((32 * width, width), None, sharded),
        "layers": layer if scan else [layer] * depth,
        "head": array((width, 32 * width), sharded, wide),
    }
    ids = array(tokens, batch, dtype=jnp.int32)
    return mesh, loss, (parameters, ids, ids)


def compile_step(mesh, loss, types, recompute):
    """Each gradient ends where its parameter is. A ``recompute`` of None means stock JAX."""
    chosen = loss if recompute is None else jaxops.lean(loss, recompute=recompute)
    placed = None, jax.tree.map(lambda like: like.sharding, types[0])
    with jax.set_mesh(mesh):
        return jax.jit(jax.value_and_grad(chosen), out_shardings=placed).lower(*types).compile()
