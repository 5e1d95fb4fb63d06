"""Estimates a schedule's peak, by following XLA: it fuses, orders, and then assigns buffers."""

import collections
import weakref
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxops._lean.cost import fusion
from jaxops._lean.cost.arrays import Array, as_loop_body, flattened, is_stacked
from jaxops._lean.cost.target import Target
from jaxops._lean.graph.graph import Graph, Step, Value
from jaxops._lean.graph.rules import Kind
from jaxops._lean.graph.sharding import as_multiplied

Reads = Mapping[Array, Collection[Array]]
_NEGLIGIBLE = 1 / 256  # This share of the largest buffer is too small to be worth placing.
_body_peaks: weakref.WeakKeyDictionary[Graph, int] = weakref.WeakKeyDictionary()


class Alive(NamedTuple):
    """Memory that a step of the schedule has filled. Without a value, it is the step's scratch."""

    bytes: int
    step: Step
    value: Value | None


class Estimate(NamedTuple):
    peak: int  # It is for one device, besides the inputs and the outputs.
    alive: tuple[Alive, ...]  # This is what makes it up.
    at_the_end: int  # XLA may put off the casts of all the results, and then holds their operands.
    doubt: float  # The peak may be so much higher.


@dataclass(eq=False, slots=True)
class _Buffer:
    """It is in use from the time ``first`` to the time ``last``, for ``array`` or for its step."""

    bytes: int
    first: int
    last: int
    array: Array
    is_scratch: bool = False
    is_result: bool = False

    def described(self) -> Alive:
        step = self.array.call or self.array.step
        assert step is not None
        return Alive(self.bytes, step, None if self.is_scratch else self.array.value)


def estimate(graph: Graph, target: Target, lends_results: bool = True) -> Estimate:
    users, results = flattened(graph, target)
    reads = fusion.stored(users, results, target)
    times = _breadth_first(reads) if target.runs_breadth_first else _as_written(reads)
    buffers = _buffers(reads, times, results, target)
    temporaries = _without_borrowers(buffers) if lends_results else buffers
    temporaries = [buffer for buffer in temporaries if not buffer.is_result]
    changes = [0] * (max(times.values(), default=0) + 2)
    for buffer in temporaries:
        changes[buffer.first] += buffer.bytes
        changes[buffer.last + 1] -= buffer.bytes
    time = int((totals := np.cumsum(changes)).argmax())
    alive = (each.described() for each in temporaries if each.first <= time <= each.last)
    uncast = _uncast(reads, results) if target.is_gpu else 0
    doubt = target.doubt * totals[time] + max((_unseen(a, target) for a in reads), default=0)
    return Estimate(int(totals[time]), tuple(alive), uncast, float(doubt))


def _unseen(array: Array, target: Target) -> int:
    """The bytes that XLA may add around a step, for reasons that the estimate cannot follow."""
    if array.rule.is_copy:  # It reorders the work nearby to hide the copy, and more so on a mesh.
        return (5 if target.is_partitioned else 3) * array.value.bytes
    # A convolution's library may want its operands and its result in another layout.
    if array.step is None or not array.rule.is_convolution:
        return 0
    return sum(value.bytes for value in (*array.step.inputs, array.value))


def _uncast(reads: Reads, results: Collection[Array]) -> int:
    """The bytes of the narrower arrays from which results are made, such as 16-bit gradients."""
    fused = (result for result in results if result.kind <= Kind.POINTWISE and result in reads)
    pairs = ((source, result.value) for result in fused for source in reads[result] if source.step)
    found = {s for s, v in pairs if s.value.size == v.size and s.value.bytes < v.bytes}
    return sum(source.value.bytes for source in found)


def _as_written(reads: Reads) -> dict[Array, int]:
    """But pointwise fusions that read one large array become one, as soon as both can run."""
    times: dict[Array, int] = {}
    fused_at: dict[Array, int] = {}
    for array, sources in reads.items():
        times[array] = array.position
        if array.kind <= Kind.POINTWISE:
            large = [each for each in sources if each.step and each.value.size >= array.value.size]
            sibling = max((fused_at.get(source, -1) for source in large), default=-1)
            if sibling > max((times.get(source, -1) for source in sources), default=-1):
                times[array] = sibling
            fused_at.update(dict.fromkeys(large, times[array]))
    return times


def _breadth_first(reads: Reads) -> dict[Array, int]:
    """Each step runs as soon as it can: in the order of the longest chain that leads to it."""
    steps = collections.defaultdict(list)
    for array in reads:
        steps[array.position].append(array)
    depths: dict[Array, int] = {}
    for arrays in steps.values():
        depth = max((depths.get(each, 0) for array in arrays for each in reads[array]), default=0)
        depths.update(dict.fromkeys(arrays, depth + 1))
    ordered = sorted(steps.values(), key=lambda arrays: depths[arrays[0]])
    return {array: time for time, arrays in enumerate(ordered) for array in arrays}


def _buffers(
    reads: Reads, times: Mapping[Array, int], results: Collection[Array], target: Target
) -> list[_Buffer]:
    own: dict[Array, _Buffer] = {}
    shared: dict[Array, _Buffer] = {}  # A barrier's result is in its operand's buffer.
    scratch: dict[int, _Buffer] = {}
    for array, sources in reads.items():
        time = times[array]
        for buffer in filter(None, map(shared.get, sources)):
            buffer.last = max(buffer.last, time)
        if array.is_barrier and array.operands[0] in shared:
            shared[array] = shared[array.operands[0]]
        # The loop that stands in for a barrier copies an argument.
        elif not array.is_barrier or not target.keeps_barriers:
            # A loop's stack starts as zeros, which wait for nothing.
            first = 0 if target.runs_breadth_first and is_stacked(array) else time
            shared[array] = own[array] = _Buffer(array.value.bytes, first, time, array)
            if array.kind >= Kind.PRODUCT and (size := _scratch_bytes(array, target)):
                scratch[time] = _Buffer(size, time, time, array, is_scratch=True)
    for buffer in filter(None, map(shared.get, results)):
        buffer.is_result = True

    # A result may overwrite an operand of its size that nothing reads afterwards.
    kept = _summed_twice(reads) if target.is_gpu else set()
    for array, buffer in own.items():
        operands = [each for each in reads[array] if each not in kept and _can_overwrite(array)]
        for source in filter(None, map(shared.get, operands)):
            is_alike = source.bytes == buffer.bytes and source.array.value.size == array.value.size
            if is_alike and source.last == buffer.first and not source.is_result:
                source.last -= 1
                break
    return [*own.values(), *scratch.values()]


def _summed_twice(reads: Reads) -> set[Array]:
    """A GPU fuses an array's totals with its other reader. With two, that cannot overwrite it."""
    sums = (array for array in reads if array.kind is Kind.REDUCTION and array.value.size == 1)
    counts = collections.Counter(source for array in sums for source in reads[array])
    return {source for source, count in counts.items() if count > 1}


def _can_overwrite(array: Array) -> bool:
    rule = array.rule
    is_elementwise = array.kind <= Kind.POINTWISE and not (rule.is_transpose or rule.is_lookup)
    return is_elementwise or rule.is_update or rule.is_loop


def _scratch_bytes(array: Array, target: Target) -> int:
    """What a step needs while it runs. For a loop or a branch that is the peak of its body."""
    assert array.step is not None
    if array.rule.flops and target.is_partitioned:
        unscattered = as_multiplied(array.step)[-1]
        if unscattered.bytes > array.value.bytes:
            return unscattered.bytes
    if array.rule.scratch:
        return int(array.rule.scratch(array.step.equation, target.is_gpu) * array.value.bytes)
    for body in array.step.bodies:
        if body not in _body_peaks:
            run = as_loop_body(array.step) if array.rule.is_loop else body
            _body_peaks[body] = estimate(run, target, lends_results=False).peak
    return max((_body_peaks[body] for body in array.step.bodies), default=0)


def _without_borrowers(buffers: Sequence[_Buffer]) -> list[_Buffer]:
    """Until a result is written, XLA lends its buffer to one array at a time, largest first."""
    lenders = sorted(
        (buffer for buffer in buffers if buffer.is_result), key=lambda each: each.bytes
    )
    sizes, written = np.array([(each.bytes, each.first) for each in lenders]).reshape(-1, 2).T
    # Each bit stands for a time at which the lender is lent.
    in_use = [0] * len(lenders)
    temporaries = [buffer for buffer in buffers if not buffer.is_result]
    least = _NEGLIGIBLE * max((buffer.bytes for buffer in temporaries), default=0)
    remaining = [buffer for buffer in temporaries if buffer.bytes < least]
    for buffer in sorted((b for b in temporaries if b.bytes >= least), key=lambda b: -b.bytes):
        span = (1 << buffer.last + 1) - (1 << buffer.first)
        large_enough = (sizes >= buffer.bytes) & (written > buffer.last)
        lender = next((i for i in np.flatnonzero(large_enough) if not in_use[i] & span), None)
        if lender is None:
            remaining.append(buffer)
        else:
            in_use[lender] |= span
    return remaining
