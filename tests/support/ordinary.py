"""Everyday programs that are not whole models, for judging lean's estimate and its choices.

They include those with large arrays and with long loops. Each takes a factor by which to shrink it
and the dtype of its products. It gives a loss, and the types of its arguments. The first argument
is differentiated.
"""

import functools

import jax
import jax.numpy as jnp
import optax
from jax import lax

from tests.support import large_arrays, long_loops
from tests.support.long_loops import array
from tests.support.workloads import energy

PROGRAMS = {}
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def program(build):
    PROGRAMS[build.__name__.replace("_", " ")] = build
    return build


def _with_large_arrays(build, shrink, dtype):
    loss, types = build(shrink, dtype)
    return lambda *arguments: loss(large_arrays.at_once, *arguments)[0], types


def _with_a_long_loop(build, shrink, dtype):
    loss, types = build(shrink=shrink)
    return functools.partial(loss, lax.scan), types


for name, build in large_arrays.PROGRAMS.items():
    PROGRAMS[name] = functools.partial(_with_large_arrays, build)
for name, build in long_loops.PROGRAMS.items():
    PROGRAMS[name] = functools.partial(_with_a_long_loop, build)


def rms_norm(x):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def _logits(factors):
    return jnp.dot(*factors).astype(jnp.float32)


@program
def linear_probe(shrink, dtype):
    def loss(kernel, features, labels):
        return cross_entropy(_logits((features, kernel)), labels).mean()

    return loss, (array(dtype, 640, 1000), array(dtype, 384, 640), array(jnp.int32, 384))


@program
def capped_head(shrink, dtype):
    def loss(parameters, tokens):
        table, layers = parameters
        x = table[tokens]
        for gate, up, down in layers:
            normed = rms_norm(x)
            x += rms_norm(jax.nn.gelu(normed @ gate) * (normed @ up) @ down)
        logits = 20 * jnp.tanh(_logits((rms_norm(x), table.T)) / 20)[:, :-1]
        targets = jax.nn.one_hot(tokens[:, 1:], len(table)) * (tokens[:, 1:, None] != 0)
        return -jnp.sum(targets * jax.nn.log_softmax(logits)) / targets.sum()

    width = 2048 // shrink
    layer = *[array(dtype, width, 4 * width)] * 2, array(dtype, 4 * width, width)
    table = array(dtype, 131072 // shrink, width)
    return loss, ((table, [layer] * 2), array(jnp.int32, 4, 1024 // shrink))


@program
def noisy_mlp(shrink, dtype):
    def loss(kernels, x, seed):
        for kernel, keys in zip(kernels, jax.random.split(seed, (len(kernels), 2)), strict=True):
            x = jax.nn.relu(x @ kernel) * (1 + jax.random.normal(keys[0], x.shape, dtype) / 10)
            x = jnp.where(jax.random.bernoulli(keys[1], 0.9, x.shape), x / 0.9, 0)
        return energy(x)

    width = 1024 // shrink
    x = array(dtype, 16384 // shrink, width)
    return loss, ([array(dtype, width, width)] * 4, x, array(jnp.uint32, 2))


@program
def four_bit_weights(shrink, dtype):
    def loss(adapters, x, frozen):
        def layer(x, weights):
            (down, up), packed = weights
            codes = jnp.concatenate([packed & 15, packed >> 4])
            kernel = jnp.linspace(-1, 1, 16, dtype=dtype)[codes]
            return x + jax.nn.gelu(x @ kernel + x @ down @ up), None

        return energy(lax.scan(layer, x, (adapters, frozen))[0])

    width = 4096 // shrink
    adapters = array(dtype, 12, width, 8), array(dtype, 12, 8, width)
    x, frozen = array(dtype, 512 // shrink, width), array(jnp.uint8, 12, width // 2, width)
    return loss, (adapters, x, frozen)


@program
def experts(shrink, dtype):
    def loss(layers, x, sizes):
        for up, down in layers:
            x += lax.ragged_dot(jax.nn.gelu(lax.ragged_dot(x, up, sizes)), down, sizes)
        return energy(x)

    width = 512 // shrink
    layer = array(dtype, 4, width, 4 * width), array(dtype, 4, 4 * width, width)
    return loss, ([layer] * 4, array(dtype, 16384 // shrink, width), array(jnp.int32, 4))


@program
def checkpointed_blocks(shrink, dtype):
    @jax.checkpoint
    def block(x, up, down):
        return x + jax.nn.gelu(rms_norm(x) @ up) @ down

    def loss(layers, x):
        for layer in layers:
            x = block(x, *layer)
        return energy(rms_norm(x))

    width = 1024 // shrink
    layer = array(dtype, width, 4 * width), array(dtype, 4 * width, width)
    return loss, ([layer] * 4, array(dtype, 16384 // shrink, width))


@program
def long_filter(shrink, dtype):
    def loss(taps, signals):
        return energy(jnp.tanh(jax.vmap(lambda x: jnp.convolve(x, taps, "same"))(signals)))

    return loss, (array(jnp.float32, 31), array(jnp.float32, 64 // shrink, 2**18 // shrink))


def _convolution(kernel, images, stride, groups):
    def loss(kernel, images):
        layout = "NHWC", "HWIO", "NHWC"
        settings = (stride, stride), "SAME", None, None, layout, groups
        return energy(lax.conv_general_dilated(images, kernel, *settings))

    return loss, (kernel, images)


@program
def first_convolution(shrink, dtype):
    return _convolution(array(dtype, 3, 3, 3, 8), array(dtype, 128 // shrink, 96, 96, 3), 1, 1)


@program
def depthwise_multiplier(shrink, dtype):
    return _convolution(array(dtype, 3, 3, 1, 96), array(dtype, 128 // shrink, 48, 48, 16), 2, 16)


@program
def few_tokens(shrink, dtype):
    def loss(factors, labels):
        return cross_entropy(_logits(factors), labels).mean()

    factors = array(dtype, 512, 512), array(dtype, 512, 65536 // shrink)
    return loss, (factors, array(jnp.int32, 512))


@program
def focal_loss(shrink, dtype):
    def loss(kernel, features, labels):
        chances = jax.nn.softmax(_logits((features, kernel)))
        terms = (1 - chances) ** 2 * jnp.log(chances + 1e-9)
        return -jnp.sum(terms * jax.nn.one_hot(labels, chances.shape[-1]), -1).mean()

    tokens = 8, 2048 // shrink
    kernel = array(dtype, 256, 16384 // shrink)
    return loss, (kernel, array(dtype, *tokens, 256), array(jnp.int32, *tokens))


@program
def autoencoder(shrink, dtype):
    def loss(kernels, x, key):
        mean, log_variance = jnp.split(jax.nn.relu(x @ kernels[0]) @ kernels[1], 2, 1)
        code = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape, dtype)
        logits = jax.nn.relu(code @ kernels[2]) @ kernels[3]
        divergence = jnp.sum(mean**2 + jnp.exp(log_variance) - log_variance)
        return optax.sigmoid_binary_cross_entropy(logits, x).sum() + divergence

    kernels = [array(dtype, *shape) for shape in ((784, 512), (512, 128), (64, 512), (512, 784))]
    return loss, (kernels, array(dtype, 32768 // shrink, 784), array(jnp.uint32, 2))


@program
def fourier_layers(shrink, dtype):
    def loss(layers, x):
        for kernel, modes in layers:
            x = jax.nn.gelu(jnp.fft.irfft(jnp.fft.rfft(x, axis=1) * modes, axis=1) + x @ kernel)
        return energy(x)

    layer = array(jnp.float32, 64, 64), array(jnp.float32, 513, 64)
    return loss, ([layer] * 3, array(jnp.float32, 256 // shrink, 1024, 64))


@program
def unrolled_stencil(shrink, dtype):
    def loss(rate, field):
        for _ in range(12):
            neighbours = jnp.roll(field, 1, 0) + jnp.roll(field, -1, 1)
            field += rate * (neighbours - 2 * field) - field**3 / 10
        return energy(field)

    return loss, [array(jnp.float32, 4096 // shrink, 4096 // shrink)] * 2


@program
def gradient_penalty(shrink, dtype):
    def loss(kernels, x):
        def critic(x):
            return jax.nn.leaky_relu(jax.nn.softplus(x @ kernels[0]) @ kernels[1]).sum()

        return energy(jnp.linalg.norm(jax.grad(critic)(x), axis=1) - 1)

    return loss, ([array(dtype, 512, 512)] * 2, array(dtype, 32768 // shrink, 512))


@program
def short_attention(shrink, dtype):
    def loss(operands):
        query, key, value = operands
        weights = jax.nn.softmax(jnp.einsum("bthd,bshd->bhts", query, key))
        return energy(jnp.einsum("bhts,bshd->bthd", weights, value))

    return loss, ([array(dtype, 256 // shrink, 160, 8, 64)] * 3,)
