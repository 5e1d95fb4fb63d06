"""Works out how each value is split among devices, from types, constraints and the mesh.

A type tells of Explicit axes. Of Auto axes only a constraint does, so its layout spreads along the
axis rules, much as in XLA. An Auto axis that no constraint names is assumed to split the batch.
"""

import collections
import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

import jax

from jaxops._base.sharding import axis_names
from jaxops._lean.graph.graph import Graph, Layout, MeshAxis, Step, Value
from jaxops._lean.graph.rules import Kind

Place = tuple[Value, int]  # This is one axis of a value.
_WHOLE: frozenset[MeshAxis] = frozenset()


def mesh_in(graph: Graph) -> Any:
    """The mesh in scope, or else one that a type or a constraint names. It may be empty."""
    current = jax.sharding.get_abstract_mesh()
    if not current.empty:
        return current
    meshes = (value.aval.sharding.mesh for value in _values(graph) if value.shape)
    asked = (sharding.mesh.abstract_mesh for _, sharding in _constraints(graph))
    return next((mesh for each in (meshes, asked) for mesh in each if not mesh.empty), current)


def laid_out(graph: Graph, mesh: Any, given: Mapping[Value, Layout] | None = None) -> Graph:
    """``graph`` with a layout on each value. A part of a program has some that are ``given``."""
    if mesh.size <= 1:
        return graph
    spread = _Spread(mesh)
    for value, sharding in _constraints(graph):
        spread.constrain(value, sharding.spec)
    for value, layout in (given or {}).items():
        for axis, split in enumerate(layout):
            spread.offer((value, axis), frozenset(a for a in split if a.name in mesh.auto_axes))
    if mesh.auto_axes:
        steps = [*_steps(graph)]
        # A product's operands may disagree, so the steps around it have their say first.
        spread.along([same for step in steps if not step.rule.flops for same in _same_axes(step)])
        everything = [same for step in steps for same in _same_axes(step)]
        spread.along(everything)
        if given is None:
            spread.assume_batch(step.outputs[0] for step in steps if step.rule.flops)
            spread.along(everything)
    return _copied(graph, spread)


class _Spread:
    """The Auto axes that are known to split each place."""

    def __init__(self, mesh: Any) -> None:
        self._mesh = mesh
        self._known: dict[Place, frozenset[MeshAxis]] = {}
        self._used: dict[Value, set[MeshAxis]] = collections.defaultdict(set)

    def constrain(self, value: Value, spec: Any) -> None:
        for axis, entry in enumerate([*spec, *[None] * (len(value.shape) - len(spec))]):
            if entry is not jax.P.UNCONSTRAINED:
                self._known[value, axis] = split = self._named(entry, self._mesh.auto_axes)
                self._used[value] |= split

    def offer(self, place: Place, split: frozenset[MeshAxis]) -> bool:
        """Whether an undecided place takes ``split``."""
        value, axis = place
        if place in self._known or not split:
            return False
        manual = value.aval.sharding.mesh.manual_axes
        split = frozenset(each for each in split - self._used[value] if each.name not in manual)
        if not split or not _divides(split, value.shape[axis]):
            return False
        self._known[place] = split
        self._used[value] |= split
        return True

    def along(self, groups: list[list[Place]]) -> None:
        """Spread forwards and backwards, until nothing changes."""
        has_changed = True
        while has_changed:
            has_changed = False
            for group in (*groups, *reversed(groups)):
                if split := next(filter(None, map(self._known.get, group)), None):
                    for place in group:
                        has_changed |= self.offer(place, split)

    def assume_batch(self, products: Iterable[Value]) -> None:
        named = {axis.name for used in self._used.values() for axis in used}
        unnamed = self._named(tuple(set(self._mesh.auto_axes) - named), self._mesh.auto_axes)
        assumed = frozenset(axis._replace(is_assumed=True) for axis in unnamed)
        for value in products:
            before = self._known.get((value, 0), _WHOLE)
            is_kept_whole = (value, 0) in self._known and not before
            if value.shape and not is_kept_whole and _divides(before | assumed, value.shape[0]):
                self._known.pop((value, 0), None)
                self._used[value] -= before
                self.offer((value, 0), before | assumed)

    def layout(self, value: Value) -> Layout:
        spec = [*value.aval.sharding.spec, *[None] * len(value.shape)] if value.shape else []
        return tuple(
            self._named(spec[axis], self._mesh.axis_names) | self._known.get((value, axis), _WHOLE)
            for axis in range(len(value.shape))
        )

    def _named(self, entry: Any, among: tuple[Any, ...]) -> frozenset[MeshAxis]:
        axes = (MeshAxis(n, self._mesh.shape[n]) for n in axis_names([entry]) if n in among)
        return frozenset(axis for axis in axes if axis.size > 1)


def _divides(split: frozenset[MeshAxis], size: int) -> bool:
    return size % math.prod(axis.size for axis in split) == 0


def _steps(graph: Graph) -> Iterator[Step]:
    for step in graph.steps:
        yield step
        for body in step.bodies:
            yield from _steps(body)


def _values(graph: Graph) -> Iterator[Value]:
    yield from graph.inputs
    yield from (value for step in _steps(graph) for value in step.outputs)


def _constraints(graph: Graph) -> Iterator[tuple[Value, jax.NamedSharding]]:
    """Those of ``with_sharding_constraint``, and of a ``jit`` with shardings."""
    for step in _steps(graph):
        if step.rule.is_constraint or step.rule.is_call:
            shardings = step.params.get("out_shardings", [step.params.get("sharding")])
            for value, sharding in zip(step.outputs, shardings, strict=False):
                if isinstance(sharding, jax.NamedSharding):
                    yield value, sharding


def _same_axes(step: Step) -> Iterable[list[Place]]:
    """Each list has places that are one axis, since it passes through ``step``."""
    if not step.bodies and not step.rule.is_barrier:
        return places_by_label(step).values()
    pairs = [*zip(step.inputs, step.outputs, strict=True)] if step.rule.is_barrier else []
    for body in step.bodies:
        pairs += zip(step.operands_of(body), body.inputs, strict=True)
        pairs += zip(step.outputs, body.outputs, strict=True)
    # A loop's stacked array has one more axis in front, and a shard_map's has the mesh's.
    return [
        [(outer, axis + len(outer.shape) - len(inner.shape)), (inner, axis)]
        for outer, inner in pairs
        if len(outer.shape) >= len(inner.shape)
        for axis in range(len(inner.shape))
    ]


def places_by_label(step: Step) -> dict[Hashable, list[Place]]:
    found: dict[Hashable, list[Place]] = collections.defaultdict(list)
    values = *step.inputs, *step.outputs
    for value, labels in zip(values, step.rule.labels(step.equation), strict=True):
        for axis, label in enumerate(labels):
            found[label].append((value, axis))
    return found


def sent_by(step: Step) -> Collection[Value]:
    """The operands that are split along an axis along which the result is not."""
    if step.bodies or step.rule.is_barrier or step.kind >= Kind.ROUTINE:
        return ()
    found = set()
    for places in places_by_label(step).values():
        kept = frozenset().union(
            *(v.layout[a] for v, a in places if v in step.outputs and v.layout)
        )
        found |= {v for v, axis in places if v.layout and v.layout[axis] - kept}
    return found


def as_multiplied(product: Step) -> list[Value]:
    """Its operands and its result, as each device holds them while it runs.

    A mesh axis can split only one of a product's axes, and the largest array decides which. So
    under FSDP a weight is gathered first, and its gradient is whole until it is scattered.
    """
    values = *product.inputs, *product.outputs
    labelled = [*zip(values, product.rule.labels(product.equation), strict=True)]
    decided: dict[MeshAxis, Hashable] = {}
    for value, labels in sorted(labelled, key=lambda pair: pair[0].size):
        for label, split in zip(labels, value.layout, strict=False):
            decided.update(dict.fromkeys(split, label))

    def held(value: Value, labels: Iterable[Hashable]) -> Value:
        pairs = zip(labels, value.layout, strict=False)
        layout = tuple(frozenset(a for a in split if decided[a] == label) for label, split in pairs)
        return value if layout == value.layout else Value.of(value.aval, layout)

    return [held(value, labels) for value, labels in labelled]


def _copied(graph: Graph, spread: _Spread) -> Graph:
    def placed(value: Value) -> Value:
        return Value.of(value.aval, spread.layout(value))

    values, steps = {value: placed(value) for value in graph.inputs}, []
    for step in graph.steps:
        operation = step.operation._replace(bodies=tuple(_copied(b, spread) for b in step.bodies))
        inputs = [values.get(value, value) for value in step.inputs]
        steps.append(new := Step.making(operation, inputs, map(placed, step.outputs)))
        values.update(zip(step.outputs, new.outputs, strict=True))
    inputs, outputs = ([values.get(v, v) for v in side] for side in (graph.inputs, graph.outputs))
    return Graph(inputs, steps, outputs)
