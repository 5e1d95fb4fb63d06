"""Models written once against a set of ops, so that only the ops differ between contenders."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxops
from jaxops.vjp.core.record import OPS

STOCK = SimpleNamespace(**{name: op.stock for name, op in OPS.items()})

Block = Callable[[Array, Any], Array]


def energy(x: Array) -> Array:
    return jnp.mean(jnp.square(x.astype(jnp.float32)))


@dataclass(frozen=True)
class Style:
    """How a model is built."""

    ops: Any = jaxops
    policy: Any = None  # if set, each block is under jax.checkpoint with this policy
    scan: bool = False
    energy: Callable[[Any], Any] = energy  # turns the last activations into a loss

    def wrap(self, block: Block) -> Block:
        if self.policy is None:
            return block
        return jax.checkpoint(block, policy=self.policy, prevent_cse=not self.scan)

    def stack(self, block: Block, x: Array, layers: list[Any]) -> Array:
        block = self.wrap(block)
        if self.scan:
            return lax.scan(lambda x, layer: (block(x, layer), None), x, layers[0])[0]
        return functools.reduce(block, layers, x)


@dataclass(frozen=True)
class Workload:
    """``loss(style, parameters, inputs)``, and the shapes of its arguments."""

    loss: Callable[[Style, Any, Any], Array]
    layers: list[Any]  # one pytree of shapes per block
    inputs: Any  # a shape is a tuple for a float array, and otherwise a ShapeDtypeStruct
    repeats: bool = False  # the blocks are alike, so they can be scanned

    def arguments(self, style: Style, dtype: Any) -> tuple[Any, Any]:
        def types(shapes: Any, leading: tuple[int, ...] = ()) -> Any:
            def leaf_type(leaf: Any) -> jax.ShapeDtypeStruct:
                typed = jax.ShapeDtypeStruct(leaf, dtype) if type(leaf) is tuple else leaf
                return typed.update(shape=(*leading, *typed.shape))

            return jax.tree.map(leaf_type, shapes, is_leaf=lambda leaf: type(leaf) is tuple)

        stacked = [types(self.layers[0], (len(self.layers),))]
        return stacked if style.scan else types(self.layers), types(self.inputs)

    def step(self, style: Style) -> Callable[..., Any]:
        return jax.value_and_grad(functools.partial(self.loss, style), allow_int=True)


def conv_shapes(size: int, channels: int, features: int) -> dict[str, tuple[int, ...]]:
    return {"kernel": (size, size, channels, features), "bias": (features,)}


def conv_stages(inputs: tuple[int, ...], stages: list[list[int]]) -> Workload:
    """Stages of 3×3 convolutions with ReLU, each ending in a 2×2 pool."""

    def loss(style: Style, layers: Any, x: Array) -> Array:
        def stage(x: Array, convs: Any) -> Array:
            for conv in convs:
                x = style.ops.relu(style.ops.conv(x, **conv, padding="SAME"))
            return style.ops.max_pool(x, (2, 2), (2, 2))

        return style.energy(style.stack(stage, x, layers))

    widths = itertools.pairwise([inputs[-1], *itertools.chain(*stages)])
    return Workload(loss, [[conv_shapes(3, *next(widths)) for _ in s] for s in stages], inputs)


def resnet_stem(batch: int = 32) -> Workload:
    def loss(style: Style, layers: Any, x: Array) -> Array:
        ops = style.ops

        def stem(x: Array, conv: Any) -> Array:
            x = ops.relu(ops.conv(x, **conv, strides=2, padding="SAME"))
            return ops.max_pool(x, (3, 3), (2, 2), "SAME")

        def block(x: Array, convs: Any) -> Array:
            hidden = ops.relu(ops.conv(x, **convs[0], padding="SAME"))
            return ops.relu(x + ops.conv(hidden, **convs[1], padding="SAME"))

        return style.energy(style.stack(block, style.wrap(stem)(x, layers[0]), layers[1:]))

    layers = [conv_shapes(7, 3, 64), *[[conv_shapes(3, 64, 64)] * 2] * 2]
    return Workload(loss, layers, (batch, 224, 224, 3))


def pooled_blocks(
    inputs: tuple[int, ...] = (32, 32, 32, 64),
    depth: int = 6,
    convolution: Callable[[Any], Any] = lambda ops: functools.partial(ops.conv, padding="SAME"),
) -> Workload:
    """Two convolutions with ReLU and a pool, reshaped so that the block can repeat."""

    def loss(style: Style, layers: Any, x: Array) -> Array:
        def block(x: Array, convs: Any) -> Array:
            for conv in convs:
                x = style.ops.relu(convolution(style.ops)(x, **conv))
            return style.ops.max_pool(x, (2, 2), (2, 2)).reshape(inputs)

        return style.energy(style.stack(block, x, layers))

    width = inputs[-1]
    convs = [conv_shapes(3, width, width), conv_shapes(3, width, 4 * width)]
    return Workload(loss, [convs] * depth, inputs, repeats=True)
