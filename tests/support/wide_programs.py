"""Random programs that widen two narrow arrays into large ones, and then reduce those.

Few tile sizes divide the rows. There are as many columns, so that a transpose can confuse the two.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jax import lax

import jaxops
from tests.support.programs import STEPS as SQUARE_STEPS

ROWS, WIDTH = 26, 3
SHAPE = ROWS, ROWS
INDICES = np.arange(ROWS) * 7 % (ROWS - 1)


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, g: (g.clip(-0.003, 0.003),))

# Each makes a large array from two narrow ones.
STARTS = {
    "product": lambda x, y: x @ y.T,
    "product with itself": lambda x, y: jnp.tanh(x) @ jnp.tanh(x).T,
    "distances": lambda x, y: jnp.square(x[:, None] - y).sum(-1) / 4,
    "outer": lambda x, y: x[:, :1] * y[:, 1],
    "lookup": lambda x, y: x[(INDICES[:, None] + INDICES) % ROWS, 0] + y[:, 2],
    "grouped": lambda x, y: (x.reshape(2, -1, WIDTH) @ y.T).reshape(SHAPE),
}


def _recur(x, y):
    def advance(state, scale):
        return jnp.tanh(state * scale + y), state.mean(1)

    last, means = lax.scan(advance, x, jnp.array([0.5, -1.0], x.dtype))
    return last + means[1][:, None]


_SHARED = (
    "add multiply divide relu gelu silu where stop_gradient softmax standardize row_max name "
    "transpose sort noise custom_jvp custom_vjp singular jaxops.gelu jaxops.layer_norm"
)
# Each takes two large arrays and a key.
STEPS = {name: SQUARE_STEPS[name] for name in _SHARED.split()} | {
    "column softmax": lambda x, y, key: jax.nn.log_softmax(x, 0),
    "column max": lambda x, y, key: x - y.max(0),
    "row sums": lambda x, y, key: x.cumsum(1) / ROWS,
    "column sums": lambda x, y, key: x.cumsum(0) / ROWS,
    "causal": lambda x, y, key: jnp.where(jnp.tri(ROWS, dtype=bool), x, -y),
    "dropout": lambda x, y, key: x * jax.random.bernoulli(key, jnp.float32(0.8), SHAPE),
    "jaxops.dropout": lambda x, y, key: jaxops.dropout(key, x, 0.25),
    "jaxops.relu": lambda x, y, key: jaxops.relu(x),
    "shift": lambda x, y, key: jnp.pad(x[:, 1:], ((0, 0), (0, 1))),
    "splice": lambda x, y, key: jnp.concatenate([x[:, ::2], y[:, 1::2]], 1),
    "flat": lambda x, y, key: jnp.sin(x.ravel()).reshape(2, -1, ROWS).reshape(SHAPE),
    "top": lambda x, y, key: x * lax.top_k(y, 2)[0][:, 1:],
    "clipped gradient": lambda x, y, key: clipped_gradient(x),
    "checkpoint": lambda x, y, key: jax.checkpoint(lambda x: jnp.sin(x * y))(x),
    "cond": lambda x, y, key: lax.cond(jax.random.bernoulli(key), jnp.sin, lambda x: x * y, x),
    "scan": lambda x, y, key: _recur(x, y),
}

# Each reduces a large array, given a narrow one.
ENDS = {
    "mean": lambda z, y: jnp.square(z).mean(),
    "cross-entropy": lambda z, y: (
        -jnp.take_along_axis(jax.nn.log_softmax(z), INDICES[:, None], 1).mean()
    ),
    "diagonal": lambda z, y: (jax.nn.logsumexp(z, 1) - jnp.diag(z)).sum(),
    "both ways": lambda z, y: jax.nn.logsumexp(z, 0).mean() * jax.nn.logsumexp(z, 1).mean(),
    "nearest": lambda z, y: z.min(0).sum() + z.min(1).sum(),
    "product": lambda z, y: z @ y,
    "summed product": lambda z, y: z.T @ y,
    "segments": lambda z, y: jax.ops.segment_sum(z[:, :WIDTH] * z.mean(1)[:, None], INDICES % 4, 4),
    "largest": lambda z, y: lax.top_k(z, 2)[0],
    "rows": lambda z, y: jnp.tanh(z).sum(1) + (z.argmax(1) == INDICES),
}


def _scanned(block, x, y):
    return lax.scan(lambda x, _: (jnp.sin(x + block(x, y).mean()), None), x, length=2)[0]


# Each calls a block.
PLACES = {
    "plain": lambda block, x, y: block(x, y),
    "twice": lambda block, x, y: block(jnp.sin(x + block(x, y).mean()), y),
    "vmap": lambda block, x, y: jax.vmap(block, (0, None))(jnp.stack([x, x**2]), y).sum(0),
    "checkpoint": lambda block, x, y: jax.checkpoint(block)(x, y),
    "scan": _scanned,
}

_BACK = st.integers(0, 2)
PROGRAMS = st.fixed_dictionaries(
    {
        "start": st.sampled_from([*STARTS]),
        "steps": st.lists(st.tuples(st.sampled_from([*STEPS]), _BACK, _BACK), max_size=4),
        "end": st.sampled_from([*ENDS]),
        "place": st.just("plain") | st.sampled_from([*PLACES]),
    }
)


def run(program, x, y, key):
    return PLACES[program["place"]](functools.partial(_block, program, key), x, y)


def _block(program, key, x, y):
    values = [STARTS[program["start"]](x, y)]
    for index, (name, *back) in enumerate(program["steps"]):
        operands = (values[-1 - each % len(values)] for each in back)
        values.append(STEPS[name](*operands, jax.random.fold_in(key, index)))
    return ENDS[program["end"]](sum(values[-2:]), y)
