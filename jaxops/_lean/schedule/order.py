"""Orders a gradient's steps so that XLA keeps only what was chosen.

Left alone, XLA merges a repeated step with its original, or runs it early, and makes a saved array
late from its larger sources. Barriers stop all three. The graphs that come out are schedules: a
repeat or a barrier gives a value anew, for the steps after it.
"""

import collections
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxops._lean.cost.stored import materialised
from jaxops._lean.graph import chains
from jaxops._lean.graph.graph import Graph, Step, Value, dependents, pruned
from jaxops._lean.graph.joint import Joint, read_by
from jaxops._lean.graph.rules import Kind
from jaxops._lean.graph.work import Work
from jaxops._lean.options import clamps
from jaxops._lean.plan import Fate, Region
from jaxops._lean.schedule import barriers, copies, links
from jaxops._lean.schedule.steps import PACK, TO_HOST, fetching, unpacking
from jaxops._lean.schedule.weight_gradients import (
    by_products,
    last_products,
    weight_gradients,
    worth_making_early,
)

Fates = Mapping[Value, Fate] | None


class BackwardSchedule(NamedTuple):
    """``graph`` goes from the ``saved`` values and the cotangents to the gradients.

    ``read_first`` are the saved values that are repeated from before any cotangent is in memory.
    """

    graph: Graph
    saved: list[Value]
    read_first: Collection[Value] = ()


class Scheduler:
    """Lays out both passes for any fates of the values."""

    def __init__(self, joint: Joint, region: Region) -> None:
        self._joint, self._target = joint, region.target
        # In a loop no repeat can merge with its original, and a barrier would copy a slice.
        self._no_barrier = set(joint.forward.inputs) if region.iterations > 1 else set()
        if region.is_offloaded:  # What comes from the host is a copy already.
            self._no_barrier -= {joint.forward.inputs[i] for i in region.stored_only_if_saved}
        self._position = {v: i for i, step in enumerate(joint.forward.steps) for v in step.outputs}
        self._unpacking = functools.cache(unpacking)
        self._fetching = functools.cache(fetching)
        self._anchors = functools.cache(self._find_anchors)
        self._weight_gradients = functools.cache(weight_gradients)
        self._between_links = functools.cache(self._find_between_links)
        self._states = chains.leaving(joint.forward.steps, joint.link_of)

    def backward(self, backward: Graph, fates: Fates) -> BackwardSchedule:
        if fates is None:
            read = read_by(backward)
            graph = Graph([*read, *backward.inputs], backward.steps, backward.outputs)
            return BackwardSchedule(graph, read)
        steps, saved, waiting = self._with_repeats(backward, fates)
        gradients = self._weight_gradients(backward, self._target)
        early = worth_making_early(gradients, steps, set(saved)) | self._between_links(backward)
        if fetches := {v: self._fetching(v) for v in saved if fates.get(v) is Fate.OFFLOAD}:
            makers, link = self._makers(backward), self._target.link
            steps = [*copies.coming_back(steps, fetches, makers, waiting, link)]
            saved = [fetches[value].inputs[0] if value in fetches else value for value in saved]
            # To have work beside a copy, XLA puts off whatever nothing waits for.
            early |= last_products(backward)
        inputs = [*saved, *backward.inputs]
        steps = [*barriers.in_backward(steps, inputs, waiting, early, self._target)]
        steps = self._with_links_apart(steps, self._between_links(backward))
        return BackwardSchedule(Graph(inputs, steps, backward.outputs), saved, waiting[None])

    def _with_repeats(
        self, backward: Graph, fates: Mapping[Value, Fate]
    ) -> tuple[list[Step], list[Value], barriers.Waiting]:
        """The steps, the saved values that they read, and what each anchor holds back.

        A step that needs no cotangent, as a repeat, waits for the anchor of its first reader.
        """
        steps: list[Step] = []
        made = set(backward.inputs)
        saved: dict[Value, None] = {}
        waiting: barriers.Waiting = collections.defaultdict(dict)
        anchors = self._anchors(backward)
        unanchored = {step for step in backward.steps if step not in anchors}
        gradients = self._weight_gradients(backward, self._target)

        def maker(value: Value) -> Step | None:
            fate, step = fates.get(value), value.step
            if step is None or (fate is not Fate.REPEAT and step not in unanchored):
                return self._unpacking(value) if fate is Fate.PACK else None
            # Where a clamp's output is itself repeated, its input is at hand and cheaper to read.
            if step.rule.is_ordering and fates.get(step.inputs[0]) is Fate.REPEAT:
                return clamps.comparing_input(step)
            return step

        def to_save(values: Sequence[Value]) -> list[Value]:
            return [value for value in values if value not in made and value.constant is None]

        def provide(values: Sequence[Value], anchor: Value | None) -> None:
            for step in _in_order(values, maker, made):
                steps.append(step)
                kept = to_save(step.inputs)
                saved.update(dict.fromkeys(kept))
                # One operand that waits is enough for a product, and the other is often a weight.
                if step.kind is not Kind.PRODUCT or len(kept) == len(step.inputs):
                    held = kept[:1] if step.flops else kept
                    waiting[anchor].update({v: None for v in held if v not in self._no_barrier})
            saved.update(dict.fromkeys(to_save(values)))

        for step, anchor in anchors.items():
            start = len(steps)
            provide(step.inputs, anchor)
            if step in gradients and step.flops and not step.rule.is_convolution:
                made.difference_update(by_products(steps[start:], step))
            steps.append(step)
            made.update(step.outputs)
        provide(backward.outputs, None)
        return steps, [*saved], waiting

    def _makers(self, backward: Graph) -> copies.Anchors:
        found, last = dict.fromkeys(self._anchors(backward).values()), last_products(backward)
        return {
            v.step: v for v in found if v and v.step and v not in self._position and v not in last
        }

    def offloading(
        self, fates: Mapping[Value, Fate], allowance: Work
    ) -> tuple[dict[Value, Fate], Work]:
        """With as many of the saved values on the host as the allowance pays for."""
        backward = self._joint.whole_backward
        steps, saved, _ = self._with_repeats(backward, fates)
        out = copies.Timeline.forward(self.forward(BackwardSchedule(backward, saved), fates).steps)
        back = copies.Timeline.backward(steps, self._makers(backward))
        plain = {value for value in saved if fates.get(value) is Fate.SAVE} - {*self._joint.outputs}
        chosen, work = copies.choose(plain, out, back, allowance, self._target)
        return {**fates, **dict.fromkeys(chosen, Fate.OFFLOAD)}, work

    def _with_links_apart(self, steps: Sequence[Step], cotangents: set[Value]) -> list[Step]:
        handed_on = self._states | cotangents
        return [*links.kept_apart(steps, handed_on, self._joint, self._target.small)]

    def _find_between_links(self, backward: Graph) -> set[Value]:
        """The cotangents that a chain's links hand on, and the running sums of its gradients."""
        found = chains.leaving(backward.steps, self._joint.link_of)
        return found and found & dependents(backward.steps, backward.inputs)

    def _find_anchors(self, backward: Graph) -> dict[Step, Value | None]:
        """For each step that needs a cotangent, the latest one before it that is in memory anyway.

        That is a product's result, for one. Waiting for any other would split XLA's fusions.
        """
        start, linear = len(self._position), dependents(backward.steps, backward.inputs)
        anchors: dict[Value, Value | None] = {v: v for v in backward.inputs if v.size > 1}
        age: dict[Value | None, int] = {None: -1, **dict.fromkeys(anchors, start)}
        # Across devices XLA adds up several products first, and then communicates once for all.
        terms = _terms_of_sums(backward) if self._target.is_partitioned else set()
        between_links, found = self._between_links(backward), {}
        for index, step in enumerate(backward.steps, start + 1):
            for value in step.inputs:
                # Until a cotangent is in memory, the forward pass's last results stand in.
                if value in self._position and value.maker.kind >= Kind.ROUTINE:
                    anchors[value], age[value] = value, self._position[value]
            anchor = max(map(anchors.get, step.inputs), key=age.__getitem__, default=None)
            if not linear.isdisjoint(step.inputs) or step.has_effects:
                found[step] = anchor
            for value in step.outputs:
                # XLA folds a scatter into the sum that follows it, as in a loss's gradient.
                is_stored = step.kind >= Kind.PRODUCT and not step.rule.is_update
                is_stored = is_stored or value in between_links
                if step in found and is_stored and not (step.flops and value in terms):
                    anchors[value], age[value] = value, index
                else:
                    anchors[value] = anchor
        return found

    def forward(self, backward: BackwardSchedule, fates: Fates) -> Graph:
        """The schedule to the function's outputs, and then what ``backward`` needs saved."""
        saved = backward.saved
        forward, outputs = self._joint.forward, [*self._joint.outputs, *saved]
        if fates is None:
            return pruned(Graph(forward.inputs, forward.steps, outputs))
        packing = {v.step.inputs[0]: v.step for v in saved if v.step and v.step.operation is PACK}
        on_host = {v: v.step.inputs[0] for v in saved if v.step and v.step.operation is TO_HOST}
        saved = [on_host.get(value, value) for value in saved]
        steps = []
        for step in forward.steps:
            steps += [step, *(packing[value] for value in step.outputs if value in packing)]
        live = pruned(Graph(forward.inputs, steps, [*self._joint.outputs, *saved])).steps
        late = set(saved) - materialised(live)
        if self._target.is_partitioned:  # Indices behind a barrier would be sent a second time.
            late -= {value for step in live if step.rule.is_lookup for value in step.inputs}
        live = [*barriers.before_products(live, late, self._target)]
        if not self._target.is_gpu:
            live = [*barriers.before_sums(live, self._target)]
        live = self._with_links_apart(live, set())
        if on_host:
            live = [*copies.going_out(live, [*on_host], self._target.link)]
        live += barriers.after_the_loss(self._joint, backward.read_first, self._target)
        return Graph(forward.inputs, live, outputs)


def _terms_of_sums(graph: Graph) -> set[Value]:
    found: set[Value] = set()
    for step in reversed(graph.steps):
        if step.rule.is_sum or (step.kind is Kind.VIEW and not found.isdisjoint(step.outputs)):
            found.update(step.inputs)
    return found


def _in_order(
    values: Sequence[Value], maker: Callable[[Value], Step | None], made: set[Value]
) -> Iterator[Step]:
    """The steps that make ``values``, operands first. It adds their results to ``made``."""
    pending: list[tuple[Value, Step | None]] = [(value, None) for value in values]
    while pending:
        value, ready = pending.pop()
        if value in made:
            continue
        if ready is not None:
            yield ready
            made.update(ready.outputs)
        elif (step := maker(value)) is not None:
            pending += [(value, step), *((operand, None) for operand in step.inputs)]
