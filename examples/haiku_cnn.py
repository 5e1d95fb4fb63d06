"""One Haiku CNN with two imports: python -m examples.haiku_cnn"""

from typing import Any

import haiku
import jax
import jax.numpy as jnp
import optax
from jax import Array

import jaxops
from examples.common import difference


def measure(hk: Any, relu: Any) -> tuple[int, Any]:
    """The compiled peak of a gradient step, and its gradients."""

    @hk.transform_with_state
    def model(x: Array) -> Array:
        for channels in (32, 64):
            x = hk.BatchNorm(True, True, 0.9)(hk.Conv2D(channels, 3)(x), is_training=True)
            x = hk.MaxPool((2, 2, 1), (2, 2, 1), "VALID")(relu(x))
        return hk.Linear(10)(hk.dropout(hk.next_rng_key(), 0.2, hk.Flatten()(x)))

    def loss(params: Any, state: Any, images: Array) -> Array:
        logits, _ = model.apply(params, state, jax.random.key(2), images)
        labels = jnp.arange(len(images)) % 10
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    images = jax.random.normal(jax.random.key(0), (64, 32, 32, 3))
    arguments = *jax.jit(model.init)(jax.random.key(1), images), images
    step: Any = jax.jit(jax.grad(loss)).lower(*arguments).compile()
    return step.memory_analysis().temp_size_in_bytes, step(*arguments)


if __name__ == "__main__":
    stock_peak, expected = measure(haiku, jax.nn.relu)
    peak, gradients = measure(jaxops.haiku, jaxops.relu)
    print(f"Peak: {stock_peak / 2**20:.0f} MiB with Haiku, {peak / 2**20:.0f} MiB with jaxops")
    print(f"Relative difference in the gradients: {(apart := difference(gradients, expected)):.0e}")
    if not (apart < 1e-2 and peak < stock_peak):
        raise SystemExit("Expected the same gradients in less memory.")
