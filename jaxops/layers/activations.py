"""The ops whose namesakes Flax exports beside its layers."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax.numpy as jnp

from jaxops._base.options import preferences
from jaxops._dispatch.devices import target_device
from jaxops.layers.shell import CHOICES
from jaxops.vjp.core.record import OPS, carry

_OPS = (
    "celu", "elu", "gelu", "hard_sigmoid", "hard_silu", "hard_tanh", "leaky_relu", "log_sigmoid",
    "log_softmax", "relu", "relu6", "selu", "sigmoid", "silu", "softmax", "softplus", "tanh",
)  # fmt: skip
_ALIASES = {"swish": "silu", "hard_swish": "hard_silu"}
ACTIVATIONS = (*_OPS, *_ALIASES)
# ReLU6 follows a batch norm in practice. On a GPU, XLA makes its input again from what the norm
# saves, so a mask would only add to the peak.
_GPU_RESIDUALS = {"relu6": "input"}


def activations(stock: ModuleType, package: str) -> dict[str, Callable[..., Any]]:
    """The activations of ``package``. The ops are real, so complex input goes to ``stock``."""
    found = {name: _activation(name, getattr(stock, name), package) for name in _OPS}
    return found | {alias: found[name] for alias, name in _ALIASES.items()}


def _activation(name: str, stock: Callable[..., Any], package: str) -> Callable[..., Any]:
    op = OPS[name]

    @functools.wraps(op.function)
    def activation(*args: Any, **kwargs: Any) -> Any:
        if any(map(_is_complex, (*args, *kwargs.values()))):
            return stock(*args, **{n: value for n, value in kwargs.items() if n not in CHOICES})
        is_open = kwargs.get("residual") is None and preferences().residual not in op.residuals
        if name in _GPU_RESIDUALS and is_open and target_device([]).is_gpu:
            kwargs["residual"] = _GPU_RESIDUALS[name]
        return op.function(*args, **kwargs)

    activation.__module__ = package
    carry(activation, op)
    return activation


def _is_complex(value: Any) -> bool:
    return isinstance(value, complex) or (
        hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.complexfloating)
    )
