"""Drop-in JAX ops that keep less for the backward pass and run it faster."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxops._base.options import options
from jaxops._base.public import install_old_paths
from jaxops.vjp.attention.dot_product_attention import dot_product_attention
from jaxops.vjp.dense.fused import activation_linear, gated, gated_linear
from jaxops.vjp.elementwise.activations import celu, elu, log_sigmoid, selu, sigmoid, softplus, tanh
from jaxops.vjp.elementwise.arithmetic import add, divide, multiply, negative, subtract
from jaxops.vjp.elementwise.custom import elementwise
from jaxops.vjp.elementwise.gated_activations import gelu, hard_silu, mish, silu
from jaxops.vjp.elementwise.masking import dropout, masked_fill, nans_to, value_mask
from jaxops.vjp.elementwise.math import cos, exp, log, power, sin, sqrt, square
from jaxops.vjp.elementwise.piecewise import (
    abs,
    clip,
    hard_sigmoid,
    hard_tanh,
    leaky_relu,
    relu,
    relu6,
)
from jaxops.vjp.elementwise.quantize import lsq_quantize
from jaxops.vjp.loss.cross_entropy import cross_entropy
from jaxops.vjp.loss.linear_cross_entropy import linear_cross_entropy
from jaxops.vjp.norm.norms import batch_norm, group_norm, layer_norm, rms_norm
from jaxops.vjp.softmax import log_softmax, softmax
from jaxops.vjp.spatial.conv import conv
from jaxops.vjp.spatial.pool import max_pool

if TYPE_CHECKING:
    from jaxops import haiku as haiku
    from jaxops import linen as linen
    from jaxops import nnx as nnx
    from jaxops._lean.api import lean
    from jaxops._report.api import compare, report
    from jaxops._report.fit import fit
    from jaxops._report.plan import PlanSummary as PlanSummary
    from jaxops._report.plan import RemainingArrays as RemainingArrays
    from jaxops._report.results import Comparison as Comparison
    from jaxops._report.results import Report as Report
    from jaxops._report.saved import SavedArrays as SavedArrays
    from jaxops.layers.lsq import LSQ as LSQ
    from jaxops.layers.lsq import Integers as Integers

__version__ = "0.2.0"

install_old_paths(__name__)

_IMPORTED_ON_FIRST_USE = {
    "lean": "jaxops._lean.api",
    "compare": "jaxops._report.api",
    "fit": "jaxops._report.fit",
    "report": "jaxops._report.api",
    "Comparison": "jaxops._report.results",
    "Report": "jaxops._report.results",
    "PlanSummary": "jaxops._report.plan",
    "RemainingArrays": "jaxops._report.plan",
    "SavedArrays": "jaxops._report.saved",
    "Integers": "jaxops.layers.lsq",
    "LSQ": "jaxops.layers.lsq",
}


def __getattr__(name: str) -> Any:
    """Import on first use what is optional or slow to import."""
    if name in _IMPORTED_ON_FIRST_USE:
        return getattr(importlib.import_module(_IMPORTED_ON_FIRST_USE[name]), name)
    if name in ("haiku", "linen", "nnx"):
        return importlib.import_module(f"jaxops.{name}")
    raise AttributeError(f"module 'jaxops' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


swish = silu
hard_swish = hard_silu

__all__ = [
    "abs",
    "activation_linear",
    "add",
    "batch_norm",
    "celu",
    "clip",
    "compare",
    "conv",
    "cos",
    "cross_entropy",
    "divide",
    "dot_product_attention",
    "dropout",
    "elementwise",
    "elu",
    "exp",
    "fit",
    "gated",
    "gated_linear",
    "gelu",
    "group_norm",
    "hard_sigmoid",
    "hard_silu",
    "hard_swish",
    "hard_tanh",
    "layer_norm",
    "leaky_relu",
    "lean",
    "linear_cross_entropy",
    "log",
    "log_sigmoid",
    "log_softmax",
    "lsq_quantize",
    "masked_fill",
    "max_pool",
    "mish",
    "multiply",
    "nans_to",
    "negative",
    "options",
    "power",
    "relu",
    "relu6",
    "report",
    "rms_norm",
    "selu",
    "sigmoid",
    "silu",
    "sin",
    "softmax",
    "softplus",
    "sqrt",
    "square",
    "subtract",
    "swish",
    "tanh",
    "value_mask",
]
