"""A jaxpr as a flat list of steps, which can be rewritten, repeated and run again."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Literal

from jaxops._base import compat
from jaxops._base.options import Preferences, preferences, preferring, recorded_preferences
from jaxops._base.shapes import Shape
from jaxops._lean.primitives import CUSTOM_CALLS, Kind, equation_flops, kind_of

_NO_PREFERENCES = Preferences()


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """An array of the program. An input has neither a step nor a constant."""

    aval: Any
    step: "Step | None" = None
    constant: Any = None
    size: int = field(init=False)
    bytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.size = getattr(self.aval, "size", 0)
        self.bytes = self.size and self.size * compat.itemsize(self.aval.dtype)

    @property
    def maker(self) -> "Step":
        """The step of a value that is known to have one."""
        assert self.step is not None
        return self.step

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())

    def has_dtype(self, dtype: Any) -> bool:
        return hasattr(self.aval, "dtype") and jnp.issubdtype(self.aval.dtype, dtype)


@dataclass(eq=False, slots=True, repr=False)
class Step:
    """``outputs = run(*inputs)``. It may give a value anew, for the steps after it."""

    name: str
    kind: Kind
    run: Callable[..., Sequence[Any]]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    equation: Any = None
    flops: int = 0
    variant: "Step | None" = None  # It takes this step's place if the first operand is repeated.
    preferences: Preferences = _NO_PREFERENCES  # They are of the scopes inside the function.

    def __call__(self, *operands: Any) -> Sequence[Any]:
        """A custom derivative is traced only now, and may call our ops."""
        if self.preferences == _NO_PREFERENCES:
            return self.run(*operands)
        with preferring(self.preferences.within(preferences())):
            return self.run(*operands)

    @property
    def params(self) -> Mapping[str, Any]:
        return self.equation.params

    @property
    def is_fusible(self) -> bool:
        return self.kind <= Kind.POINTWISE

    @property
    def has_effects(self) -> bool:
        return self.equation is not None and bool(self.equation.effects)


@dataclass
class Graph:
    inputs: Sequence[Value]
    steps: list[Step] = field(default_factory=list)
    outputs: Sequence[Value] = ()

    def __call__(self, *arguments: Any) -> list[Any]:
        known = dict(zip(self.inputs, arguments, strict=True))
        for step in self.steps:
            results = step(*(known.get(value, value.constant) for value in step.inputs))
            known.update(zip(step.outputs, results, strict=True))
        return [known.get(value, value.constant) for value in self.outputs]


def from_jaxpr(program: Any, inputs: Sequence[Value] | None = None) -> Graph:
    """The graph of a closed jaxpr, with its plain ``jit`` calls inlined."""
    graph = Graph([Value(aval) for aval in program.in_avals] if inputs is None else inputs)
    outputs = _append(graph.steps, program, graph.inputs, None)
    return pruned(Graph(graph.inputs, graph.steps, outputs))


def _append(steps: list[Step], program: Any, inputs: Sequence[Value], caller: Any) -> list[Value]:
    jaxpr, constants = compat.opened(program)
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, constant in zip(jaxpr.constvars, constants, strict=True):
        values[variable] = Value(variable.aval, constant=constant)

    def read(atom: Any) -> Value:
        is_literal = isinstance(atom, Literal)
        return Value(atom.aval, constant=atom.val) if is_literal else values[atom]

    for equation in jaxpr.eqns:
        operands, source = [*map(read, equation.invars)], compat.source_within(equation, caller)
        if compat.is_plain_jit(equation):
            results = _append(steps, equation.params["jaxpr"], operands, source)
        else:
            results = [Value(variable.aval) for variable in equation.outvars]
            run = functools.partial(compat.bind, equation, source)
            name, flops = equation.primitive.name, equation_flops(equation)
            step = Step(name, kind_of(equation), run, operands, results, equation, flops)
            step.preferences = recorded_preferences(compat.scopes(equation, source))
            steps.append(step)
            for result in results:
                result.step = step
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def inside(value: Value) -> Value:
    """For the result of a call with a custom derivative, the same array inside that call."""
    while (step := value.step) is not None and step.name in CUSTOM_CALLS:
        value = _append([], step.params["call_jaxpr"], step.inputs, None)[step.outputs.index(value)]
    return value


def made_by(value: Value, *names: str) -> Step | None:
    """The step that makes ``value``, if it has one of these names."""
    return value.step if value.step is not None and value.step.name in names else None


def is_ascending(axes: Sequence[int]) -> bool:
    return list(axes) == sorted(axes)


def unbroadcast(value: Value) -> tuple[Value, Shape]:
    """What ``value`` is a broadcast of, and the shape from which that broadcasts."""
    axes, rank = list(range(len(value.shape))), len(value.shape)
    while step := made_by(value, "broadcast_in_dim", "pvary"):
        if not is_ascending(kept := step.params.get("broadcast_dimensions", range(len(axes)))):
            break
        value, axes = step.inputs[0], [axes[axis] for axis in kept]
    sizes = dict(zip(axes, value.shape, strict=True))
    return value, tuple(sizes.get(axis, 1) for axis in range(rank))


def pruned(graph: Graph) -> Graph:
    """Without the steps that neither an output nor an effect needs."""
    needed, steps = set(graph.outputs), []
    for step in reversed(graph.steps):
        if step.has_effects or not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
            steps.append(step)
    return Graph(graph.inputs, steps[::-1], graph.outputs)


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
