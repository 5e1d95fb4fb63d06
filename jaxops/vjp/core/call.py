"""What an op's rules are told about the call that they differentiate."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array

from jaxops._base.dtypes import compute_dtype
from jaxops._dispatch.choice import Request
from jaxops._dispatch.run import run
from jaxops._formula.fusion import Runner
from jaxops.vjp.core.batch_sum import BatchSum


@dataclass(frozen=True, eq=False)
class Call:
    request: Request
    constants: Mapping[str, float]  # These operands are Python numbers, and cost no residual.
    types: Mapping[str, Any]  # This has the abstract value of each array operand.
    wanted: tuple[str, ...]  # These operands are being differentiated.
    shared: frozenset[str] = frozenset()  # A vmap gives all of its examples the same one of these.

    @property
    def run_forward(self) -> Runner:
        return functools.partial(run, self.request, "forward")

    @property
    def run_backward(self) -> Runner:
        return functools.partial(run, self.request, "backward")

    def gradient_types(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Of each wanted gradient. One that is still to be summed over examples stays wide."""
        types = {name: self.types[name] for name in self.wanted}
        return {
            name: jax.ShapeDtypeStruct(
                t.shape, compute_dtype(t.dtype) if name in self.shared else t.dtype
            )
            for name, t in types.items()
        }

    def spec(self, name: str) -> jax.P:
        """The Explicit sharding of an operand, and so of its gradient."""
        return self.types[name].sharding.spec

    def sum_over_batch(
        self, name: str, gradient: Callable[..., Array], *arrays: Array
    ) -> Array | BatchSum:
        """``gradient(*arrays)``, the gradient of ``name``, which sums over any leading axes.

        A weight's gradient goes through here, so that ``grad`` of ``vmap`` makes one for the
        whole batch and not one per example.
        """
        return BatchSum(arrays, gradient) if name in self.shared else gradient(*arrays)
