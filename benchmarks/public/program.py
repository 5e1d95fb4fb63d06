"""What each model gives the benchmark, and the edits that an expert would make to it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from tests.support.large_arrays import in_chunks

Loss = Callable[..., Array]


@dataclass(frozen=True)
class Program:
    """A loss of the parameters and some data.

    Attributes:
        loss: as the package's users write it.
        by_hand: the same loss with a checkpoint on each block, a chunked head or a nested loop.
        arguments: makes the parameters and the data from a key.
        specs: for a mesh, gives the arguments' partition specs from their types.
    """

    loss: Loss
    by_hand: Loss
    arguments: Callable[[Array], tuple[Any, ...]]
    specs: Callable[..., Any] | None = None


def compute_dtype(small: bool) -> Any:
    """The gradients are checked in float32, where rounding cannot hide a fault."""
    return jnp.float32 if small else jnp.bfloat16


def with_noise(parameters: Any, key: Array) -> Any:
    """Some layers start at zero, which would hide the gradients of all that is before them."""
    return jax.tree.map(lambda each: each + 0.05 * jax.random.normal(key, each.shape), parameters)


@contextlib.contextmanager
def checkpointing(*blocks: type[nn.Module]) -> Iterator[None]:
    """Stands for ``nn.remat`` around these classes in the package's source."""

    def checkpointed(call: Callable[..., Any]) -> Callable[..., Any]:
        return lambda self, *args, **kwargs: nn.remat(lambda m: call(m, *args, **kwargs))(self)

    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(mock.patch.object(block, "__call__", checkpointed(block.__call__)))
        yield


def along_sequence(function: Callable[..., Array], *arrays: Array) -> Array:
    """A loss for each token, in 16 chunks of positions, so that a sharded batch stays in place."""

    def of_chunk(*chunks: Array) -> Array:
        return function(*(chunk.swapaxes(0, 1) for chunk in chunks)).T

    return in_chunks(of_chunk, *(array.swapaxes(0, 1) for array in arrays)).T
