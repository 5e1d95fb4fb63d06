"""Feed-forward blocks that save only what enters their activation."""

from typing import Any

from flax import nnx
from jax import Array

from jaxops.layers.mlp import project_down
from jaxops.layers.shell import choose
from jaxops.nnx._layers import value_of
from jaxops.vjp.dense.activation import Activation
from jaxops.vjp.elementwise.gated_activations import gelu, silu


class _Block(nnx.Module):
    _op: str
    _widening: tuple[str, ...]
    _default_activation: Any
    residual = implementation = None

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        *,
        activation: Activation | None = None,
        use_bias: bool = True,
        dtype: Any = None,
        param_dtype: Any = "float32",
        kernel_init: Any = nnx.initializers.lecun_normal(),  # noqa: B008
        bias_init: Any = nnx.initializers.zeros,
        residual: str | None = None,
        implementation: str | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        choose(self, residual, implementation)
        self.activation = type(self)._default_activation if activation is None else activation
        options = {"use_bias": use_bias, "dtype": dtype, "param_dtype": param_dtype}
        options |= {"kernel_init": kernel_init, "bias_init": bias_init, "rngs": rngs}
        for name in self._widening:
            setattr(self, name, nnx.Linear(in_features, hidden_features, **options))
        out_features = in_features if out_features is None else out_features
        self.down = nnx.Linear(hidden_features, out_features, **options)

    def __call__(self, x: Array) -> Array:
        hidden, down = [getattr(self, name)(x) for name in self._widening], self.down
        if type(down) is not nnx.Linear:  # quantised or adapted since, so it must be called
            activated = self.activation(hidden[0])
            return down(activated * hidden[1] if hidden[1:] else activated)
        operands = *hidden, down.kernel[...], value_of(down.bias)
        *hidden, kernel, bias = down.promote_dtype(operands, dtype=down.dtype)
        return project_down(self, hidden, kernel, bias)


class MLP(_Block):
    """``down(activation(up(x)))`` on ``jaxops.activation_linear``, by default with GELU.

    ``up`` and ``down`` are ``nnx.Linear``. ``out_features`` defaults to ``in_features``.
    """

    _op, _widening, _default_activation = "activation_linear", ("up",), gelu


class GatedMLP(_Block):
    """``down(activation(gate(x)) * up(x))`` on ``jaxops.gated_linear``, by default with SiLU.

    ``gate``, ``up`` and ``down`` are ``nnx.Linear``. ``out_features`` defaults to ``in_features``.
    """

    _op, _widening, _default_activation = "gated_linear", ("gate", "up"), silu
