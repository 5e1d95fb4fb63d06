"""Offers the tiled areas of a graph to the search, as options."""

import functools
import graphlib
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from jaxops._base import compat
from jaxops._lean.graph.derivative import Function
from jaxops._lean.graph.graph import Operation, Step
from jaxops._lean.graph.joint import Joint
from jaxops._lean.graph.rules import Kind, Rule
from jaxops._lean.graph.work import Work
from jaxops._lean.options import clamps
from jaxops._lean.plan import Option, Region
from jaxops._lean.tiles.areas import Area, Areas
from jaxops._lean.tiles.axis import best_axis
from jaxops._lean.tiles.derivative import Tiled
from jaxops._lean.tiles.loops import Tiles
from jaxops._lean.tiles.passes import Passes, Tiling
from jaxops._lean.tiles.rewrites import sliced_early, without_transposes
from jaxops._lean.tiles.size import Sized

Chain = list[Area]  # These are ever larger areas around the same products.

NAME = "tiles"
_MOST_WIDE_FAILURES = 3


@dataclass(frozen=True, eq=False, kw_only=True)
class TileOption(Option):
    """``area``, in tiles. ``sized`` may have been found for another area that is just like it."""

    area: Area
    sized: Sized

    @property
    def must_gain(self) -> bool:
        return True

    @property
    def tile_bytes(self) -> float:
        return self.sized.tile_bytes

    @property
    def replaces(self) -> Step:
        return self.area.largest.maker


class Tiler:
    """Combines tiles with the ``others``, which are the graph's other options."""

    def __init__(self, plain: Joint, region: Region, others: Sequence[Option]) -> None:
        self.plain, self._region, self._others = plain, region, others
        self._areas = Areas(plain, self._can_tile, region.target.smallest_tile)
        self._narrow, self._wide = _narrow_and_wide(self._areas)
        self._blockers = self._areas.in_the_way
        self._best: dict[Hashable, Sized | Step | None] = {}  # A model's layers share these.
        self._operation = functools.cache(self._make_operation)

    @property
    def blockers(self) -> tuple[Step, ...]:
        """The steps that keep one of the largest arrays whole."""
        largest = max((v.bytes for s in self.plain.graph.steps for v in s.outputs), default=0)
        least = max(largest / 2, 2 * self._region.target.smallest_tile)
        return tuple(step for step, size in self._blockers.items() if size >= least)

    def _can_tile(self, step: Step) -> bool:
        rule = step.rule
        if step.has_effects or self._region.is_saved_by_policy(step):
            return False
        if rule.is_draw and rule.pinned:
            return step.kind is not Kind.OPAQUE and not rule.pinned(step.equation)
        if step.bodies:
            return rule.is_custom or rule.is_checkpoint or step.name in ("scan", "cond")
        return rule.pinned is not None

    @functools.cached_property
    def around_arrays(self) -> list[Option]:
        """With a loop around each large array."""
        return self.beside(set())

    def beside(self, steps: set[Step]) -> list[Option]:
        """With no tiles around these steps. An op that spends FLOPs has a better reason to, too."""
        ops = (option for option in self._others if option.work and not option.children)
        taken = steps | {step for option in ops for step in option.covers}
        return self._with_the_rest([*self._options(self._narrow, taken, False, 1)], self._others)

    def across_layers(self, fewest_tiles: float) -> list[Option]:
        """With a loop around the whole step, or else around its widest parts.

        It is empty unless one has more than ``fewest_tiles``.
        """
        found = [*self._options(self._wide, set(), True, fewest_tiles)]
        return self._with_the_rest(found, self.around_arrays) if found else []

    def between_kernels(self) -> list[Option]:
        """With a loop around all that lies between two fused kernels, such as attention's.

        Those need all the rows at once. In a long sequence, nothing else then has to be whole.
        """
        ops = (option for option in self._others if option.work and not option.children)
        walls = {step for option in ops for step in option.covers}
        calls = (step for step in self.plain.graph.steps if step.rule.is_custom)
        walls.update(step for step in calls if step.kind >= Kind.PRODUCT and not step.flops)
        if not walls:
            return []
        areas = Areas(self.plain, self._can_tile, self._region.target.smallest_tile, walls)
        chains = sorted(itertools.chain(*_narrow_and_wide(areas)), key=lambda c: -len(c[-1].own))
        found = [*self._options(chains, set(), True, 1)]
        return self._with_the_rest(found, self.around_arrays) if found else []

    def _options(
        self, chains: Sequence[Chain], taken: set[Step], is_wide: bool, fewest_tiles: float
    ) -> Iterator[TileOption]:
        """At most one for each chain, and none that shares a step with another."""
        failures = 0
        for chain in chains:
            if not taken.isdisjoint(chain[0].own):
                continue
            tried = itertools.starmap(self.option, self._ways(chain, taken, is_wide, fewest_tiles))
            if option := next(filter(None, tried), None):
                taken |= option.covers
                yield option
            elif is_wide and (failures := failures + 1) == _MOST_WIDE_FAILURES:
                return

    def _with_the_rest(self, tiled: list[TileOption], others: Sequence[Option]) -> list[Option]:
        covered = {step for option in tiled for step in option.covers}
        options = [*(each for each in others if covered.isdisjoint(each.covers)), *tiled]
        while cyclic := _in_a_cycle(self.plain.graph.steps, options):
            options.remove(cyclic)
        return options

    def _ways(
        self, chain: Chain, taken: set[Step], is_wide: bool, fewest_tiles: float
    ) -> Iterator[tuple[Area, Sized]]:
        """For the largest area, and then the smallest, in case a step on the way has no rule."""
        for area in [chain[-1], chain[0]][: len(chain)]:
            found = [*self._sizes(area, taken, is_wide)]
            enough = [(each, sized) for each, sized in found if sized.count > fewest_tiles]
            if found and not enough:  # A part of the area is hardly worth more tiles than all.
                return
            yield from sorted(enough, key=lambda pair: (pair[1].tiling.flops, pair[1].bytes))

    def _sizes(self, area: Area, taken: set[Step], is_wide: bool) -> Iterator[tuple[Area, Sized]]:
        """With gradients formed in the forward pass. If that repeats work, with two loops too."""
        for each in filter(None, (self._areas.up_to_a_scalar(area), area)):
            # Without a loss, the backward pass must repeat a product.
            is_trained = not self.plain.with_tangents.isdisjoint(each.graph.outputs)
            repeats = each.loss is None and is_trained and _has_large_product(each)
            if not taken.isdisjoint(each.own) or (repeats and not self._region.budget):
                continue
            each = each._replace(graph=without_transposes(each.graph, self._region.target.mesh))
            if sized := self._sized(each, is_wide):
                yield each, sized
                if not sized.tiling.flops:
                    return

    def _sized(self, area: Area, is_wide: bool) -> Sized | None:
        graph = sliced_early(area.graph, area.least, self._region.target.mesh)
        tangents = self.plain.with_tangents
        argnums = tuple(i for i, value in enumerate(graph.inputs) if value in tangents)
        ops = [o for o in self._others if not o.work and not o.children and o.covers <= area.own]
        joint = Joint(graph, argnums, self.plain.derivatives, ops, clamps.comparing_outputs)
        if any(step.has_effects for step in (*joint.forward.steps, *joint.whole_backward.steps)):
            return None  # A custom rule has one, which must happen once and see whole arrays.
        key = joint.fingerprint, area.loss, area.least, is_wide
        if key not in self._best:
            self._best[key] = best_axis(Passes(joint, area.least), area, self._region, is_wide)
        if isinstance(best := self._best[key], Step):
            if not is_wide:
                self._blockers[best.origin or best] = area.largest.bytes
            return None
        return best

    def option(self, area: Area, sized: Sized) -> TileOption | None:
        """Its derivative is traced at once, and layers that are alike share it."""
        tiling = sized.tiling
        operation, function = self._operation(tiling, sized.size)
        source = area.largest.maker.operation.source
        step = Step(operation._replace(source=source), area.graph.inputs, area.graph.outputs)
        try:
            derivative = self.plain.derivatives.of(step, tiling.passes.joint.argnums, function)
            derivative.backward(derivative.differentiable_outputs)
        except refusals():
            return None
        described = NAME, Work(tiling.flops), area.largest.bytes, tiling, area.own
        return TileOption(step, function, *described, area=area, sized=sized)

    def _make_operation(self, tiling: Tiling, size: int) -> tuple[Operation, Function]:
        tiled = Tiled(tiling, Tiles(tiling.length, size, self._region.target.mesh))
        return Operation(NAME, Rule(), Kind.OPAQUE, signature=tiled), tiled.function


def refusals() -> tuple[type[Exception], ...]:
    """JAX may refuse a tile's types on a mesh, and the area then stays as it is."""
    return ValueError, TypeError, NotImplementedError, compat.ShardingTypeError


def _narrow_and_wide(areas: Areas) -> tuple[list[Chain], list[Chain]]:
    """A wide chain has taken in a narrow one and more products, or holds a body.

    Those with more steps come first, and leave nothing for those that they hold.
    """
    narrow: list[Chain] = []
    wide: list[Chain] = []
    by_products: dict[frozenset[Step], Chain] = {}
    in_narrow: set[Step] = set()
    for area in areas:
        products = frozenset(step for step in area.own if step.flops)
        has_bodies = any(step.rule.plans_bodies for step in products)
        # Without products, an area is known by its largest array.
        if (key := products or frozenset([area.largest.maker])) not in by_products:
            is_wide = has_bodies or not in_narrow.isdisjoint(products)
            (wide if is_wide else narrow).append(by_products.setdefault(key, []))
            in_narrow |= products
        by_products[key].append(area)
    for chains in (narrow, wide):
        chains.sort(key=lambda chain: -len(chain[-1].own))
    return narrow, wide


def _has_large_product(area: Area) -> bool:
    return any(s.flops and s.outputs[0].size_per_device >= area.least for s in area.own)


def _in_a_cycle(steps: Sequence[Step], options: Sequence[Option]) -> Option | None:
    """One of some areas that each need a result of the next."""
    tiled = {option.step: option for option in options if isinstance(option, TileOption)}
    if len(tiled) < 2:
        return None
    makers = {value: step for step in (*steps, *tiled) for value in step.outputs}
    needs = {s: [makers[v] for v in s.inputs if v in makers] for s in makers.values()}
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        return min((tiled[s] for s in error.args[1] if s in tiled), key=lambda each: each.gain)
    return None
