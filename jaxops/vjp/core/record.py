"""The record that declares an op, and what its rules are told about one call."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxops._base.options import check_choice
from jaxops._dispatch import choice as policy
from jaxops._dispatch.run import Request, run
from jaxops._formula.fusion import Backend, Fusion, Values, evaluate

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
        *,
        stage: str = "backward",
        **structure: Any,
    ) -> dict[str, Array]:
        """Run ``formula`` in XLA or in a kernel. The outputs default to the wanted gradients.

        ``structure`` holds further fields of the ``Fusion``.
        """
        outputs = self.like(*self.wanted) if outputs is None else outputs
        fusion = bind(formula, self.settings, self.constants, outputs, **structure)
        shape = fusion.shape(arrays)
        suits = policy.suits(self.request.op, stage, fusion, shape)
        hidden = self.request.implementation == "interpret" and not policy.interpret_forward.value
        if stage == "forward" and (hidden or not suits or self.request.implementation == "triton"):
            return evaluate(fusion, arrays)
        return run(fusion, arrays, self.request, suits and math.prod(shape) >= policy.MIN_ELEMENTS)


def bind(
    formula: Callable[[Values], Mapping[str, Array]],
    settings: Values,
    constants: Values,
    outputs: Values,
    **structure: Any,
) -> Fusion:
    def with_settings(backend: Backend, values: Values) -> Mapping[str, Array]:
        return formula({**settings, **values, "backend": backend})

    return Fusion(with_settings, outputs, constants=constants, **structure)


def fuse_forward(
    call: Call | None,
    formula: Callable[[Values], Mapping[str, Array]],
    values: Values,
    arrays: Values,
    outputs: Values,
    **structure: Any,
) -> dict[str, Array]:
    """A forward pass. Only a differentiated one, which has a ``call``, may run in a kernel."""
    if call is not None:
        return call.fuse(formula, arrays, outputs, stage="forward", **structure)
    static = {name: value for name, value in values.items() if name not in arrays}
    return evaluate(bind(formula, static, {}, outputs, **structure), arrays)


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
    cheap_on_gpu: bool = False  # there XLA repeats that work of its own accord
    pins_output: bool = False  # or XLA keeps the input too, to make the output again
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


class Math(NamedTuple):
    """An op as the reference shows it: statements in NumPy's words, with ``g`` the cotangent."""

    formula: str
    derivative: str


@dataclass(frozen=True, eq=False)
class Op:
    """Everything about an op: the custom VJP, the tests and the reference table derive from it."""

    name: str
    forward: Callable[[Values], Any]  # the plain definition, from the operands and settings
    residuals: Mapping[str, Residual]  # the default first
    check: Callable[[Values], None]  # raises on bad operands, once per trace
    stock: Formula  # the same function in stock JAX, with the public function's signature
    samples: Sequence[Values] = field(default=({"x": Draw()},))  # arguments of the public function
    math: Math = field(kw_only=True)
    optional: tuple[str, ...] = ()  # the operands that may be None
    has_kernel: bool = True
    tuned: Callable[[Values], Any] | None = None  # a faster forward, not meant for JAX's autodiff
    straight_through: bool = False  # the gradient is not the derivative of the value

    @property
    def implementations(self) -> tuple[str, ...]:
        triton = self.name in policy.TRITON and OPS.get(self.name) is self
        kernels = ("pallas", "interpret") if self.has_kernel else ()
        return ("xla", *kernels, *["triton"] * triton, "autodiff")

    def check_choices(self, residual: str | None, implementation: str | None) -> None:
        if residual is not None:
            check_choice(self.name, "residual", residual, (*self.residuals, None))
        if implementation is not None:
            check_choice(self.name, "implementation", implementation, (*self.implementations, None))


OPS: dict[str, Op] = {}


def register(op: Op) -> Op:
    OPS[op.name] = op
    return op
