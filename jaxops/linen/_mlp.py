"""Feed-forward blocks that save only what enters their activation."""

from typing import Any

from flax import linen
from jax import Array

from jaxops.layers.mlp import project_down
from jaxops.linen._layers import Chooses, kernel_and_bias
from jaxops.vjp.dense.activation import Activation
from jaxops.vjp.elementwise.gated_activations import gelu, silu


class _DenseParameters(linen.Dense):
    @linen.compact
    def __call__(self, inputs: Array) -> Any:
        return kernel_and_bias(self, (inputs.shape[-1], self.features))


class _Block(linen.Module):
    _widening = ("up",)  # type: tuple[str, ...]

    hidden_features: int
    out_features: int | None = None
    activation: Activation = gelu
    use_bias: bool = True
    dtype: Any = None
    param_dtype: Any = "float32"
    kernel_init: Any = linen.initializers.lecun_normal()
    bias_init: Any = linen.initializers.zeros

    @linen.compact
    def __call__(self, x: Array) -> Array:
        names = ("use_bias", "dtype", "param_dtype", "kernel_init", "bias_init")
        options = {name: getattr(self, name) for name in names}
        hidden = [linen.Dense(self.hidden_features, name=n, **options)(x) for n in self._widening]
        features = x.shape[-1] if self.out_features is None else self.out_features
        down = _DenseParameters(features, name="down", **options)
        operands: Any = down.promote_dtype(*hidden, *down(hidden[0]), dtype=self.dtype)
        return project_down(self, operands[:-2], *operands[-2:])


class MLP(Chooses, _Block):
    """``down(activation(up(x)))`` on ``jaxops.activation_linear``.

    ``up`` and ``down`` have the parameters of ``Dense``. ``out_features`` defaults to the input's.
    """

    _op = "activation_linear"


class GatedMLP(Chooses, _Block):
    """``down(activation(gate(x)) * up(x))`` on ``jaxops.gated_linear``, otherwise as ``MLP``."""

    _op, _widening = "gated_linear", ("gate", "up")
    activation: Activation = silu
