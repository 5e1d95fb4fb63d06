"""The scheduler, on a network of two layers. A schedule is written as its steps' names."""

import jax
import jax.numpy as jnp
import pytest

from jaxops._lean import pipeline
from jaxops._lean.cost.target import Target
from jaxops._lean.graph.work import Work
from jaxops._lean.plan import Region
from jaxops._lean.schedule.order import Scheduler
from jaxops._lean.search.repeats import Repeats

X = jax.ShapeDtypeStruct((1024, 64), jnp.float32)
W = jax.ShapeDtypeStruct((64, 64), jnp.float32)


def network(w, v, x):
    return jnp.sin(x @ w) @ v


def gated(w, v, x):
    hidden = x @ w
    return jax.lax.select(hidden > 0, hidden, jnp.zeros_like(hidden)) @ v


def schedules(function, repeat, argnums=(0, 1)):
    """Both passes, if the steps named in ``repeat`` are repeated. None leaves them to JAX."""
    joint = pipeline.differentiate(jax.make_jaxpr(function)(W, W, X), argnums)
    region = Region(Target(joint.derivatives.mesh), None, Work(joint.flops))
    steps = [step for step in joint.forward.steps[:-1] if step.name in (repeat or ())]
    fates = None if repeat is None else Repeats(joint, region).fates(steps)
    scheduler = Scheduler(joint, region)
    backward = scheduler.backward(joint.whole_backward, fates)
    return scheduler.forward(backward, fates), backward


def names(graph):
    kept = (step.name for step in graph.steps if step.name not in ("transpose", "broadcast_in_dim"))
    return " ".join(kept).replace("dot_general", "dot")


def makers(values):
    return sorted(value.step.name for value in values if value.step)


def test_jax_s_own_plan_has_no_barrier():
    forward, backward = schedules(network, None)
    assert names(forward) == "dot sin cos dot"
    assert names(backward.graph) == "dot dot mul dot"
    assert makers(backward.saved) == ["cos", "sin"]


def test_a_repeat_comes_just_before_its_reader_and_after_a_barrier():
    forward, backward = schedules(network, {"sin", "cos"})
    assert names(forward) == "dot sin dot"
    assert names(backward.graph) == "barrier sin dot barrier dot barrier cos mul dot"
    assert makers(backward.saved) == ["dot_general"]


def test_a_repeat_waits_for_the_cotangent_of_its_own_layer():
    _, backward = schedules(network, {"sin", "cos"})
    first, *_, last = (step for step in backward.graph.steps if step.name == "barrier")
    (hidden,) = (value for value in backward.saved if value.step)
    assert first.inputs == [backward.graph.inputs[-1], hidden]
    assert makers(last.inputs) == ["dot_general"] * 2
    assert hidden in last.inputs


def test_a_repeated_product_leaves_only_the_arguments():
    _, backward = schedules(network, {"dot_general", "sin", "cos"})
    assert names(backward.graph).startswith("barrier dot sin dot")
    assert makers(backward.saved) == []


def test_a_saved_array_is_made_before_the_next_product():
    forward, _ = schedules(network, ())
    assert names(forward) == "dot sin cos barrier dot"


def test_a_mask_is_packed_early_and_unpacked_late():
    forward, backward = schedules(gated, {"broadcast_in_dim"}, argnums=(0,))
    assert names(forward) == "dot gt pack select_n barrier dot"
    assert names(backward.graph) == "dot barrier unpack select_n dot"
    assert [value.bytes for value in backward.saved if value.step] == [X.size // 8]


@pytest.mark.parametrize("repeat", [None, (), ("cos",), ("dot_general", "sin", "cos")], ids=str)
def test_each_step_reads_only_what_is_there(repeat):
    forward, backward = schedules(network, repeat)
    assert set(backward.saved) <= set(forward.outputs)
    for graph in (forward, backward.graph):
        made = set(graph.inputs)
        for step in graph.steps:
            assert all(value in made or value.constant is not None for value in step.inputs)
            made.update(step.outputs)
        assert set(graph.outputs) <= made
