"""Random differentiable programs, for Hypothesis.

Every value is a square matrix, so any step may read any earlier one. The matrices are large enough
for masks to be packed, and an ending's logits for ``lean`` to tile them.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxops

SIDE = 64
CLASSES = SIDE * SIDE


@jax.custom_vjp
def _reversed_gradient(x):
    return jnp.sin(x)


_reversed_gradient.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (-g * jnp.tanh(x),))


@jax.custom_jvp
def _leaky_slope(x):
    return jnp.maximum(x, 0)


_leaky_slope.defjvps(lambda t, out, x: jnp.where(x >= 0, t, 0.25 * t))


_warm_softmax = jax.custom_jvp(functools.partial(jax.nn.softmax, axis=-1))
_warm_softmax.defjvps(lambda t, out, x: jax.jvp(jax.nn.softmax, (x / 2,), (t,))[1])
_warm_logsumexp = jax.custom_jvp(functools.partial(jax.nn.logsumexp, axis=-1))
_warm_logsumexp.defjvps(lambda t, out, x: (jax.nn.softmax(x / 2) * t).sum(-1))


def _singular(x):
    """It is finite, and its slope is infinite in about half of its entries.

    XLA may turn a product with a mask into a select, which would hide the NaN from only one side.
    """
    return jnp.sqrt(x + abs(x))


def _masked_attention(x, y):
    """Its first rows see no key."""
    visible = jnp.tri(SIDE, k=-3, dtype=bool)
    bias = jnp.where(visible, 0, jnp.finfo(x.dtype).min).astype(x.dtype)
    return jax.nn.softmax(jnp.tanh(x[:, :8]) @ jnp.tanh(y[:, :8]).T + bias) @ y


def _kept(key):
    return jax.random.bernoulli(key, jnp.float32(0.8), (SIDE, SIDE))


def _four_bit(key):
    packed = jax.random.bits(key, (SIDE, SIDE // 2), "uint8")
    return lax.bitcast_convert_type(jnp.concatenate([packed & 15, packed >> 4], 1), "int8") - 8


def _pool(x):
    image = x.reshape(1, SIDE // 2, SIDE // 2, 4)
    pooled = lax.reduce_window(image, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 1, 1, 1), "SAME")
    return pooled.reshape(x.shape)


def _depthwise(x, y):
    image, kernel = x.reshape(1, SIDE // 2, SIDE // 2, 4), y[:9, :4].reshape(3, 3, 1, 4)
    layout = ("NHWC", "HWIO", "NHWC")
    out = lax.conv_general_dilated(image, kernel, (1, 1), "SAME", None, None, layout, 4)
    return out.reshape(x.shape) / 3


def _chain(x, y):
    for _ in range(6):
        shifted = jnp.fft.irfft(
            jnp.fft.rfft(x.astype("float32" if x.itemsize < 4 else x.dtype)) * 1j
        )
        x = jnp.sin(jnp.roll(x, 1, 0) * jnp.tanh(y) + shifted.astype(x.dtype)).at[0].set(y[0])
    return x


# Each takes two matrices and a key.
STEPS = {
    "add": lambda x, y, key: x + y,
    "multiply": lambda x, y, key: x * jnp.tanh(y),
    "divide": lambda x, y, key: x / (1 + y**2),
    "relu": lambda x, y, key: jax.nn.relu(x),
    "relu6": lambda x, y, key: jax.nn.relu6(4 * x),
    "clip": lambda x, y, key: jnp.clip(x, -0.5, 0.5),
    "maximum": lambda x, y, key: jnp.maximum(x, 0),
    "leaky_relu": lambda x, y, key: jax.nn.leaky_relu(x),
    "gelu": lambda x, y, key: jax.nn.gelu(x),
    "silu": lambda x, y, key: jax.nn.silu(x) * y,
    "abs": lambda x, y, key: abs(x),
    "where": lambda x, y, key: jnp.where(y > 0.1, x, -y),
    "stop_gradient": lambda x, y, key: x + lax.stop_gradient(y * x),
    "softmax": lambda x, y, key: jax.nn.softmax(x),
    "standardize": lambda x, y, key: jax.nn.standardize(x, 0, epsilon=0.1),
    "row_max": lambda x, y, key: x - y.max(1, keepdims=True),
    "cumsum": lambda x, y, key: x.cumsum(0) / SIDE,
    "product": lambda x, y, key: x @ y / SIDE**0.5,
    "dense": lambda x, y, key: jax.nn.relu(x @ y.T / SIDE**0.5 + y[0]),
    "4-bit": lambda x, y, key: x @ _four_bit(key).astype(x.dtype) / SIDE,
    "argmax": lambda x, y, key: x * jax.nn.one_hot(jnp.round(y).argmax(1), SIDE, dtype=x.dtype) + x,
    "name": lambda x, y, key: checkpoint_name(x, "named"),
    "attention": lambda x, y, key: jax.nn.softmax(x[:, :8] @ y[:, :8].T / 4) @ y,
    "depthwise": lambda x, y, key: _depthwise(x, y),
    "pool": lambda x, y, key: _pool(x),
    "transpose": lambda x, y, key: x.T,
    "reshape": lambda x, y, key: x.reshape(4, -1, SIDE).swapaxes(0, 1).reshape(x.shape),
    "splice": lambda x, y, key: jnp.concatenate([jnp.split(x, 2)[1], y[::-2]]),
    "gather": lambda x, y, key: x[jax.random.randint(key, (SIDE,), 0, SIDE, "int32")],
    "chain": lambda x, y, key: _chain(x, y),
    "sort": lambda x, y, key: jnp.sort(x),
    "dropout": lambda x, y, key: jnp.where(_kept(key), x / 0.8, 0),
    "noise": lambda x, y, key: x * jax.random.normal(key, x.shape, float).astype(x.dtype),
    "custom_jvp": lambda x, y, key: _leaky_slope(x),
    "custom_vjp": lambda x, y, key: _reversed_gradient(x),
    "custom softmax": lambda x, y, key: _warm_softmax(x[:, :8] @ y[:, :8].T / 4) @ y,
    "masked attention": lambda x, y, key: _masked_attention(x, y),
    "singular": lambda x, y, key: x.at[:2, :2].add(_singular(y[:2, :2])),
    "jaxops.gelu": lambda x, y, key: jaxops.gelu(x),
    "jaxops.layer_norm": lambda x, y, key: jaxops.layer_norm(x, y[0], y[1], epsilon=0.1),
}


def _scan(body, x, y, key, length=2):
    """It also carries and stacks a metric that nothing reads."""

    def iterate(carry, key):
        out = body(carry[0], y, key)
        return (jnp.tanh(out), carry[1] + _singular(out)), (out.mean(), _singular(carry[0]))

    (last, _), (means, _) = lax.scan(iterate, (x, y), jax.random.split(key, length))
    return last + means.sum()


def _long_loop(body, x, y, key):
    """It moves its state only a little in each step, so that rounding errors do not grow."""

    def damped(x, y, key):
        return x + jnp.tanh(body(x, y, key)) / 64

    return _scan(damped, x, y, key, length=67)


def _with_dead_ends(call):
    """The call gets an operand that it only compares or stops, and has a result that is dropped."""

    def calling(body, x, y, key):
        def inner(x, y, root):
            out = body(x, y, key)
            return jnp.where(root > 100, y, out) + lax.stop_gradient(root) / 8, _singular(out)

        return call(inner, x, y, _singular(x))[0]

    return calling


def _cond(inner, x, y, root):
    return lax.cond(x[0, 0] > 0.1, inner, lambda x, y, root: (x * jnp.tanh(y), root), x, y, root)


def _one_device():
    return jax.sharding.Mesh(jax.devices("cpu")[:1], "device")


def _is_per_shard():
    """JAX takes no second mesh in there."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def _shard_map(inner, *args):
    if _is_per_shard():
        return inner(*args)
    return jax.shard_map(inner, mesh=_one_device(), in_specs=jax.P(), out_specs=jax.P())(*args)


def _jit_with_shardings(inner, *args):
    whole = None if _is_per_shard() else jax.NamedSharding(_one_device(), jax.P())
    return jax.jit(inner, out_shardings=whole)(*args)


def _map(body, x, y, key):
    return jax.vmap(body, (0, None, 0))(jnp.stack([x, -y]), y, jax.random.split(key)).mean(0)


# Each takes a program, and then its arguments.
CALLS = {
    "jit": _with_dead_ends(lambda inner, *args: jax.jit(inner)(*args)),
    "checkpoint": _with_dead_ends(lambda inner, *args: jax.checkpoint(inner)(*args)),
    "lean": _with_dead_ends(lambda inner, *args: jaxops.lean(inner)(*args)),
    "cond": _with_dead_ends(_cond),
    "shard_map": _with_dead_ends(_shard_map),
    "jit with shardings": _with_dead_ends(_jit_with_shardings),
    "scan": _scan,
    "long loop": _long_loop,
    "vmap": _map,
}


def programs(depth=2, longest=8):
    """A list of steps. Each has a name, how far back its two operands are, and perhaps a body."""
    back = st.integers(0, 3)
    step = st.tuples(st.sampled_from(list(STEPS)), back, back)
    if depth:
        call = st.tuples(st.sampled_from(list(CALLS)), back, back, programs(depth - 1, 4))
        step = st.integers(0, 5).flatmap(lambda choice, step=step: call if choice == 5 else step)
    return st.lists(step, min_size=longest // 2, max_size=longest)


def run(program, x, y, key, is_stock=False):
    """With ``is_stock``, ``jit`` stands for each inner ``lean``."""
    values = [y, x]
    for index, (name, first, second, *body) in enumerate(program):
        operands = (values[-1 - back % len(values)] for back in (first, second))
        arguments = *operands, jax.random.fold_in(key, index)
        if body:
            call = CALLS["jit" if is_stock and name == "lean" else name]
            values.append(call(functools.partial(run, body[0], is_stock=is_stock), *arguments))
        else:
            values.append(STEPS[name](*arguments))
    return sum(values[-3:]) / 3


LABELS = np.arange(SIDE) * 37 % CLASSES
COUNTS = np.arange(SIDE) % 4  # A token with a count of 0 is padding.


def _losses(x, y, logsumexp=lambda logits: jax.nn.logsumexp(logits, -1)):
    scales = jnp.cos(jnp.arange(CLASSES, dtype=jnp.float32)).astype(y.dtype) / 8
    logits = x @ (jnp.tile(y, SIDE) * scales)
    losses = logsumexp(logits) - jnp.take_along_axis(logits, LABELS[:, None], -1)[:, 0]
    return losses.astype(jnp.promote_types(x.dtype, jnp.float32))


def _mean_of_sequences(losses):
    """The first sequence is all padding."""
    is_real = jnp.tri(8, k=-1, dtype=bool)
    means = jnp.where(is_real, losses.reshape(8, 8), 0).sum(1) / is_real.sum(1)
    return jnp.where(is_real.any(1), means, 0).sum()


# Each takes a program's result and its second argument.
ENDINGS = {
    "none": lambda x, y: x,
    "a head": lambda x, y: _losses(x, y).mean(),
    "a head with learned weights": lambda x, y: (_losses(x, y) * jnp.tanh(y[0]) ** 2).sum(),
    "a head with padded sequences": lambda x, y: _mean_of_sequences(_losses(x, y)),
    "a head with infinite weights": lambda x, y: jnp.where(
        COUNTS > 0, _losses(x, y) / COUNTS, 0
    ).sum(),
    "a head with a custom rule": lambda x, y: _losses(x, y, _warm_logsumexp).mean(),
}
