"""What the planner decides, as plain data."""

import enum
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax.ad_checkpoint

from jaxops._base import options
from jaxops._lean.cost.peak import Estimate
from jaxops._lean.cost.target import Target
from jaxops._lean.graph.graph import Step, Value
from jaxops._lean.graph.joint import Joint, Substitute
from jaxops._lean.graph.work import Work

PASSES_IN_A_STEP = 3  # A backward pass counts as two forward passes.
NEARLY_WHOLE = 0.98  # This share of a pass counts as all of it, so that 0.33 serves for 1/3.


@dataclass(frozen=True)
class Request:
    """What a call of ``lean`` asks for.

    Attributes:
        recompute: the share of the step's work that may be spent again. None is no limit.
        memory: the bytes within which the peak should be. With None it is as low as is worthwhile.
        offload: the bytes that may wait on the host.
        is_strict: whether it is an error if no plan is within ``memory``.
        preferences: those of the ``options`` around the place where it was traced.
    """

    recompute: float | None
    memory: float | None = None
    offload: float = 0
    is_strict: bool = True
    preferences: options.Preferences = field(default_factory=options.preferences)


@dataclass(frozen=True)
class Region:
    """Where a graph runs: as the whole function, or as the body of a loop, a branch or a call.

    Attributes:
        budget: what one run of it may spend again. With None it repeats only cheap steps.
        plain: the work of the whole step, as JAX would run it.
        levels: how often a loop's steps may run again.
        iterations: how many times its residuals are stacked. It is 0 for the whole function.
        stored_only_if_saved: the positions of the inputs that are otherwise freed.
        policy: that of the ``jax.checkpoint`` whose body it is.
        offload: the host memory that it may pin, and the time that it may wait for copies.
        memory: for the whole function, a peak that is low enough.
        is_offloaded: whether the loop keeps its residuals off the device.
    """

    target: Target
    budget: Work | None
    plain: Work
    levels: int = 1
    iterations: int = 0
    stored_only_if_saved: frozenset[int] = frozenset()
    policy: Callable[..., Any] | None = None
    offload: Work = field(default_factory=Work)
    memory: float | None = None
    is_offloaded: bool = False

    @property
    def has_goal(self) -> bool:
        """Whether it has work to spend, and should spend only what ``memory`` needs."""
        return self.memory is not None and self.budget is not None

    @property
    def allowance(self) -> Work:
        return (self.budget or Work()) + self.offload

    def is_saved_by_policy(self, step: Step) -> bool:
        if self.policy is None:
            return False
        types = (value.aval for value in step.inputs)
        fate = self.policy(step.equation.primitive, *types, **step.params)
        is_saved = bool(fate) and fate is not jax.ad_checkpoint.Recompute
        return is_saved or any(self.is_saved_by_policy(s) for b in step.bodies for s in b.steps)


class Fate(enum.Enum):
    """How a value of the forward pass reaches the backward pass."""

    SAVE = enum.auto()
    PACK = enum.auto()  # It is a mask, and is saved as bits.
    OFFLOAD = enum.auto()  # It waits on the host.
    REPEAT = enum.auto()


@dataclass(frozen=True, eq=False)
class Option(Substitute):
    """Another way to make a step's results: one of our ops, or a body with a plan of its own.

    Attributes:
        work: what it spends again.
        gain: about how many bytes it frees. This only ranks the options; an estimate decides.
        alike: it is equal for options that differ only in their place, as in a model's layers.
        covers: the steps whose work it does.
        children: the plan of each body.
    """

    name: str
    work: Work
    gain: float
    alike: Hashable
    covers: frozenset[Step]
    children: tuple["Plan", ...] = ()

    @property
    def must_gain(self) -> bool:
        """Whether it takes time, and so stays only if it lowers the peak."""
        return bool(self.work)

    @property
    def tile_bytes(self) -> float:
        return max((child.tile_bytes for child in self.children), default=0)

    @property
    def replaces(self) -> Step:
        """The user's step that stands for all that it covers."""
        return self.step.outputs[0].maker


@dataclass(frozen=True, eq=False)
class Plan:
    """One way to differentiate a graph.

    Attributes:
        joint: both passes, with the ``options`` in place.
        fates: None where JAX's own residuals are saved, and no barrier is added.
        work: all that it spends again, with its options.
        saved_bytes: what one run keeps for the backward pass, besides what is in memory anyway.
        estimate: of its peak on one device.
        cut: the boundaries and the allowance of the cut that gave the ``fates``.
        blockers: the steps that keep a large array from being tiled.
    """

    region: Region
    joint: Joint
    options: tuple[Option, ...]
    fates: Mapping[Value, Fate] | None
    work: Work
    saved_bytes: int
    estimate: Estimate
    cut: tuple[tuple[int, ...], float | None] | None = None
    blockers: tuple[Step, ...] = ()

    @property
    def changes_nothing(self) -> bool:
        return self.fates is None and not self.options

    @property
    def peak(self) -> int:
        """A loop also holds what its other iterations saved."""
        others = 0 if self.region.is_offloaded else max(self.region.iterations - 1, 0)
        return self.estimate.peak + others * self.saved_bytes

    @property
    def expected(self) -> int:
        """The peak that a budget is held to."""
        return max(self.peak, self.estimate.at_the_end)

    @property
    def ceiling(self) -> float:
        """With room for the estimate's error, which is largest in a loop over tiles."""
        doubt = self.estimate.doubt + self.region.target.doubt_in_a_tile * self.tile_bytes
        return max(self.peak + doubt, self.estimate.at_the_end)

    @property
    def tile_bytes(self) -> float:
        """What the arrays of its largest tile need."""
        return max((option.tile_bytes for option in self.options), default=0)

    @property
    def score(self) -> float:
        """The peak. A part of a model is also judged by what it leaves for the rest to hold."""
        outputs, target = self.joint.outputs, self.region.target
        is_loss = any(not outputs[index].shape for index in self.joint.differentiable_outputs)
        is_part = self.region.iterations > 0 or not is_loss
        weight = target.weight_of_saved_in_a_part if is_part else target.weight_of_saved
        return self.peak + weight * self.saved_bytes
