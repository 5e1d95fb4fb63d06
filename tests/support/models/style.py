"""How a model is built, and its training step."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import flax.linen
import jax
import jax.numpy as jnp
from jax import Array

import jaxops


@dataclass(frozen=True)
class Style:
    """What differs between contenders.

    Attributes:
        nn: ``flax.linen`` or ``jaxops.linen``.
        policy: if set, each block is checkpointed with it.
        fused_attention: what stands for a fused causal attention of ``(query, key, value)``.
        recompute: if set, the loss goes through ``jaxops.lean`` with it.
        memory: likewise.
        fused_head: whether a language model ends in ``jaxops.linear_cross_entropy``.
    """

    nn: Any = flax.linen
    policy: Any = None
    dtype: Any = jnp.bfloat16
    fused_attention: Callable[..., Array] | None = None
    recompute: float | None = None
    memory: float | None = None
    fused_head: bool = False

    def block(self, module: type, in_scan: bool = False) -> Any:
        if self.policy is None:
            return module
        lifted = self.nn.remat(module, policy=self.policy, prevent_cse=not in_scan)
        lifted.__name__ = module.__name__  # So all contenders share parameters and dropout masks.
        return lifted


@dataclass(frozen=True)
class Model:
    """``module(style)`` maps inputs and targets of these shapes and dtypes to a loss."""

    module: Callable[[Style], flax.linen.Module]
    inputs: tuple[tuple[int, ...], str]
    targets: tuple[tuple[int, ...], str]

    def batch(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return jax.ShapeDtypeStruct(*self.inputs), jax.ShapeDtypeStruct(*self.targets)

    def init(self, style: Style, key: Array, *batch: Array) -> tuple[Any, Any]:
        """The parameters, and the other variables."""
        variables = dict(self.module(style).init(key, *batch))
        return variables.pop("params"), variables

    def argument_types(self, style: Style) -> tuple[Any, ...]:
        key = jax.ShapeDtypeStruct((2,), jnp.uint32)
        variables = jax.eval_shape(lambda *args: self.init(style, *args), key, *self.batch())
        return *variables, key, *self.batch()

    def loss(self, style: Style) -> Callable[..., Any]:
        """From parameters, state, a key and a batch to the loss and the next state."""
        module = self.module(style)

        def loss(parameters: Any, state: Any, key: Array, *batch: Array) -> Any:
            variables = {"params": parameters, **state}
            return module.apply(variables, *batch, rngs={"dropout": key}, mutable=list(state))

        return loss

    def step(self, style: Style) -> Callable[..., Any]:
        """It gives the gradients too."""
        loss = self.loss(style)
        if style.recompute is None and style.memory is None:
            return jax.value_and_grad(loss, has_aux=True)
        lean = jaxops.lean(loss, recompute=style.recompute, memory=style.memory)
        return jax.value_and_grad(lean, has_aux=True)


def classification_loss(logits: Array, labels: Array) -> Array:
    """As Optax writes it, on float32 logits."""
    logits = logits.astype(jnp.float32)
    picked = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return jnp.mean(jax.nn.logsumexp(logits, -1) - picked)
