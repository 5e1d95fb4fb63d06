"""The record that declares an op, and the registry of the library's ops."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from jaxops._base.options import check_choice
from jaxops._base.public import public
from jaxops._dispatch.choice import GpuKernels


class Saved(NamedTuple):
    """The forward result, and by name what the backward rule will be given."""

    out: Any
    reused: Mapping[str, Any]  # These exist anyway: operands, numbers and None too, or the output.
    created: Mapping[str, Any] = {}  # These arrays are made only for the backward pass.


@dataclass(frozen=True)
class Residual:
    """One choice of what to save, and the gradients that follow from it.

    Attributes:
        save: ``save(call, **operands, **settings)``, the forward rule.
        backward: ``backward(call, g, **saved, **settings)``, which returns gradients by operand.
        recomputes: the backward rule repeats forward work, so a barrier must stop XLA from
            keeping the first result instead.
        output_barrier: a barrier must stop XLA from keeping the input to recompute the output.
        barriers_on_gpu: whether a GPU needs any barrier. There XLA repeats cheap elementwise
            work of its own accord, and a barrier costs a pass, as it ends a fusion.
        error_bounds: the absolute error of an approximate slope, by dtype.
    """

    save: Callable[..., Saved]
    backward: Callable[..., Mapping[str, Any]]
    recomputes: bool = False
    output_barrier: bool = False
    barriers_on_gpu: bool = True
    error_bounds: Mapping[str, float] = field(default_factory=dict)

    @property
    def exact(self) -> bool:
        return not self.error_bounds


@dataclass(frozen=True)
class Draw:
    """A random argument. The axes "batch" and "features" take their size from the test."""

    shape: tuple[int | str, ...] = ("batch", "features")
    low: float = -4.0
    high: float = 4.0
    kind: str = "float"  # It may also be "bool", "int" or "key".
    nans: float = 0.0  # This share of the elements is NaN.


Sample = Mapping[str, Any]


class Math(NamedTuple):
    """An op as the reference shows it: statements in NumPy's words, with ``g`` the cotangent."""

    formula: str
    derivative: str


@dataclass(frozen=True, eq=False)
class Op:
    """Everything about an op: the custom VJP, the tests and the reference table derive from it.

    Attributes:
        function: the public function, which names the op and carries this record.
        forward: ``forward(**operands, **settings)``, the value.
        residuals: what it can save, the default first.
        check: takes what ``forward`` takes, and raises on bad operands, once per trace.
        cpu_residual: the default on a CPU, if the first is slower there than JAX's own rule.
        autodiff_forward: stands in for a ``forward`` that JAX would differentiate badly.
        optional: the operands that may be None.
        gpu_kernels: None if the op has none.
        has_cudnn: it also takes ``implementation="cudnn"``.
        straight_through: the gradient is not the derivative of the value.
        samples: arguments of the public function, which together reach every branch.
        tuning_sample: the arguments on which its kernels are timed, if not the first sample.
        stock: the same function in stock JAX, with the public function's signature.
    """

    function: Callable[..., Any]
    forward: Callable[..., Any]
    residuals: Mapping[str, Residual]
    check: Callable[..., None]
    cpu_residual: str | None = None
    autodiff_forward: Callable[..., Any] | None = None
    optional: tuple[str, ...] = ()
    gpu_kernels: GpuKernels | None = None
    has_cudnn: bool = False
    straight_through: bool = False
    samples: Sequence[Sample] = ({"x": Draw()},)
    tuning_sample: Sample | None = None
    stock: Callable[..., Any] = field(kw_only=True)
    math: Math = field(kw_only=True)

    def __post_init__(self) -> None:
        carry(self.function, self)

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def implementations(self) -> tuple[str, ...]:
        if self.has_cudnn:
            return "xla", "cudnn", "autodiff"
        if self.gpu_kernels is None:
            return "xla", "autodiff"
        if self.gpu_kernels.has_triton:
            return "xla", "pallas", "interpret", "triton", "autodiff"
        return "xla", "pallas", "interpret", "autodiff"

    def check_choices(self, residual: str | None, implementation: str | None) -> None:
        if residual is not None:
            check_choice(self.name, "residual", residual, (*self.residuals, None))
        if implementation is not None:
            check_choice(self.name, "implementation", implementation, (*self.implementations, None))


def carry(function: Any, op: Op) -> None:
    """Mark ``function`` as computing just what ``op`` computes."""
    function._jaxops_op = function, op


def op_of(function: Any) -> Op | None:
    """The op that ``function`` carries. A wrapper that copied its attributes carries none."""
    match getattr(function, "_jaxops_op", None):
        case (carrier, Op() as op) if carrier is function:
            return op
    return None


OPS: dict[str, Op] = {}
_Op = TypeVar("_Op", bound=Op)


def register(op: _Op) -> _Op:
    """Add one of the library's own ops."""
    public(op.function)
    OPS[op.name] = op
    return op
