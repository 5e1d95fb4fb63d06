"""Programs whose memory is in a long loop.

Each takes the number of steps and a factor by which to shrink its arrays. It gives a loss and the
types of its arguments. The loss first takes the function that runs its loop, such as ``lax.scan``.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax


def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def recurrent(steps=8191, shrink=1):
    """An LSTM, with a loss in each step."""

    def loss(scan, kernels, inputs):
        def cell(state, x):
            memory, hidden = state
            gates = jnp.split(x @ kernels[0] + hidden @ kernels[1], 4, axis=1)
            write, keep, read = map(jax.nn.sigmoid, gates[:3])
            memory = keep * memory + write * jnp.tanh(gates[3])
            hidden = read * jnp.tanh(memory)
            return (memory, hidden), hidden.mean()

        return jnp.mean(scan(cell, (jnp.zeros((64, width)),) * 2, inputs)[1] ** 2)

    width = 512 // shrink
    kernels = array(jnp.float32, 8, 4 * width), array(jnp.float32, width, 4 * width)
    return loss, (kernels, array(jnp.float32, steps, 64, 8))


def laplacian(field):
    return sum(jnp.roll(field, way, axis) for axis in (0, 1) for way in (-1, 1)) - 4 * field


def wave(steps=5000, shrink=1):
    """A nonlinear wave equation, for the gradient of its speed. It has no product."""

    def loss(scan, speed, start):
        def leapfrog(fields, _):
            last, field = fields
            force = jax.nn.sigmoid(speed) / 10 * laplacian(field) - field**3 / 100
            return (field, 2 * field - last + force), None

        return jnp.mean(scan(leapfrog, (start, start), None, length=steps)[0][1] ** 2)

    return loss, [array(jnp.float32, 512 // shrink, 512 // shrink)] * 2


def ode(steps=2000, shrink=1):
    """Runge-Kutta steps through a frozen network, for the gradient of where they start."""

    def loss(scan, start, kernel):
        def slope(y):
            return jnp.tanh(y @ kernel) - y / 2

        def advance(y, _):
            first = slope(y)
            second = slope(y + first / 2 / steps)
            third = slope(y + second / 2 / steps)
            fourth = slope(y + third / steps)
            return y + (first + 2 * second + 2 * third + fourth) / 6 / steps, None

        return jnp.mean(scan(advance, start, None, length=steps)[0] ** 2)

    width = 256 // shrink
    return loss, (array(jnp.float32, 256, width), array(jnp.float32, width, width))


PROGRAMS = {each.__name__: each for each in (recurrent, wave, ode)}


def nested_by_hand(body, carry, xs, length=None):
    """A scan of checkpointed scans of about √n steps, and then the remainder."""
    length = length or len(xs)
    inner = math.isqrt(length)
    outer, rest = divmod(length, inner)
    segments = jax.tree.map(lambda x: x[: outer * inner].reshape(outer, inner, *x.shape[1:]), xs)
    segment = jax.checkpoint(lambda carry, xs: lax.scan(body, carry, xs, length=inner))
    carry, ys = lax.scan(segment, carry, segments, length=outer)
    carry, last = lax.scan(body, carry, jax.tree.map(lambda x: x[outer * inner :], xs), length=rest)
    return carry, jax.tree.map(lambda y, z: jnp.concatenate([y.reshape(-1), z]), ys, last)
