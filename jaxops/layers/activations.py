"""The ops whose namesakes Flax exports beside its layers."""

from jaxops.vjp.elementwise.activations import celu, elu, log_sigmoid, selu, sigmoid, softplus, tanh
from jaxops.vjp.elementwise.gated_activations import gelu, hard_silu, silu
from jaxops.vjp.elementwise.piecewise import hard_sigmoid, hard_tanh, leaky_relu, relu, relu6
from jaxops.vjp.softmax import log_softmax, softmax

swish, hard_swish = silu, hard_silu

__all__ = [
    "celu", "elu", "gelu", "hard_sigmoid", "hard_silu", "hard_swish", "hard_tanh", "leaky_relu",
    "log_sigmoid", "log_softmax", "relu", "relu6", "selu", "sigmoid", "silu", "softmax", "softplus",
    "swish", "tanh",
]  # fmt: skip
