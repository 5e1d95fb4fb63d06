"""Which arrays XLA stores. It computes any other inside each fusion that reads it."""

import collections
from collections.abc import Collection

import jax.numpy as jnp

from jaxops._lean.cost.arrays import Array, Users
from jaxops._lean.cost.target import Target
from jaxops._lean.graph.rules import Kind

Sources = dict[Array, None]  # A set's order would differ between the processes of one job.
_MANY = 4  # More fusions than this that read one array change no decision.


def stored(users: Users, results: Collection[Array], target: Target) -> dict[Array, Sources]:
    """Each stored array in order, with the stored arrays and the inputs that its fusion reads."""
    library = _library_calls(users, results, target) if target.library_steps else {}
    fusions = _fusions(users, results, library, target)
    found: dict[Array, Sources] = {}
    fused: dict[Array, Sources] = {}
    lengths: dict[Array, int] = {}  # These count the steps of each fused array's formula.
    slow: set[Array] = set()
    for array in reversed(users):
        sources: Sources = {}
        for operand in array.operands:
            sources.update(fused.get(operand, {operand: None}))
        is_accumulated = target.is_gpu and _is_accumulated(array, users, results)
        if is_accumulated or library.get(array, array) is not array:
            fused[array] = sources
            continue
        if array in fusions:
            is_slow = array.rule.slowness >= target.stored_slowness
            is_slow = is_slow or not slow.isdisjoint(array.operands)
            length = (array.kind is Kind.POINTWISE) + sum(lengths.get(o, 0) for o in array.operands)
            is_shared = len(users[array]) > 1
            count = min(len(fusions[array]), _MANY) if is_shared else 1
            is_costly = (is_slow and count > 1) or (is_shared and length > target.longest_formula)
            if not is_costly and _reads_less_if_fused(array, sources, count, target):
                fused[array], lengths[array] = sources, length
                if is_slow:
                    slow.add(array)
                continue
        found[array] = sources
    return found


def _is_accumulated(array: Array, users: Users, results: Collection[Array]) -> bool:
    """A GPU adds a product to a running total, such as a loop's carry, as it makes it."""
    if not array.rule.flops or array in results or len(users[array]) != 1:
        return False
    (total,) = users[array]
    is_carried_in = any(term.step is None and term.value.shape for term in total.operands)
    return total.rule.is_sum and is_carried_in and all(each in results for each in users[total])


def _reads_less_if_fused(array: Array, sources: Sources, count: int, target: Target) -> bool:
    """Fused, its sources are read ``count`` times. Stored, it is written and read that often."""
    size, most = array.value.bytes, target.most_fused_sources
    if len(sources) > most and sum(8 * source.value.bytes > size for source in sources) > most:
        return False
    if count == 1:
        return True
    read = sum(min(source.value.bytes, 4 * size) for source in sources)  # A slice reads a part.
    return count * read <= read + size + count * size


def _fusions(
    users: Users, results: Collection[Array], library: Collection[Array], target: Target
) -> dict[Array, set[Array]]:
    """For each array that need not be stored, the ends of some fusions that would compute it."""
    found: dict[Array, set[Array]] = {}
    for array, readers in users.items():
        if array.kind > Kind.POINTWISE or array in results or array in library:
            continue
        if array.rule.is_draw and not target.is_gpu:  # A CPU hashes in a loop.
            continue
        if any(user in library or not _takes_in(user, array, target) for user in readers):
            continue
        ends: set[Array] = set()
        for user in readers[:_MANY]:
            if len(ends) < _MANY:
                ends.update(found.get(user, (user,)))
        found[array] = ends
    return found


def _takes_in(user: Array, operand: Array, target: Target) -> bool:
    """A GPU also computes a scatter's updates and indices as it goes."""
    is_update = target.is_gpu and user.rule.is_update and operand is not user.operands[0]
    return user.kind <= Kind.REDUCTION or is_update


def _library_calls(users: Users, results: Collection[Array], target: Target) -> dict[Array, Array]:
    """For each array that the CPU's library computes, the result of that call.

    A call has a reduction, and around it every simple step whose result nothing else reads.
    """
    ends: dict[Array, Array] = {}
    sizes: collections.Counter[Array | None] = collections.Counter()
    with_reduction = set()
    for array, readers in users.items():
        if not array.rule.is_in_library or not array.value.has_dtype(jnp.floating):
            continue
        others = {ends.get(user) for user in readers}
        end = others.pop() if len(others) == 1 and array not in results else None
        end = end if sizes[end] < target.library_steps else None
        if end or array.kind is not Kind.VIEW:
            ends[array] = end or array
            sizes[ends[array]] += 1
        if array.kind is Kind.REDUCTION:
            with_reduction.add(ends[array])
    return {array: end for array, end in ends.items() if end in with_reduction}
