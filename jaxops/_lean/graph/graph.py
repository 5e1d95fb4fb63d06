"""A program as steps that each make their values once. Nothing here changes after it is made."""

import math
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._base import compat
from jaxops._base.options import Preferences
from jaxops._lean.graph.rules import Kind, Rule
from jaxops._lean.graph.work import Work


class MeshAxis(NamedTuple):
    name: Any
    size: int
    is_assumed: bool = False  # Nothing in the program says what this axis splits.


Layout = tuple[frozenset[MeshAxis], ...]  # Per axis, what splits it. It is empty without a mesh.


@dataclass(frozen=True, eq=False, slots=True, weakref_slot=True, repr=False)
class Value:
    """An array of the program. An input has neither a step nor a constant."""

    aval: Any
    layout: Layout
    size: int  # This counts the elements on all devices.
    bytes: int  # These are on one device, so an array on the host has none.
    step: "Step | None" = None
    constant: Any = None

    @classmethod
    def of(cls, aval: Any, layout: Layout = (), constant: Any = None) -> "Value":
        size = getattr(aval, "size", 0)
        is_on_host = getattr(aval, "memory_space", None) is jax.memory.Space.Host
        whole = size * compat.itemsize(aval.dtype) if size and not is_on_host else 0
        return cls(aval, layout, size, -(-whole // _devices(layout)), None, constant)

    def copy(self, step: "Step | None" = None) -> "Value":
        return Value(self.aval, self.layout, self.size, self.bytes, step)

    @property
    def maker(self) -> "Step":
        """The step of a value that is known to have one."""
        assert self.step is not None
        return self.step

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    @property
    def size_per_device(self) -> int:
        return self.size // _devices(self.layout)

    def has_dtype(self, dtype: Any) -> bool:
        return hasattr(self.aval, "dtype") and jnp.issubdtype(self.aval.dtype, dtype)


def _devices(layout: Layout) -> int:
    return math.prod(axis.size for axes in layout for axis in axes) if layout else 1


class Operation(NamedTuple):
    """What a step does, whatever its operands.

    Attributes:
        signature: operations with an equal one do the same.
        source: the user's lines and named scopes.
        preferences: those of the ``options`` scopes inside the function.
        traffic: the bytes that it moves outside products, by the model in ``work``.
    """

    name: str
    rule: Rule
    kind: Kind
    flops: int = 0
    signature: Hashable = None
    equation: Any = None
    bodies: tuple["Graph", ...] = ()
    source: Any = None
    preferences: Preferences = Preferences()
    traffic: int = 0


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Step:
    """``outputs = operation(*inputs)``. A step of a gradient comes from the step ``origin``."""

    operation: Operation
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    origin: "Step | None" = None

    @classmethod
    def making(
        cls,
        operation: Operation,
        inputs: Sequence[Value],
        like: Iterable[Value],
        origin: "Step | None" = None,
    ) -> "Step":
        """A step with new values for its results, whose types are those of ``like``."""
        step = cls(operation, inputs, (), origin)
        # The step and its results refer to each other, so one side is filled in late.
        object.__setattr__(step, "outputs", tuple([value.copy(step) for value in like]))
        return step

    @property
    def name(self) -> str:
        return self.operation.name

    @property
    def rule(self) -> Rule:
        return self.operation.rule

    @property
    def kind(self) -> Kind:
        return self.operation.kind

    @property
    def flops(self) -> int:
        return self.operation.flops

    @property
    def work(self) -> Work:
        """A solve's FLOPs are those of a product that only its derivative runs."""
        flops = 0 if self.rule.kind is Kind.ROUTINE else self.flops
        return Work(flops, self.operation.traffic)

    @property
    def bodies(self) -> tuple["Graph", ...]:
        return self.operation.bodies

    @property
    def equation(self) -> Any:
        return self.operation.equation

    @property
    def params(self) -> Mapping[str, Any]:
        return self.operation.equation.params

    @property
    def source(self) -> Any:
        """The user's lines and named scopes."""
        is_part = self.origin is not None and self.origin.operation is not self.operation
        caller = self.origin.source if self.origin and is_part else None
        own = self.operation.source or compat.no_source()
        return compat.source_within(own, caller, keeps_lines=False)

    @property
    def is_fusible(self) -> bool:
        return self.operation.kind <= Kind.POINTWISE

    @property
    def has_effects(self) -> bool:
        return self.equation is not None and bool(self.equation.effects)

    @property
    def is_in_our_op(self) -> bool:
        scopes = compat.scopes(self.equation, self.source)
        return any(scope.startswith("jaxops.") for scope in scopes)

    def operands_of(self, body: "Graph") -> Sequence[Value]:
        """A body takes the last operands: those of a branch come after its index."""
        return self.inputs[len(self.inputs) - len(body.inputs) :]


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: Sequence[Value]
    steps: Sequence[Step]
    outputs: Sequence[Value]


def inlined(
    graph: Graph, operands: Sequence[Value], origin: Step | None = None
) -> tuple[list[Step], list[Value]]:
    """New steps that apply ``graph`` to ``operands``, and their results."""
    values, steps = dict(zip(graph.inputs, operands, strict=True)), []
    for step in graph.steps:
        inputs = [values.get(value, value) for value in step.inputs]
        steps.append(new := Step.making(step.operation, inputs, step.outputs, origin))
        values.update(zip(step.outputs, new.outputs, strict=True))
    return steps, [values.get(value, value) for value in graph.outputs]


def pruned(graph: Graph) -> Graph:
    """Without the steps that neither an output nor an effect needs."""
    needed, steps = set(graph.outputs), []
    for step in reversed(graph.steps):
        if not needed.isdisjoint(step.outputs) or step.has_effects:
            needed.update(step.inputs)
            steps.append(step)
    return Graph(graph.inputs, steps[::-1], graph.outputs)


def between(
    steps: Sequence[Step], sources: Container[Value], results: Iterable[Value]
) -> list[Step]:
    """The steps that ``results`` need, if ``sources`` are at hand."""
    needed, found = {value for value in results if value not in sources}, []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(value for value in step.inputs if value not in sources)
            found.append(step)
    return found[::-1]


def operands_from_outside(steps: Sequence[Step]) -> list[Value]:
    """What the steps read and do not make, apart from constants."""
    made = {value for step in steps for value in step.outputs}
    read = dict.fromkeys(value for step in steps for value in step.inputs)
    return [value for value in read if value not in made and value.constant is None]


def readers(steps: Iterable[Step]) -> dict[Value, list[Step]]:
    found: dict[Value, list[Step]] = {}
    for step in steps:
        for value in dict.fromkeys(step.inputs):
            found.setdefault(value, []).append(step)
    return found


def dependents(steps: Iterable[Step], sources: Iterable[Value]) -> set[Value]:
    """``sources``, and all that is computed from them."""
    found = set(sources)
    for step in steps:
        if not found.isdisjoint(step.inputs):
            found.update(step.outputs)
    return found


def made_by(value: Value, *names: str) -> Step | None:
    """The step that makes ``value``, if it has one of these names."""
    return value.step if value.step is not None and value.step.name in names else None


def is_exact_test(step: Step) -> bool:
    """Whether rounding could overturn a step, as in finding which input is the maximum.

    A repeat may be fused differently, and so round differently, from the value that it meets.
    """
    rule = step.rule
    if not (rule.is_exact or rule.is_ordering) or not step.inputs[0].has_dtype(jnp.inexact):
        return False
    if all(value.step is None for value in step.inputs):  # Nothing rounds an argument anew.
        return False
    return rule.is_exact or all(value.constant is None for value in step.inputs)


def is_ascending(axes: Sequence[int]) -> bool:
    return list(axes) == sorted(axes)


def unbroadcast(value: Value) -> tuple[Value, tuple[int, ...]]:
    """What ``value`` is a broadcast of, and the shape from which that broadcasts."""
    axes, rank = list(range(len(value.shape))), len(value.shape)
    while step := made_by(value, "broadcast_in_dim", "pvary"):
        if not is_ascending(kept := step.params.get("broadcast_dimensions", range(len(axes)))):
            break
        value, axes = step.inputs[0], [axes[axis] for axis in kept]
    sizes = dict(zip(axes, value.shape, strict=True))
    return value, tuple(sizes.get(axis, 1) for axis in range(rank))
