"""One op at one size, compiled for a GPU."""

import functools
import math
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

import jaxops
from jaxops._base import compat
from jaxops._dispatch.devices import available_kernel
from jaxops._report.compiler import devices, lower_for
from jaxops.vjp.core.record import OPS
from tests.support.traffic import MachineCode, Traffic, machine_code, traffic


@dataclass(frozen=True)
class Case:
    op: str
    shape: tuple[int, ...]
    arguments: dict[str, Any] = field(default_factory=dict)
    dtype: Any = jnp.bfloat16
    per_channel: bool = False

    def __str__(self) -> str:
        return f"{self.op} {'×'.join(map(str, self.shape))}" + ", per channel" * self.per_channel

    def types(self) -> list[jax.ShapeDtypeStruct]:
        """The floating arguments, then the labels if there are any."""
        others = {
            "layer_norm": [self.shape[-1:]] * 2,
            "rms_norm": [self.shape[-1:]],
            "gated": [self.shape],
            "lsq_quantize": [self.shape[-1:] if self.per_channel else ()],
        }.get(self.op, [])
        labels = [jax.ShapeDtypeStruct(self.shape[:-1], jnp.int32)] * (self.op == "cross_entropy")
        return [jax.ShapeDtypeStruct(shape, self.dtype) for shape in (self.shape, *others)] + labels

    def function(self, contender: str) -> Callable[..., Any]:
        if contender == "stock":
            return functools.partial(OPS[self.op].stock, **self.arguments)
        implementation = None if contender == "default" else contender
        return functools.partial(
            getattr(jaxops, self.op), **self.arguments, implementation=implementation
        )

    def forward(self, contender: str) -> Callable[..., Any]:
        count = sum(jnp.issubdtype(t.dtype, jnp.floating) for t in self.types())
        function = self.function(contender)
        return lambda *args: jax.vjp(
            lambda *floats: function(*floats, *args[count:]), *args[:count]
        )

    def step(self, contender: str) -> Callable[..., Any]:
        def forward_and_backward(g: Any, *args: Any) -> Any:
            out, pullback = self.forward(contender)(*args)
            return out, pullback(g)

        return forward_and_backward

    def cotangent(self) -> jax.ShapeDtypeStruct:
        return jax.eval_shape(self.function("xla"), *self.types())

    def floors(self) -> tuple[int, int]:
        """The least bytes for a backward pass from our residual, and for both passes apart."""
        out, pullback = jax.eval_shape(self.forward("xla"), *self.types())
        inputs, saved = _size(self.types()), _size(pullback)
        made = _size([s for s in jax.tree.leaves(pullback) if s.dtype == jnp.uint8])
        backward = saved + _size(out) + inputs
        return backward, inputs + _size(out) + made + backward


def _size(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def compiled(function: Callable[..., Any], *types: Any) -> tuple[Traffic, MachineCode | None]:
    """Compile for the present GPU, or else for an H100."""
    compat.mosaic()  # its import sets a variable that restoring the environment would drop
    with tempfile.TemporaryDirectory() as dump:
        flags = {"TO": dump, "PTXAS": "1", "SASS": "1"}
        with mock.patch.dict(os.environ, {f"MOSAIC_GPU_DUMP_{k}": v for k, v in flags.items()}):
            if available_kernel() == "pallas":
                program = jax.jit(function).lower(*types).compile()
            else:
                program = lower_for("h100", function, *types).compile()
        return traffic(program.as_text() or ""), machine_code(Path(dump))


def backward_alone(case: Case, contender: str) -> tuple[Traffic, MachineCode | None]:
    with jax.default_device(_device()):
        out, pullback = jax.eval_shape(case.forward(contender), *case.types())
    return compiled(lambda pullback, g: pullback(g), pullback, out)


def both_passes(case: Case, contender: str) -> tuple[Traffic, MachineCode | None]:
    out = jax.eval_shape(case.function(contender), *case.types())
    return compiled(case.step(contender), out, *case.types())


def _device() -> Any:
    return jax.devices()[0] if available_kernel() == "pallas" else devices("h100")[0]
