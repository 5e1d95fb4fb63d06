"""A graph with some options in place, and the plans for it. Each plan is estimated once."""

import dataclasses
import functools
import math
from collections.abc import Mapping

from jaxops._lean.cost.peak import estimate
from jaxops._lean.graph.graph import Graph, Step, Value
from jaxops._lean.graph.joint import Joint
from jaxops._lean.graph.work import Work, total
from jaxops._lean.options import clamps
from jaxops._lean.plan import Fate, Option, Plan, Region
from jaxops._lean.schedule.order import Fates, Scheduler
from jaxops._lean.schedule.steps import barrier
from jaxops._lean.search.repeats import Boundaries, Repeats


class Variant:
    def __init__(self, joint: Joint, options: tuple[Option, ...], region: Region) -> None:
        self._joint, self._options, self._region = joint, options, region
        self._scheduler = Scheduler(joint, region)
        self._work = total(option.work for option in options)
        self._left = region.allowance - self._work  # This is for repeats and copies.
        self._repeating: dict[tuple[frozenset[Step], Work], Plan] = {}
        self.plan = functools.cache(self._plan_within)

    @classmethod
    def of(cls, plain: Joint, options: tuple[Option, ...], region: Region) -> "Variant":
        graph, rewrite = plain.graph, clamps.comparing_outputs
        return cls(
            Joint(graph, plain.argnums, plain.derivatives, options, rewrite), options, region
        )

    @functools.cached_property
    def repeats(self) -> Repeats:
        return Repeats(self._joint, self._region)

    @property
    def allowance(self) -> float:
        """The time that repeats may take."""
        return self._left.repeats.at_most(Work(math.inf, self.repeats.most.traffic)).time

    @property
    def time_of_options(self) -> float:
        return self._work.time

    @functools.cached_property
    def unscheduled(self) -> Plan:
        """It saves what JAX would."""
        return self._planned(None, Work())

    @property
    def quick(self) -> Plan:
        """It has short repeats and no product. It stands for the variant as options are weighed."""
        if self._region.policy is not None:
            return self.unscheduled
        return self.plan(self.repeats.narrow, None)

    def _plan_within(self, boundaries: Boundaries, allowance: float | None) -> Plan:
        if allowance is None:
            key = self.repeats.cheap(boundaries), Work()
        else:
            key = self.repeats.within(boundaries, allowance, self._left)
        if key not in self._repeating:
            repeated, work = key
            fates: Mapping[Value, Fate] = self.repeats.fates(repeated)
            if self._left.host > 0:
                fates, copies = self._scheduler.offloading(fates, self._left)
                work += copies
            plan = self._planned(fates, work)
            self._repeating[key] = dataclasses.replace(plan, cut=(boundaries, allowance))
        return self._repeating[key]

    def _planned(self, fates: Fates, work: Work) -> Plan:
        joint, region = self._joint, self._region
        schedule = self._scheduler.backward(joint.whole_backward, fates)
        forward, (backward, saved, _) = self._scheduler.forward(schedule, fates), schedule
        # XLA cannot fuse across the end of a body.
        between = [barrier(saved)] if region.iterations else []
        both = Graph(
            [*forward.inputs, *joint.whole_backward.inputs],
            [*forward.steps, *between, *backward.steps],
            [*joint.outputs, *backward.outputs],
        )
        freed = {forward.inputs[index] for index in region.stored_only_if_saved}
        saved_bytes = sum(v.bytes for v in saved if v.step is not None or v in freed)
        found = estimate(both, region.target)
        return Plan(region, joint, self._options, fates, self._work + work, saved_bytes, found)
