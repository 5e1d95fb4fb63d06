"""``flax.nnx`` with jaxops inside: ``from jaxops import nnx``.

The layers and activations here replace their namesakes, and every other name is Flax's own.
"""

from jaxops._base.extras import import_extra
from jaxops._base.public import adopt
from jaxops.layers.shell import forwarding

__getattr__ = forwarding(__name__, import_extra("flax.nnx", "flax", __name__))

from jaxops.layers.activations import *
from jaxops.layers.lsq import LSQ
from jaxops.nnx._convert import ExportedLayer, calibrate, export, quantize
from jaxops.nnx._layers import BatchNorm, Conv, Dropout, GroupNorm, LayerNorm, RMSNorm, max_pool
from jaxops.nnx._mlp import MLP, GatedMLP
from jaxops.nnx._quantized import QuantizedConv, QuantizedLinear, Quantizer

__all__ = [
    "LSQ", "MLP", "BatchNorm", "Conv", "Dropout", "ExportedLayer", "GatedMLP", "GroupNorm",
    "LayerNorm", "QuantizedConv", "QuantizedLinear", "Quantizer", "RMSNorm", "calibrate", "export",
    "max_pool", "quantize",
]  # fmt: skip

adopt(__name__, __all__)
