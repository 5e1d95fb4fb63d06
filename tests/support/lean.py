"""Compares a function under ``lean`` with the same function under stock JAX."""

import contextlib
import dataclasses
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import reject

import jaxops
from jaxops._base import compat
from jaxops._lean import bodies, pipeline
from jaxops._lean.cost.target import Target
from jaxops._lean.explain import with_children
from jaxops._lean.graph.work import Work
from jaxops._lean.loops import options as loops
from jaxops._lean.loops.chunks import in_chunks
from jaxops._lean.loops.host import Offload
from jaxops._lean.loops.nest import kept_by
from jaxops._lean.loops.ways import Way
from jaxops._lean.plans import listening
from jaxops._lean.search import selection
from jaxops._lean.tiles import axis, options, size
from jaxops._report.plan import summarise

# These will be JAX's defaults. An older JAX lacks some.
FLAGS = "jax_scan3", "jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3"
each_flag = pytest.mark.parametrize("flag", [flag for flag in FLAGS if flag in jax.config.values])


@contextlib.contextmanager
def with_flag(flag):
    """Turn one of JAX's flags on, if one is named."""
    before = {flag: jax.config.values[flag]} if flag else {}
    try:
        for name in before:
            jax.config.update(name, True)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


def assert_close(got, expected, tolerance):
    """Each array to within a share of its largest entry, with NaN and inf in the same places."""
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for ours, stock in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (stock.shape, stock.dtype)
        ours, stock = (np.asarray(each).astype(np.complex128) for each in (ours, stock))
        largest = np.abs(stock[np.isfinite(stock)]).max(initial=0)
        np.testing.assert_allclose(ours, stock, rtol=0, atol=tolerance * largest)


def results(function, *args):
    """The value, and the gradient of each float argument for a fixed, uneven cotangent."""

    def run(*args):
        floats = {i: a for i, a in enumerate(args) if jnp.issubdtype(a.dtype, jnp.inexact)}
        out, pullback = jax.vjp(lambda f: function(*(f.get(*a) for a in enumerate(args))), floats)
        cotangent = jnp.cos(jnp.arange(out.size)).reshape(out.shape).astype(out.dtype)
        return out, pullback(cotangent)

    return jax.jit(run)(*args)


def assert_agrees(function, *args, recompute=0.0, tolerance=2e-5):
    ours = results(jaxops.lean(function, recompute=recompute), *args)
    assert_close(ours, results(function, *args), tolerance)


def assert_close_to_stock(ours, stock, args, tolerance, checkpointed=None):
    """Hypothesis draws again where stock differs from itself without ``jit``, and so is no guide.

    It does where rounding decides which of two values is the maximum, or a gradient cancels to 0.
    A loop may also differ from its ``checkpointed`` form, where XLA hides a NaN behind a mask.
    """
    expected = results(stock, *args)
    try:
        assert_close(ours, expected, tolerance)
    except AssertionError:
        with jax.disable_jit():
            eager = results(stock, *args)
        try:
            assert_close(eager, expected, tolerance)
            if checkpointed is not None:
                assert_close(results(checkpointed, *args), expected, tolerance)
        except AssertionError:
            reject()
        raise


def gradient_program(function, *args):
    """The jaxpr of the gradient with respect to all float arguments."""
    return jax.make_jaxpr(lambda *args: results(function, *args))(*args)


def equations(jaxpr):
    for equation in getattr(jaxpr, "jaxpr", jaxpr).eqns:
        yield equation
        for body in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(body)


def ops_in(function, *args, recompute=0.0):
    """The names of our ops that the gradient calls under ``lean``."""
    program = gradient_program(jaxops.lean(function, recompute=recompute), *args)
    scopes = {scope for e in equations(program) for scope in compat.scopes(e)}
    return set(re.findall(r"jaxops\.(\w+)", " ".join(scopes)))


@contextlib.contextmanager
def taking_plan(position):
    """Take the candidate at ``position``, whatever its peak, and drop no option.

    A small function would keep JAX's own plan. At -1 are the most options, with the most repeats.
    """

    def frontier(plans):
        ranked = sorted(plans, key=lambda plan: (len(plan.options), plan.fates is not None))
        free = [plan for plan in ranked if not plan.work]
        return [plans[0], free[position % len(free)], ranked[position % len(ranked)]]

    with (
        mock.patch.object(pipeline, "frontier", frontier),
        mock.patch.object(selection, "_without_harm", lambda taken, *_: taken),
    ):
        yield


def _with_target(**changes):
    current = Target.current
    return mock.patch.object(
        Target, "current", lambda m: dataclasses.replace(current(m), **changes)
    )


def with_a_host():
    """Let a CPU offload any array, though its copies move nothing."""
    return _with_target(link=1.0, least_offloaded=1)


def without_tiles():
    """For a test of repeats, on a program whose examples do not interact."""
    return _with_target(smallest_tile=2**62)


@contextlib.contextmanager
def with_small_tiles(count=3, position=-1):
    """Tile even a tiny array, in ``count`` tiles and a shorter one, and let no error pass."""

    def small(tiling, *_):
        sized = size.smallest_efficient(tiling, *_)
        return dataclasses.replace(sized, size=max(tiling.length // count, 1))

    with (
        taking_plan(position),
        _with_target(
            smallest_tile=256,
            gain_over_a_repeat=0,
            gain_over_a_fusion=0,
            worth_wide_tiles=99,
            convolves_fast_in_loops=True,
        ),
        mock.patch.object(axis, "smallest_efficient", small),
        mock.patch.object(options, "refusals", tuple),
        mock.patch.object(pipeline, "with_settled_tiles", lambda plan, *_: plan),
    ):
        yield


@contextlib.contextmanager
def in_nested_loops(split, position=-1, overlaps=None, tail_position=None):
    """Take ``split`` for each scan of its length that may run again, with any plan of its body.

    Unless ``overlaps`` is None, the outermost loop's stacks are on the host. The tail takes the
    plan at ``tail_position``, if there is one.
    """
    offered = bodies.loop_options

    def preferred(loop, plans, *rest):
        positions = [position] if tail_position is None else [position, tail_position]
        found = offered(loop, [plans[each % len(plans)] for each in positions], *rest)
        return (dataclasses.replace(option, gain=2**62, work=Work()) for option in found)

    def ways(prices, region):
        iteration = next(iter(prices))
        kept = kept_by(split, iteration.whole) if overlaps is not None else ()
        values = frozenset(value for value in kept if value.has_dtype(jnp.number))
        if iteration.whole.stacked and iteration.loop.params["length"] == split.nested + split.tail:
            yield Way((*prices,), split, -1, Offload(values, bool(overlaps)))

    with (
        taking_plan(-1),
        mock.patch.object(bodies, "loop_options", preferred),
        mock.patch.object(loops, "_ways", ways),
    ):
        yield


@contextlib.contextmanager
def in_chunks_of_time():
    """Run the steps around each long scan in chunks with it. This lists the graphs that changed."""
    plan_for, changed = pipeline.plan_for, []

    def chunked(plain, request):
        if joint := in_chunks(plain, -math.inf):
            changed.append(joint.graph)
        return plan_for(joint or plain, request)

    with taking_plan(-1), mock.patch.object(pipeline, "plan_for", chunked):
        yield changed


def _taken(plans, kind):
    taken = (each for plan in plans for part, _ in with_children(plan) for each in part.options)
    return [each for each in taken if isinstance(each, kind)]


def tiles_in(plans):
    """The tiled areas of some plans and of their bodies."""
    return _taken(plans, options.TileOption)


def loops_in(plans):
    """The scans that run again."""
    return _taken(plans, loops.LoopOption)


def tiled(function, *args, recompute=0.0):
    """The areas that ``lean`` tiles in the gradient with respect to all float arguments."""
    with listening() as plans:
        gradient_program(jaxops.lean(function, recompute=recompute), *args)
    return tiles_in(plans.values())


def plan_of(function, *args, recompute=0.0, argnums=0):
    """The plan that ``lean`` makes for a loss. The arguments may be types."""
    with listening() as plans:
        jax.jit(jax.grad(jaxops.lean(function, recompute=recompute), argnums)).trace(*args)
    (plan,) = plans.values()
    return plan


def repeated_by(plan):
    """How many values each primitive makes again, in the plan and in its bodies."""
    return summarise([plan]).repeated
