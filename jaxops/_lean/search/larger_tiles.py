"""Plans start with the smallest efficient tiles. Those grow while the peak hardly does."""

from jaxops._lean.plan import Option, Plan
from jaxops._lean.search.variant import Variant
from jaxops._lean.tiles.options import TileOption, Tiler


def with_larger_tiles(plan: Plan, tiler: Tiler) -> Plan:
    """A loop that runs at another time than the peak may have much room, so that is tried first."""
    target, memory = plan.region.target, plan.region.memory
    at_peak = {each.step.origin for each in plan.estimate.alive if each.value is None}
    tight = {option.alike for option in plan.options if option.step in at_peak}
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
        variant = Variant.of(tiler.plain, options, plan.region)
        larger = variant.plan(*plan.cut) if plan.cut else variant.unscheduled
        fits = memory is None or larger.ceiling <= max(memory, plan.ceiling)
        if fits and larger.peak <= plan.peak + little and larger.work.is_within(plan.work):
            return larger
    return plan
