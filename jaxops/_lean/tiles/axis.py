"""Chooses the axis along which an area is tiled."""

from jaxops._lean.cost.target import Target
from jaxops._lean.graph.graph import Graph, Step, Value
from jaxops._lean.plan import Region
from jaxops._lean.tiles import linear
from jaxops._lean.tiles.areas import Area
from jaxops._lean.tiles.mesh import communicates_twice, is_assumed
from jaxops._lean.tiles.passes import Passes, Tiling
from jaxops._lean.tiles.size import Sized, smallest_efficient
from jaxops._lean.tiles.spread import BlockedError
from jaxops._lean.tiles.ways import shards

_MOST_AXES = 6
_MOST_PRODUCTS_IN_MANY_LOOPS = 2
_ABOUT_AS_MUCH = 3  # An axis that needs less work may need so many times the memory.


def best_axis(passes: Passes, area: Area, region: Region, is_wide: bool) -> Sized | Step | None:
    """The one with least work. If no axis passes through the area, this is a step in the way."""
    if area.loss is not None and not _can_form_gradients_early(passes, area, region):
        return None
    if not region.target.convolves_fast_in_loops and _convolves(area.graph):
        return None
    found, blockers, seeds = [], [], _seeds(passes)
    for seed, axis in seeds:
        try:
            tiling = Tiling(passes, seed, axis, area.loss)
        except BlockedError as error:
            blockers.append(error.step)
            continue
        if not _is_allowed(tiling, area, region, is_wide):
            continue
        sized = smallest_efficient(tiling, region.target, is_wide)
        is_enough = is_wide or area.loss is not None or _beats_its_rival(sized, region.target)
        if sized.count > 1 and is_enough:
            found.append(sized)
            if is_wide:
                break
    if not found:
        return blockers[0] if len(blockers) == len(seeds) > 0 else None
    operands = sum(value.bytes for value in area.graph.inputs)
    least = operands + min(each.bytes for each in found)
    close = (each for each in found if operands + each.bytes <= _ABOUT_AS_MUCH * least)
    return min(close, key=lambda each: (each.tiling.flops, each.bytes))


def _convolves(graph: Graph) -> bool:
    return any(s.rule.is_convolution or any(map(_convolves, s.bodies)) for s in graph.steps)


def _can_form_gradients_early(passes: Passes, area: Area, region: Region) -> bool:
    """A loop around the area would stack them for all its iterations."""
    backward = passes.backward((area.loss,))
    stacked = (region.iterations - 1) * sum(value.bytes for value in backward.outputs)
    return stacked <= area.largest.bytes and linear.scales_with(backward)


def _seeds(passes: Passes) -> list[tuple[Value, int]]:
    """The largest array's axes. Then others of a new length, as they may be flattened in it."""
    found = [(passes.largest, axis) for axis in range(len(passes.largest.shape))]
    lengths = set(passes.largest.shape)
    values = (value for step in passes.forward.steps for value in step.outputs)
    for value in sorted(filter(passes.is_large, values), key=lambda value: -value.size):
        for axis, length in enumerate(value.shape):
            if length not in lengths:
                lengths.add(length)
                found.append((value, axis))
    return [(v, axis) for v, axis in found if v.shape[axis] > shards(v, axis)][:_MOST_AXES]


def _is_allowed(tiling: Tiling, area: Area, region: Region, is_wide: bool) -> bool:
    target = region.target
    # Across many layers or a convolution, more loops mean that examples interact in a batch norm.
    is_deep = is_wide or sum(step.flops > 0 for step in area.own) > _MOST_PRODUCTS_IN_MANY_LOOPS
    is_deep = is_deep or any(step.rule.is_convolution for step in area.own)
    if is_deep and any(len(stages.loops) > 1 for stages in tiling.stages):
        return False
    # XLA may shard many layers' weights in ways that nothing tells, and gather them for each tile.
    automatic = [name for name in target.mesh.auto_axes if target.mesh.shape[name] > 1]
    if is_wide and (len(automatic) > 1 or is_assumed([tiling.passes.largest])):
        return False
    if target.is_partitioned and communicates_twice(tiling.stages):
        return False
    return tiling.flops <= (region.budget.flops if region.budget else 0)


def _beats_its_rival(sized: Sized, target: Target) -> bool:
    """Where both passes have a loop, that is a plain repeat of the products, or else a fusion."""
    factor = target.gain_over_a_repeat if sized.tiling.flops else target.gain_over_a_fusion
    return factor * sized.bytes <= sized.tiled_bytes
