"""Programs whose peak is a few large arrays, as people write them and as they chunk them by hand.

Each takes a factor by which it shrinks, and a dtype. It gives a loss, and its arguments' types. The
loss takes ``each``, through which it runs a function on its rows: on all, or in chunks.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import optax
from jax import ShapeDtypeStruct as Type
from jax import lax


def at_once(function, *rows):
    return function(*rows)


def in_chunks(function, *rows, count=16):
    """Each chunk is repeated in the backward pass."""
    chunks = [each.reshape(count, -1, *each.shape[1:]) for each in rows]
    results = lax.map(jax.checkpoint(lambda chunk: function(*chunk)), chunks)
    return jax.tree.map(lambda each: each.reshape(-1, *each.shape[2:]), results)


def _head(shrink, dtype):
    tokens, width, classes = 16384 // shrink, 1024 // shrink, 65536 // shrink
    return (Type((tokens, width), dtype), Type((width, classes), dtype)), Type((tokens,), "int32")


def _logits(hidden, kernel):
    return (hidden @ kernel).astype(jnp.float32)


def smoothed(shrink, dtype):
    """A head with smoothed labels, a z-loss, padding and an accuracy."""

    def loss(each, head, labels):
        def of_tokens(hidden, labels):
            logits = _logits(hidden, head[1])
            targets = optax.smooth_labels(jax.nn.one_hot(labels, logits.shape[1]), 0.1)
            z_loss = 1e-4 * jax.nn.logsumexp(logits, 1) ** 2
            return optax.softmax_cross_entropy(logits, targets) + z_loss, logits.argmax(1) == labels

        losses, hits = each(of_tokens, head[0], labels)
        return losses.mean(where=labels > 0), hits.mean()

    return loss, _head(shrink, dtype)


def distillation(shrink, dtype):
    def loss(each, head, labels, teacher):
        def of_tokens(hidden, labels, teacher_hidden):
            logits, targets = _logits(hidden, head[1]), _logits(teacher_hidden, teacher[1])
            soft = optax.kl_divergence(jax.nn.log_softmax(logits / 2), jax.nn.softmax(targets / 2))
            return 4 * soft + optax.softmax_cross_entropy_with_integer_labels(logits, labels)

        return each(of_tokens, head[0], labels, teacher[0]).mean(), ()

    head, labels = _head(shrink, dtype)
    return loss, (head, labels, head)


def preference(shrink, dtype):
    """DPO on four pairs of sequences, with an entropy bonus."""

    def loss(each, head, labels):
        def of_tokens(hidden, labels):
            log_p = jax.nn.log_softmax(_logits(hidden, head[1]))
            return jnp.take_along_axis(log_p, labels[:, None], 1), -(jnp.exp(log_p) * log_p).sum(1)

        picked, entropies = each(of_tokens, head[0], labels)
        chosen, rejected = picked.reshape(2, 4, -1).mean(2)
        entropy = entropies.mean()
        return -jax.nn.log_sigmoid(chosen - rejected).mean() - entropy / 100, entropy

    return loss, _head(shrink, dtype)


def contrastive(shrink, dtype):
    """CLIP's loss. By hand, each direction has a loop of its own."""

    def loss(each, parameters):
        *sides, log_scale = parameters
        images, texts = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in sides)
        positions = jnp.arange(len(images))

        def scores(rows, columns):
            return _logits(rows, columns.T) * jnp.exp(log_scale)

        def losses(logits, labels, axis=1):
            return -(jax.nn.log_softmax(logits, axis) * (labels[:, None] == positions)).sum(1)

        if each is at_once:
            logits = scores(images, texts)
            return (losses(logits, positions) + losses(logits, positions, 0)).mean() / 2, ()
        first = each(lambda rows, labels: losses(scores(rows, texts), labels), images, positions)
        second = each(lambda rows, labels: losses(scores(rows, images), labels), texts, positions)
        return (first + second).mean() / 2, ()

    side = Type((32768 // shrink, 768 // shrink), dtype)
    return loss, ((side, side, Type((), "float32")),)


def alibi(shrink, dtype):
    """Two layers of attention with a bias by distance, a soft cap and a causal mask."""

    def attend(keys, values, queries, positions):
        distances = positions[:, None] - jnp.arange(len(keys))
        slopes = 0.5 ** jnp.arange(1, 17)[:, None, None]
        scores = jnp.einsum("qhe,khe->hqk", queries, keys).astype(jnp.float32) / 8
        capped = 30 * jnp.tanh((scores - slopes * distances) / 30)
        weights = jax.nn.softmax(jnp.where(distances >= 0, capped, -1e30))
        return jnp.einsum("hqk,khe->qhe", weights.astype(values.dtype), values)

    def loss(each, layers, x):
        for kernels in layers:
            queries, *others = (jnp.einsum("td,dhe->the", x, kernel) for kernel in kernels)
            mixed = each(functools.partial(attend, *others), queries, jnp.arange(len(x)))
            x += mixed.reshape(x.shape)
        return jnp.square(x.astype(jnp.float32)).mean(), ()

    width = 1024 // shrink
    kernel = Type((width, 16, width // 16), dtype)
    return loss, ([[kernel] * 3] * 2, Type((8192 // shrink, width), dtype))


def pairwise(shrink, dtype):
    """A learnt kernel between two clouds of points, in float32."""

    def loss(each, parameters, targets):
        def of_points(points):
            features = jnp.tanh((points[:, None] - targets) @ parameters[1])
            return jnp.exp(-jnp.square(features).sum(2)).mean(1)

        return each(of_points, parameters[0]).mean(), ()

    cloud = Type((4096 // min(shrink, 4), 3), "float32")
    return loss, ((cloud, Type((3, 32), "float32")), cloud)


def long_mlp(shrink, dtype):
    """Two gated MLPs on a very long sequence."""

    def mlp(gate, up, down, x):
        return (jax.nn.silu(x @ gate) * (x @ up)) @ down

    def loss(each, layers, x):
        for kernels in layers:
            x += each(functools.partial(mlp, *kernels), x)
        return jnp.square(x.astype(jnp.float32)).mean(), ()

    width = 1024 // shrink
    up, down = Type((width, 4 * width), dtype), Type((4 * width, width), dtype)
    return loss, ([(up, up, down)] * 2, Type((131072 // shrink, width), dtype))


def messages(shrink, dtype):
    """Four rounds of messages along a graph's edges, in float32."""

    def received(nodes, first, second, senders, receivers):
        ends = jnp.concatenate([nodes[senders], nodes[receivers]], 1)
        return jax.ops.segment_sum(jax.nn.silu(ends @ first) @ second, receivers, len(nodes))[None]

    def loss(each, layers, nodes, *edges):
        for kernels in layers:
            nodes += each(functools.partial(received, nodes, *kernels), *edges).sum(0) / 32
        return jnp.square(nodes).mean(), ()

    width, edges = 128 // shrink, Type((2**20 // shrink,), "int32")
    layer = Type((2 * width, width), "float32"), Type((width, width), "float32")
    return loss, ([layer] * 4, Type((32768 // shrink, width), "float32"), edges, edges)


def _mlp(kernels, x):
    for kernel in kernels[:-1]:
        x = jnp.tanh(x @ kernel)
    return x @ kernels[-1]


def _kernels(*widths, dtype):
    return [Type(pair, dtype) for pair in itertools.pairwise(widths)]


def physics(shrink, dtype):
    """A network that should solve Poisson's equation, in float32. Its loss holds a Hessian."""

    def loss(each, kernels, points):
        def error(point):
            laplacian = jnp.trace(jax.hessian(lambda x: _mlp(kernels, x)[0])(point))
            return (laplacian - jnp.sin(point).prod()) ** 2

        return each(jax.vmap(error), points).mean(), ()

    widths = 3, *[256 // shrink] * 4, 1
    return loss, (_kernels(*widths, dtype="float32"), Type((65536 // shrink, 3), "float32"))


def towers(shrink, dtype):
    """Two deep encoders of sequences, whose examples meet only in a contrastive loss."""

    def loss(each, encoders, *batches):
        images, texts = (
            each(lambda x, kernels=kernels: _mlp(kernels, x).mean(1), batch)
            for kernels, batch in zip(encoders, batches, strict=True)
        )
        logits = _logits(images, texts.T)
        return sum(-jnp.diag(jax.nn.log_softmax(logits, axis)).mean() for axis in (0, 1)), ()

    kernels = _kernels(64, *[1024 // shrink] * 8, 256 // shrink, dtype=dtype)
    batch = Type((2048 // shrink, 64, 64), dtype)
    return loss, ([kernels] * 2, batch, batch)


PROGRAMS = {
    each.__name__: each
    for each in (
        smoothed,
        distillation,
        preference,
        contrastive,
        alibi,
        pairwise,
        long_mlp,
        messages,
        physics,
        towers,
    )
}
