"""Keeps a loop over tiles from sending a weight, or its gradient, once for each tile."""

import collections
import functools
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jaxops._base.sharding import axis_names, explicit_spec
from jaxops._lean.graph.constants import number
from jaxops._lean.graph.graph import Layout, MeshAxis, Step, Value
from jaxops._lean.graph.rules import Total
from jaxops._lean.graph.sharding import sent_by
from jaxops._lean.tiles.spread import parts_of
from jaxops._lean.tiles.stages import Loop, Stages
from jaxops._lean.tiles.steps import run_step
from jaxops._lean.tiles.tile import Tile, as_runs
from jaxops._lean.tiles.ways import Place, Way, Ways, shards


class _Summed(NamedTuple):
    """An axis that a step sums over, and that is sharded."""

    label: Hashable
    split: frozenset[MeshAxis]
    shards: int


def communicates_twice(stages: Sequence[Stages]) -> bool:
    """Whether a second loop would send its rows again. A few numbers for each row do not count."""
    runs = collections.Counter(s for each in stages for loop in each.loops for s in loop.steps)
    for step in (step for step, count in runs.items() if count > 1):
        pairs = zip(step.inputs, stages[0].ways[step].inputs, strict=True)
        for rows in {value for value, part in pairs if part}.intersection(sent_by(step)):
            is_row_total = len(rows.shape) - 1 in step.params.get("axes", ())
            if not is_row_total and not step.rule.is_lookup:
                return True
    return False


def is_assumed(values: Iterable[Value]) -> bool:
    """Whether they may be sharded quite otherwise, as nothing in the program tells."""
    return any(axis.is_assumed for value in values for split in value.layout for axis in split)


def gathered(loop: Loop, ways: Ways, mesh: Any, arrays: dict[Value, Any]) -> dict[Value, Any]:
    """``arrays``, with each weight whole along the mesh axes that split the rows that it meets."""
    found = dict(arrays)
    for step in (step for step in loop.steps if step.rule.flops or step.rule.is_lookup):
        labels = step.rule.labels(step.equation)
        labelled = [*zip(parts_of(step, ways[step]), labels, strict=True)]
        tiled = [(value, each) for (value, part), each in labelled if isinstance(part, Place)]
        for (weight, part), own in labelled[: len(step.inputs)]:
            if part is not None or weight not in arrays or not weight.layout:
                continue
            splits = (pair for v, each in tiled for pair in zip(each, v.layout, strict=False))
            of_rows = {axis for label, split in splits for axis in split if label not in own}
            if not of_rows:
                continue
            # The large array's other axes may be the sharded ones, as under tensor parallelism.
            large, shared = max(tiled, key=lambda pair: pair[0].size)
            free = [
                axis for axis, label in enumerate(own) if label in shared and is_assumed([large])
            ]
            layout = tuple(split - of_rows for split in weight.layout)
            found[weight] = _placed(arrays[weight], layout, mesh, free)
    return found


def _placed(array: Array, layout: Layout, mesh: Any, free: Container[int]) -> Array:
    """XLA chooses the Auto axes of those that are ``free``."""

    def entries(among: Sequence[Any]) -> list[Any]:
        names = ({axis.name for axis in split} for split in layout)
        return [tuple(name for name in among if name in each) or None for each in names]

    if mesh.explicit_axes:
        array = jax.reshard(array, jax.NamedSharding(mesh, jax.P(*entries(mesh.explicit_axes))))
    if not mesh.auto_axes:
        return array
    pairs = enumerate(entries(mesh.auto_axes))
    spec = jax.P(*(jax.P.UNCONSTRAINED if axis in free else entry for axis, entry in pairs))
    return lax.with_sharding_constraint(array, jax.NamedSharding(mesh, spec))


def run_on_mesh(
    mesh: Any, step: Step, way: Way, tile: Tile, operands: Sequence[Any]
) -> Sequence[Any]:
    """As ``run_step``, but a sum across devices keeps each one's term, along new axes in front."""
    if way.outputs != (Total.SUM,) or way.bodies or not (summed := _summed(step, way)):
        return run_step(step, way, tile, operands)
    labels = [[*each] for each in step.rule.labels(step.equation)[: len(operands)]]
    (result,) = step.outputs
    changes = {}
    if step.params.get("out_sharding") is not None:
        names = {axis.name for each in summed for axis in each.split}
        spec = (
            tuple(n for n in axis_names([e]) if n not in names) or None
            for e in explicit_spec(result.aval)
        )
        changes["out_sharding"] = step.params["out_sharding"].update(spec=jax.P(*spec))

    def terms(remaining: Sequence[_Summed], *arrays: Any) -> Any:
        if not remaining:
            return run_step(step, way, tile, arrays, **changes)[0]
        label, _, count = remaining[0]
        positions = [each.index(label) if label in each else None for each in labels]
        pairs = zip(arrays, positions, strict=True)
        grouped = [a if axis is None else as_runs(a, Place(axis, count)) for a, axis in pairs]
        return jax.vmap(functools.partial(terms, remaining[1:]), tuple(positions))(*grouped)

    taken = frozenset().union(*(each.split for each in summed))
    layout = (*(each.split for each in summed), *(split - taken for split in result.layout))
    free = range(len(layout)) if is_assumed(step.inputs) else ()
    return [_placed(terms(summed, *operands), layout, mesh, free)]


def _summed(step: Step, way: Way) -> list[_Summed]:
    """A scatter qualifies only into zeros, as each device would add what it starts from."""
    if step.rule.is_lookup or (step.rule.is_update and number(step.inputs[0]) != 0):
        return []
    *labels, kept = step.rule.labels(step.equation)
    pinned = step.rule.pinned(step.equation) if step.rule.pinned else ()
    found = {
        label: _Summed(label, value.layout[axis], shards(value, axis))
        for value, part, each in zip(step.inputs, way.inputs, labels, strict=True)
        for axis, label in enumerate(each)
        if isinstance(part, Place) and shards(value, axis) > 1 and label not in (*kept, *pinned)
    }
    return [*{each.split: each for each in found.values()}.values()]
