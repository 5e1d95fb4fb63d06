"""Feed-forward blocks that save only what enters their activation."""

from typing import Any

import haiku as hk
from jax import Array

from jaxops.haiku._base import Chooses, linear_parameters
from jaxops.layers.mlp import project_down
from jaxops.vjp.dense.activation import Activation
from jaxops.vjp.elementwise.gated_activations import gelu, silu


class _LinearParameters(hk.Linear):
    def __call__(self, inputs: Array, *, precision: Any = None) -> Any:
        return linear_parameters(self, inputs)


class _Block(Chooses):
    _widening: tuple[str, ...]
    _default_activation: Any

    def __init__(
        self,
        hidden_size: int,
        output_size: int | None = None,
        *,
        activation: Activation | None = None,
        with_bias: bool = True,
        w_init: Any = None,
        b_init: Any = None,
        residual: str | None = None,
        implementation: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name, residual=residual, implementation=implementation)
        self.hidden_size, self.output_size = hidden_size, output_size
        self.activation = type(self)._default_activation if activation is None else activation
        self._options: Any = {"with_bias": with_bias, "w_init": w_init, "b_init": b_init}

    def __call__(self, x: Array) -> Array:
        hidden = [hk.Linear(self.hidden_size, name=n, **self._options)(x) for n in self._widening]
        size = x.shape[-1] if self.output_size is None else self.output_size
        down = _LinearParameters(size, name="down", **self._options)
        return project_down(self, hidden, *down(hidden[0]))


class MLP(_Block):
    """``down(activation(up(x)))`` on ``jaxops.activation_linear``, by default with GELU.

    ``up`` and ``down`` have the parameters of ``hk.Linear``. ``output_size`` defaults to the
    input's. This is a transformer's block, and no stand-in for ``hk.nets.MLP``.
    """

    _op, _widening = "activation_linear", ("up",)
    _default_activation = staticmethod(gelu)


class GatedMLP(_Block):
    """``down(activation(gate(x)) * up(x))`` on ``jaxops.gated_linear``, by default with SiLU."""

    _op, _widening = "gated_linear", ("gate", "up")
    _default_activation = staticmethod(silu)
