"""ResNet-50, MobileNet V2 and the convolutions of VGG-16."""

from collections.abc import Callable, Sequence
from typing import Any

import flax.linen
from jax import Array

from tests.support.models.style import Model, Style, classification_loss

# Each stage has a width, a number of blocks, and the stride of the first.
Stages = Sequence[tuple[int, int, int]]


def _conv_norm(
    style: Style, x: Array, width: int, size: int = 1, stride: int = 1, groups: int = 1
) -> Array:
    options = {"feature_group_count": groups, "use_bias": False, "dtype": style.dtype}
    x = style.nn.Conv(width, (size, size), stride, **options)(x)
    return style.nn.BatchNorm(use_running_average=False, dtype=style.dtype)(x)


class _Block(flax.linen.Module):
    style: Style
    width: int
    stride: int


class Bottleneck(_Block):
    @flax.linen.compact
    def __call__(self, x: Array) -> Array:
        style, relu = self.style, self.style.nn.relu
        y = relu(_conv_norm(style, x, self.width))
        y = relu(_conv_norm(style, y, self.width, 3, self.stride))
        y = _conv_norm(style, y, 4 * self.width)
        if x.shape != y.shape:
            x = _conv_norm(style, x, 4 * self.width, 1, self.stride)
        return relu(x + y)


class InvertedResidual(_Block):
    @flax.linen.compact
    def __call__(self, x: Array) -> Array:
        style, relu6, wide = self.style, self.style.nn.relu6, 6 * x.shape[-1]
        y = relu6(_conv_norm(style, x, wide))
        y = relu6(_conv_norm(style, y, wide, 3, self.stride, groups=wide))
        y = _conv_norm(style, y, self.width)
        return x + y if x.shape == y.shape else y


class VggStage(flax.linen.Module):
    style: Style
    width: int
    count: int

    @flax.linen.compact
    def __call__(self, x: Array) -> Array:
        nn = self.style.nn
        for _ in range(self.count):
            x = nn.relu(nn.Conv(self.width, (3, 3), dtype=self.style.dtype)(x))
        return nn.max_pool(x, (2, 2), (2, 2))


class Classifier(flax.linen.Module):
    style: Style
    features: Callable[[Style, Array], Array]

    @flax.linen.compact
    def __call__(self, images: Array, labels: Array) -> Array:
        pooled = self.features(self.style, images).mean((1, 2))
        return classification_loss(self.style.nn.Dense(1000)(pooled), labels)


def _stages(style: Style, block: Any, stages: Stages, x: Array) -> Array:
    for width, count, stride in stages:
        for index in range(count):
            x = style.block(block)(style, width, 1 if index else stride)(x)
    return x


def _classifier(features: Callable[[Style, Array], Array], batch: int, size: int) -> Model:
    images, labels = ((batch, size, size, 3), "bfloat16"), ((batch,), "int32")
    return Model(lambda style: Classifier(style, features), images, labels)


def resnet50(
    batch: int = 128,
    size: int = 224,
    stages: Stages = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)),
) -> Model:
    def features(style: Style, x: Array) -> Array:
        x = style.nn.relu(_conv_norm(style, x, 64, 7, 2))
        return _stages(style, Bottleneck, stages, style.nn.max_pool(x, (3, 3), (2, 2), "SAME"))

    return _classifier(features, batch, size)


def mobilenet_v2(
    batch: int = 128,
    size: int = 224,
    stages: Stages = ((24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)),
) -> Model:
    def features(style: Style, x: Array) -> Array:
        x = style.nn.relu6(_conv_norm(style, x, 32, 3, 2))
        x = style.nn.relu6(_conv_norm(style, x, 32, 3, groups=32))
        x = _stages(style, InvertedResidual, stages, _conv_norm(style, x, 16))
        return style.nn.relu6(_conv_norm(style, x, 4 * x.shape[-1]))

    return _classifier(features, batch, size)


def vgg16(
    batch: int = 64,
    size: int = 224,
    stages: Sequence[tuple[int, int]] = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)),
) -> Model:
    def features(style: Style, x: Array) -> Array:
        for width, count in stages:
            x = style.block(VggStage)(style, width, count)(x)
        return x

    return _classifier(features, batch, size)
