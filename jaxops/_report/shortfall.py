"""What ``fit`` says when nothing fits: how near it came, and what would do."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxops._base.sizes import size_text
from jaxops._lean import explain
from jaxops._report import compiler
from jaxops._report.attempts import Attempt, Attempts
from jaxops._report.step import GradientStep
from jaxops._report.traced import TracedStep


def shortfall(step: GradientStep, attempts: Attempts) -> str:
    least, limit = min(attempts.made, key=lambda each: each.total), attempts.limit
    traced = least.traced
    fixed = "arguments and results, such as weights and gradients"
    if step.optimizer:
        fixed = "the weights, the optimiser's state and the other arguments"
    devices = traced.devices * 2 ** math.ceil(math.log2(least.total / limit))
    lines = [
        f"jaxops.fit: nothing fits in memory of {size_text(limit)}. The least is "
        f"{size_text(least.total)}.",
        f"Of that, {size_text(least.total - least.peak)} is {fixed}.",
        *explain.in_the_way(explain.grouped(traced.plans)),
        *_smaller_batch(step, attempts, least),
        f"It needs about {devices:,} devices, with the batch and the weights split over them.",
    ]
    has_host = traced.plan and traced.plan.region.target.link
    if has_host and not attempts.host and least.excess < least.peak:
        lines.append("Saved values could also wait on the host, with offload.")
    return "\n".join(lines)


class _Batch(NamedTuple):
    """An ``axis`` of some of a step's ``leaves``. Devices split it into multiples of ``unit``."""

    step: GradientStep
    leaves: frozenset[int]
    axis: int
    size: int
    unit: int

    def resized(self, size: int) -> GradientStep:
        def changed(leaf: Any) -> Any:
            return leaf.update(shape=(*leaf.shape[: self.axis], size, *leaf.shape[self.axis + 1 :]))

        old = enumerate(self.step.leaves)
        leaves = [changed(leaf) if index in self.leaves else leaf for index, leaf in old]
        return dataclasses.replace(self.step, leaves=leaves)

    def is_free(self) -> bool:
        """Whether the function takes another size, as it would not for an axis of a weight."""
        smaller = self.resized(self.size - self.unit)
        try:
            with compiler.tracing_for(smaller.target, *smaller.arguments()) as types:
                jax.eval_shape(smaller.loss, *types)
        except Exception:  # The user's code may raise anything for a wrong shape.
            return False
        return True


def _batches(step: GradientStep) -> Iterator[_Batch]:
    """The first axis that can shrink, of each argument that is not trained, from the last."""
    numbered = jax.tree.unflatten(step.structure, range(len(step.leaves)))
    untrained = [own for own in map(jax.tree.leaves, numbered) if set(own).isdisjoint(step.trained)]
    arguments = [[i for i in own if _may_be_data(step.leaves[i])] for own in untrained]
    for own in filter(None, reversed(arguments)):
        largest = max((step.leaves[index] for index in own), key=lambda leaf: leaf.size)
        sizes = zip(largest.shape, compiler.shard_shape(largest), strict=True)
        axis = next((axis for axis, (_, part) in enumerate(sizes) if part > 1), None)
        if axis is None:
            continue
        start = largest.shape[: axis + 1]
        alike = {i for each in arguments for i in each if step.leaves[i].shape[: axis + 1] == start}
        leaves = (i for each in arguments if each is own or alike.issuperset(each) for i in each)
        unit = start[axis] // compiler.shard_shape(largest)[axis]
        yield _Batch(step, frozenset(alike.intersection(leaves)), axis, start[axis], unit)


def _may_be_data(leaf: Any) -> bool:
    if not isinstance(leaf, jax.ShapeDtypeStruct) or not leaf.shape:
        return False
    return (leaf.shape, leaf.dtype) != ((2,), jnp.uint32)  # That is a raw PRNG key.


def _smaller_batch(step: GradientStep, attempts: Attempts, least: Attempt) -> list[str]:
    """It follows a line through the last two totals, and compiles while it may."""
    if (batch := next(filter(_Batch.is_free, _batches(step)), None)) is None:
        return []
    data = compiler.bytes_per_device([step.leaves[index] for index in batch.leaves])
    points = [(0, least.total - least.peak - data), (batch.size, least.total)]
    fitting, too_large = 0, batch.size
    while True:
        (first, before), (second, after) = points[-2:]
        slope = max((after - before) / (second - first), 1e-9)
        guess = min(second + (attempts.limit - after) / slope, too_large - batch.unit)
        size = _round_size(guess / batch.unit) * batch.unit
        if size <= fitting or not attempts.left:
            break
        attempt = attempts.compile(TracedStep(batch.resized(size).within(0, attempts.host)))
        fitting, too_large = (size, too_large) if attempt.fits else (fitting, size)
        points.append((size, attempt.total))
    name = "batch" if batch.axis == 0 else f"length on axis {batch.axis}"
    if max(fitting, size) <= 0:
        return [f"No smaller {name} would fit."]
    largest = f"{fitting:,}" if fitting else f"about {size:,}"
    return [f"The largest {name} that fits is {largest}, where this has {batch.size:,}."]


def _round_size(most: float) -> int:
    """It keeps six binary digits, since sizes with many factors of 2 are faster and tile evenly."""
    dropped = max(int(most).bit_length() - 6, 0)
    return int(most) >> dropped << dropped
