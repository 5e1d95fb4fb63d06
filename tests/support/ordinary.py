"""Everyday programs that are not whole models, for judging lean's estimate and its choices.

Each takes a factor by which to shrink it and the dtype of its products. It gives a loss, and the
types of its arguments. The first argument is differentiated.
"""

import jax
import jax.numpy as jnp
import optax
from jax import lax

PROGRAMS = {}
cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def program(build):
    PROGRAMS[build.__name__.replace("_", " ")] = build
    return build


def array(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


def energy(x):
    return jnp.mean(x.astype(jnp.float32) ** 2)


def rms_norm(x):
    return x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6)


def _head(shrink, dtype):
    tokens, width, classes = 8192 // shrink, 512 // shrink, 32768 // shrink
    factors = array(dtype, tokens, width), array(dtype, width, classes)
    return factors, array(jnp.int32, tokens)


def _logits(factors):
    return jnp.dot(*factors).astype(jnp.float32)


@program
def label_smoothing(shrink, dtype):
    def loss(factors, labels):
        logits = _logits(factors)
        soft = 0.9 * jax.nn.one_hot(labels, logits.shape[1]) + 0.1 / logits.shape[1]
        z_loss = 1e-4 * jax.nn.logsumexp(logits, 1) ** 2
        return jnp.mean(optax.softmax_cross_entropy(logits, soft) + z_loss, where=labels != 0)

    return loss, _head(shrink, dtype)


@program
def distillation(shrink, dtype):
    def loss(student, labels, teacher):
        logits = _logits(student)
        soft = optax.softmax_cross_entropy(logits / 3, jax.nn.softmax(_logits(teacher) / 3))
        return jnp.mean(9 * soft + cross_entropy(logits, labels))

    factors, labels = _head(shrink, dtype)
    return loss, (factors, labels, factors)


@program
def entropy_bonus(shrink, dtype):
    def loss(factors, actions):
        log_policy = jax.nn.log_softmax(_logits(factors))
        returns = jnp.take_along_axis(log_policy, actions[:, None], 1).reshape(2, 4, -1).mean(2)
        entropy = -jnp.sum(log_policy * jnp.exp(log_policy), 1)
        return jnp.mean(jax.nn.softplus(returns[1] - returns[0])) - jnp.mean(entropy) / 50

    return loss, _head(shrink, dtype)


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
def contrastive(shrink, dtype):
    def loss(towers):
        scores = 10 * _logits((rms_norm(towers[0]), rms_norm(towers[1]).T))
        pairs = jnp.arange(len(scores))
        return jnp.mean(cross_entropy(scores, pairs) + cross_entropy(scores.T, pairs))

    return loss, ([array(dtype, 16384 // shrink, 512 // shrink)] * 2,)


@program
def biased_attention(shrink, dtype):
    def loss(layers, x):
        gaps = jnp.arange(len(x))[:, None] - jnp.arange(len(x))
        for kernels in layers:
            query, key, value = jnp.einsum("tw,nwhd->nhtd", x, kernels)
            scores = jnp.tanh((query @ key.mT).astype(jnp.float32) / 100) * 20 - gaps / 64
            weights = jax.nn.softmax(scores, where=gaps >= 0).astype(dtype)
            x += (weights @ value).swapaxes(0, 1).reshape(x.shape)
        return energy(x)

    width = 512 // shrink
    return loss, ([array(dtype, 3, width, 8, width // 8)] * 2, array(dtype, 4096 // shrink, width))


@program
def point_pairs(shrink, dtype):
    def loss(parameters, others):
        points, kernel = parameters
        return jnp.mean(jnp.exp(-jnp.sum(jnp.sin((points[:, None] - others) @ kernel) ** 2, 2)))

    cloud = array(jnp.float32, 2048 // shrink, 3)
    return loss, ((cloud, array(jnp.float32, 3, 16)), cloud)


@program
def gated_mlps(shrink, dtype):
    def loss(layers, x):
        for gate, up, down in layers:
            x += jax.nn.silu(x @ gate) * (x @ up) @ down
        return energy(x)

    width = 1024 // shrink
    layer = *[array(dtype, width, 3 * width)] * 2, array(dtype, 3 * width, width)
    return loss, ([layer] * 3, array(dtype, 32768 // shrink, width))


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
def recurrent(shrink, dtype):
    def loss(kernels, inputs):
        def cell(state, x):
            reset, update = jnp.split(jax.nn.sigmoid(x + state @ kernels[0]), 2, 1)
            state += update * (jnp.tanh((reset * state) @ kernels[1]) - state)
            return state, energy(state)

        return lax.scan(cell, jnp.ones((64, width), dtype), inputs)[1].mean()

    width = 512 // shrink
    kernels = array(dtype, width, 2 * width), array(dtype, width, width)
    return loss, (kernels, array(dtype, 1024 // shrink, 64, 1))


@program
def simulation(shrink, dtype):
    def loss(conductivity, heat):
        def diffuse(_, heat):
            neighbours = sum(jnp.roll(heat, way, axis) for way in (-1, 1) for axis in (0, 1))
            return heat + jnp.tanh(conductivity) * (neighbours / 4 - heat) - jnp.sin(heat) / 100

        return energy(lax.fori_loop(0, 1000 // shrink, diffuse, heat))

    return loss, [array(jnp.float32, 512 // shrink, 512 // shrink)] * 2


@program
def message_passing(shrink, dtype):
    def loss(layers, nodes, edges):
        for first, second in layers:
            messages = jax.nn.gelu(jnp.hstack([nodes[edges[0]], nodes[edges[1]]]) @ first) @ second
            nodes += jax.ops.segment_sum(messages, edges[1], len(nodes))
        return energy(nodes)

    layer = array(dtype, 128, 64), array(dtype, 64, 64)
    nodes, edges = array(dtype, 16384 // shrink, 64), array(jnp.int32, 2, 2**19 // shrink**2)
    return loss, ([layer] * 3, nodes, edges)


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
def physics_informed(shrink, dtype):
    def loss(kernels, points):
        def field(x):
            for kernel in kernels:
                x = jnp.tanh(x @ kernel)
            return x.sum()

        return energy(jax.vmap(lambda x: jnp.trace(jax.hessian(field)(x)) - 1)(points))

    kernels = [array(jnp.float32, *shape) for shape in ((2, 64), (64, 64), (64, 64))]
    return loss, (kernels, array(jnp.float32, 2**16 // shrink**2, 2))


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
