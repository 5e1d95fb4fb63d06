"""Plans start with the smallest efficient tiles. The peak then decides their sizes."""

from collections.abc import Hashable

from jaxops._lean.plan import Option, Plan
from jaxops._lean.search.variant import Variant
from jaxops._lean.tiles.options import TileOption, Tiler


def with_settled_tiles(plan: Plan, tiler: Tiler) -> Plan:
    return _with_smaller_tiles(plan, tiler) or _with_larger_tiles(plan, tiler)


def _at_the_peak(plan: Plan) -> set[Hashable]:
    """The kinds of option that are running then."""
    running = {each.step.origin for each in plan.estimate.alive if each.value is None}
    return {option.alike for option in plan.options if option.step in running}


def _with_options(plan: Plan, options: tuple[Option, ...], tiler: Tiler) -> Plan:
    variant = Variant.of(tiler.plain, options, plan.region)
    return variant.plan(*plan.cut) if plan.cut else variant.unscheduled


def _with_smaller_tiles(plan: Plan, tiler: Tiler) -> Plan | None:
    """Where a tile makes the peak, what is left of the allowance may pay for twice as many.

    A body cannot tell what is left, and a budget has its own search for the size.
    """
    region, target, tight = plan.region, plan.region.target, _at_the_peak(plan)
    if region.budget is None or region.iterations or region.memory is not None:
        return None
    tiled = [o for o in plan.options if isinstance(o, TileOption) and o.alike in tight]
    moved = sum(option.sized.count * option.sized.moved_by_each for option in tiled)
    is_paid_for = moved * target.flops_per_byte <= (region.budget - plan.work).flops
    if not is_paid_for or not any(option.tile_bytes >= plan.peak for option in tiled):
        return None
    halved: dict[Option, Option | None] = {
        option: tiler.option(option.area, option.sized.in_tiles(2 * option.sized.count))
        for option in tiled
    }
    smaller = _with_options(plan, tuple(halved.get(each) or each for each in plan.options), tiler)
    is_worth_it = smaller.expected <= target.worth_smaller_tiles * plan.expected
    return smaller if is_worth_it and smaller.work.is_within(plan.work) else None


def _with_larger_tiles(plan: Plan, tiler: Tiler) -> Plan:
    """They grow while the peak hardly does.

    A loop that runs at another time than the peak may have much room, so that is tried first.
    """
    target, memory, tight = plan.region.target, plan.region.memory, _at_the_peak(plan)
    little = target.spent_on_larger_tiles * plan.peak
    if memory is not None and target.is_gpu:
        # They may use a budget's spare room, even if they turn out twice as large as estimated.
        little = max(little, (memory - plan.ceiling) / 2)

    def grown(option: Option, room: float) -> Option:
        if not isinstance(option, TileOption):
            return option
        sized, room = option.sized, little if option.alike in tight else room
        larger = sized.within(sized.tile_bytes + room)
        return (larger.size > sized.size and tiler.option(option.area, larger)) or option

    tried = {tuple(option.step.operation.signature for option in plan.options)}
    # A step that runs again from its state has another peak than the one that was estimated.
    much = 0 if plan.region.is_offloaded else target.room_beside_the_peak * plan.peak
    for room in (max(much, little), little):
        options = tuple(grown(option, room) for option in plan.options)
        if (key := tuple(option.step.operation.signature for option in options)) in tried:
            continue
        tried.add(key)
        larger = _with_options(plan, options, tiler)
        fits = memory is None or larger.ceiling <= max(memory, plan.ceiling)
        if fits and larger.peak <= plan.peak + little and larger.work.is_within(plan.work):
            return larger
    return plan
