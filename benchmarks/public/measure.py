"""A model's compiled peaks for an H100, and a check of its gradients on the CPU."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jaxops
from benchmarks.public.program import Loss, Program
from jaxops._lean.explain import with_children
from jaxops._lean.plan import Fate
from jaxops._lean.plans import listening
from jaxops._report.compiler import peak_bytes, tracing_for
from jaxops._report.measure import live_product_flops
from tests.support.lean import in_chunks_of_time, loops_in, tiles_in, with_small_tiles

TOLERANCE = 1e-3
MESH = (2, 4), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2


def argument_types(program: Program) -> Any:
    types = jax.eval_shape(program.arguments, jax.random.PRNGKey(0))
    if program.specs is None:
        return types
    mesh = jax.sharding.AbstractMesh(*MESH)

    def placed(like: Any, spec: Any) -> Any:
        return like.update(sharding=jax.NamedSharding(mesh, spec))

    return jax.tree.map(placed, types, program.specs(*types))


def _means(plans: Any) -> list[str]:
    """The kinds of saving that some plans use."""
    parts = [part for plan in plans for part, _ in with_children(plan)]
    used = {
        "repeats": any(Fate.REPEAT in (part.fates or {}).values() for part in parts),
        "tiles": tiles_in(plans),
        "nested loops": loops_in(plans),
    }
    return [name for name, is_used in used.items() if is_used]


def compiled(loss: Loss, types: Any) -> dict[str, Any]:
    with tracing_for("h100", *types) as placed, listening() as plans:
        traced = jax.jit(jax.value_and_grad(loss)).trace(*placed)
        peak = peak_bytes(traced.lower().compile())
    return {"peak": peak, "flops": live_product_flops(traced), "means": _means(plans.values())}


def _forced(program: Program, allowance: float) -> Iterator[tuple[Loss, Any]]:
    """At a small size nothing is worth doing, so each kind of saving is forced in turn."""
    yield jaxops.lean(program.loss), with_small_tiles()
    yield jaxops.lean(program.loss, recompute=allowance), with_small_tiles()
    yield jaxops.lean(program.loss, recompute=allowance), in_chunks_of_time()
    yield program.by_hand, contextlib.nullcontext()


def _distance(got: Any, expected: Any) -> float:
    """The largest for any array, as a share of its norm.

    A gradient that is 0 but for rounding, like that of attention's key bias, has no norm to go by.
    """
    pairs = [*zip(*map(jax.tree.leaves, jax.device_get((got, expected))), strict=True)]
    floor = 1e-3 * max(np.linalg.norm(stock) for _, stock in pairs[1:])
    errors = [np.linalg.norm(a - b) / max(np.linalg.norm(b), floor) for a, b in pairs]
    return float(np.max(errors))


def checked(program: Program, allowance: float) -> dict[str, Any]:
    """How far the loss and the gradients are from stock's, and the kinds of saving in use."""
    arguments = jax.jit(program.arguments)(jax.random.PRNGKey(0))
    if program.specs is not None:
        mesh = jax.make_mesh(*MESH)
        shardings = jax.tree.map(lambda s: jax.NamedSharding(mesh, s), program.specs(*arguments))
        arguments = jax.device_put(arguments, shardings)
    expected = jax.jit(jax.value_and_grad(program.loss))(*arguments)
    if not np.median([np.linalg.norm(each) for each in jax.tree.leaves(expected[1])]) > 0:
        raise AssertionError("most of the gradients are 0, so they would prove nothing")
    errors, means = [], set()
    for loss, forcing in _forced(program, allowance):
        jax.clear_caches()  # Or the plan from before would be used again.
        with forcing, listening() as plans:
            errors.append(_distance(jax.jit(jax.value_and_grad(loss))(*arguments), expected))
        means.update(_means(plans.values()))
    if not np.max(errors) <= TOLERANCE:
        raise AssertionError(f"the gradients differ from stock's by {errors}")
    return {"error": max(errors[:-1]), "means": sorted(means)}
