"""The record that declares an op, and what its rules are told about one call."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxops._fusion import Backend, Fusion, Values
from jaxops.pallas import Request, run

Formula = Callable[..., Any]


@functools.lru_cache(maxsize=1024)
def reads(formula: Formula) -> tuple[str, ...]:
    """The names of the values that ``formula`` takes."""
    return tuple(inspect.signature(formula).parameters)


def call_by_name(formula: Formula, values: Values) -> Any:
    return formula(**{name: values[name] for name in reads(formula)})


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Call:
    """What is known about one differentiated call while it is traced."""

    request: Request
    settings: Values  # static arguments, and operands that are None
    constants: Mapping[str, float]  # operands given as Python numbers; they cost no residual
    types: Mapping[str, Any]  # the abstract value of each array operand
    wanted: tuple[str, ...]  # the operands being differentiated

    def like(self, *names: str) -> dict[str, jax.ShapeDtypeStruct]:
        return {n: jax.ShapeDtypeStruct(self.types[n].shape, self.types[n].dtype) for n in names}

    def specs(self) -> dict[str, jax.P]:
        """The Explicit sharding of each wanted gradient."""
        return {name: self.types[name].sharding.spec for name in self.wanted}

    def fuse(
        self,
        formula: Callable[[Values], Mapping[str, Array]],
        arrays: Values,
        outputs: Mapping[str, jax.ShapeDtypeStruct] | None = None,
        axes: tuple[int, ...] = (),
        axis_names: tuple[Any, ...] = (),
    ) -> dict[str, Array]:
        """Run ``formula`` in XLA or in a kernel. The outputs default to the wanted gradients."""

        def with_settings(backend: Backend, values: Values) -> Mapping[str, Array]:
            return formula({**self.settings, **values, "backend": backend})

        outputs = self.like(*self.wanted) if outputs is None else outputs
        fusion = Fusion(with_settings, outputs, axes, self.constants, axis_names)
        return run(fusion, arrays, self.request)


class Saved(NamedTuple):
    """The forward result, and the arrays that live until the backward pass."""

    out: Any
    kept: Values  # operands and outputs, which exist anyway
    made: Values  # arrays made only for the backward pass


@dataclass(frozen=True)
class Residual:
    """One choice of what to save, and the gradients that follow from it."""

    save: Callable[[Call, Values], Saved]  # from the operands and settings
    backward: Callable[[Call, Values, Any], Mapping[str, Array]]  # from what was saved, and g
    recomputes: bool = False  # the backward repeats forward work, which XLA would rather keep
    error_bounds: Mapping[str, float] = field(default_factory=dict)  # on the slope, by dtype

    @property
    def exact(self) -> bool:
        return not self.error_bounds


@dataclass(frozen=True)
class Draw:
    """A random argument. The axes "batch" and "features" take their size from the test."""

    shape: tuple[int | str, ...] = ("batch", "features")
    low: float = -4.0
    high: float = 4.0
    kind: str = "float"  # or "bool", "int", "key"


@dataclass(frozen=True, eq=False)
class Op:
    """Everything about an op: the custom VJP, the tests and the reference table derive from it."""

    name: str
    forward: Callable[[Values], Any]  # the plain definition, from the operands and settings
    residuals: Mapping[str, Residual]  # the default first
    check: Callable[[Values], None]  # raises on bad operands, once per trace
    stock: Formula  # the same function in stock JAX, with the public function's signature
    samples: Sequence[Values] = field(default=({"x": Draw()},))  # arguments of the public function
    optional: tuple[str, ...] = ()  # the operands that may be None
    has_kernel: bool = True
    straight_through: bool = False  # the gradient is not the derivative of the value

    @property
    def implementations(self) -> tuple[str, ...]:
        kernels = ("pallas", "interpret") if self.has_kernel else ()
        return ("xla", *kernels, "autodiff")


OPS: dict[str, Op] = {}


def register(op: Op) -> Op:
    OPS[op.name] = op
    return op
