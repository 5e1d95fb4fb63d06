"""What nested loops gain, and what they spend."""

import functools

import jax
import jax.numpy as jnp
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import P, lax
from jax.sharding import AxisType

import jaxops
from jaxops._report.compiler import peak_bytes
from jaxops._report.measure import live_product_flops
from tests.helpers import NEWEST
from tests.support.communication import communicated_bytes
from tests.support.lean import equations, loops_in, plan_of, without_tiles
from tests.support.long_loops import PROGRAMS, array, nested_by_hand

floats = functools.partial(array, jnp.float32)


def step_of(loss, types, recompute=None, argnums=0):
    function = loss if recompute is None else jaxops.lean(loss, recompute=recompute)
    return jax.jit(jax.value_and_grad(function, argnums)).trace(*types)


def peak_of(*args, **kwargs):
    return peak_bytes(step_of(*args, **kwargs).lower().compile())


def program(name, steps, scan=lax.scan):
    loss, types = PROGRAMS[name](steps, 4)
    return functools.partial(loss, scan), types


@pytest.mark.full
@NEWEST
@pytest.mark.parametrize(
    ("name", "recompute", "most"),
    [
        ("recurrent", 1 / 3, 150),
        ("recurrent", 2 / 3, 70),
        ("wave", 1 / 3, 230),
        ("wave", 2 / 3, 100),
    ],
)
def test_the_peak_for_an_h100(name, recompute, most, gpu_compiler):
    loss, types = PROGRAMS[name]()
    lean = jaxops.lean(functools.partial(loss, lax.scan), recompute=recompute)
    assert jaxops.report(lean, *types, target="h100").temp_bytes <= most * 2**20


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_needs_less_than_nesting_by_hand(name):
    assert peak_of(*program(name, 1009), 1 / 3) < peak_of(*program(name, 1009, nested_by_hand))


@pytest.mark.one_in(3)
@pytest.mark.parametrize(("recompute", "root"), [(1 / 3, 2), (0.66, 3), (1, 4)])
def test_each_third_adds_a_root_and_the_program_does_not_grow(recompute, root):
    short, long = (step_of(*program("wave", steps), recompute) for steps in (4096, 409_597))
    peaks = [peak_bytes(step.lower().compile()) for step in (short, long)]
    assert peaks[1] <= 1.1 * 100 ** (1 / root) * peaks[0]
    assert len([*equations(long.jaxpr)]) == len([*equations(short.jaxpr)])


def test_no_loop_runs_again_without_an_allowance():
    loss, types = program("wave", 1000)
    assert not loops_in([plan_of(loss, *types)])


@pytest.mark.parametrize("recompute", [0.1, 1 / 3, 0.5, 2 / 3])
def test_it_keeps_to_the_allowance_with_or_without_products(recompute):
    loss, types = program("wave", 1000)
    (loop,) = loops_in([plan_of(loss, *types, recompute=recompute)])
    assert min(3 * recompute, 1) - 0.05 <= loop.split.repeated / 1000 <= 3 * recompute

    def trained(kernel, x):
        return lax.scan(lambda x, _: (jnp.tanh(x @ kernel), None), x, length=1000)[0].sum()

    steps = (step_of(trained, [floats(64, 64)] * 2, each) for each in (None, recompute))
    stock, ours = map(live_product_flops, steps)
    assert stock < ours <= (1 + recompute) * stock


@pytest.mark.parametrize(("steps", "extra"), [(16, 1 / 3), (1000, 1 / 2)])
def test_with_frozen_weights_only_a_long_loop_gets_a_whole_pass_for_a_third(steps, extra):
    loss, types = program("ode", steps)
    stock, ours = (jaxops.report(f, *types) for f in (loss, jaxops.lean(loss, recompute=1 / 3)))
    assert ours.plan.extra_flops == pytest.approx(ours.product_flops / stock.product_flops - 1)
    assert 0.8 * extra < ours.plan.extra_flops <= extra


STATE = floats(128, 128)
STATE_BYTES = 4 * STATE.size


def mixed(state, rate):
    return jnp.sin(rate * jnp.roll(state, (1, 1), (0, 1)))


@pytest.mark.one_in(3)
@pytest.mark.parametrize(("outer", "inner"), [(4, 2500), (100, 100), (2500, 4)])
def test_loops_inside_loops_keep_the_root_of_all_their_steps(outer, inner):
    def loss(rate, state):
        def frame(state, _):
            return lax.fori_loop(0, inner, lambda _, state: mixed(state, rate), state), state.mean()

        return lax.scan(frame, state, length=outer)[1].sum()

    assert peak_of(loss, [STATE] * 2, 1 / 3) <= 2.6 * (outer * inner) ** 0.5 * STATE_BYTES


def gated(state, rate):
    gate = jax.nn.sigmoid(state @ rate)
    return gate * state + jnp.sin(state[:, :2] @ rate[:2]) * jnp.cos(state @ rate.T)


SEVERAL = {
    "gates": gated,
    "a large product": lambda state, rate: 0.9 * state + jnp.tanh(state @ rate) - state.mean(0),
    "a small product": lambda state, rate: mixed(state, jnp.tanh(state[0, :4] @ rate[:4, :4])[0]),
    "no product": mixed,
}


@given(
    st.lists(st.tuples(st.sampled_from([*SEVERAL]), st.integers(64, 5000)), min_size=2, max_size=4)
)
@example([("a large product", 1009), ("a large product", 2003)])
@settings(max_examples=5)
def test_each_of_several_loops_gets_its_pass(loops):
    def loss(rate, state):
        for name, steps in loops:
            state = lax.fori_loop(0, steps, lambda _, state, f=SEVERAL[name]: f(state, rate), state)
        return state.var()

    with without_tiles():
        splits = [each.split for each in loops_in([plan_of(loss, STATE, STATE, recompute=1 / 3)])]
    lengths = [steps for _, steps in loops]
    freed = sum(split.nested - split.states - split.lengths[-1] for split in splits)
    assert sum(lengths) - freed <= 3 * len(lengths) * max(lengths) ** 0.5


def test_one_direction_of_an_rnn_does_not_take_what_the_other_needs():
    """The products of its narrow input are so cheap that either could repeat them as well."""
    linen = pytest.importorskip("flax.linen", reason="needs the extra flax")
    model = linen.Bidirectional(*(linen.RNN(linen.GRUCell(128)) for _ in "ab"), return_carry=True)

    def loss(variables, x):
        return jnp.stack(model.apply(variables, x)[0]).var()

    x = floats(32, 2000, 8)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    assert len(loops_in([plan_of(loss, variables, x, recompute=1 / 3)])) == 2


def test_a_carry_that_no_gradient_needs_is_not_kept():
    def loss(rate, state):
        def step(index, carry):
            return mixed(carry[0], rate), carry[1].at[index].set(carry[0][0])

        return jnp.sin(lax.fori_loop(0, 1024, step, (state, jnp.zeros((1024, 128))))[1]).sum()

    (loop,) = loops_in([plan_of(loss, STATE, STATE, recompute=1 / 3)])
    assert [value.shape for value in loop.way.iteration.whole.state] == [(), STATE.shape]


def test_of_its_stacked_results_only_those_that_are_read_take_memory():
    """Flax's RNN stacks every carry to find each sequence's last. One and its cotangent remain."""

    def loss(rate, state):
        def step(state, _):
            return mixed(mixed(state, rate), rate), (state, 2 * state, -state)

        return lax.scan(step, state, length=1000)[1][1][jnp.array([5, 900])].var()

    assert peak_of(loss, [STATE] * 2, 1 / 3) <= 2200 * STATE_BYTES


def test_stacked_weights_and_their_gradients_are_not_copied():
    """Each layer's weights are as large as its input. There are 36 of each."""

    def loss(kernels, x):
        return lax.scan(lambda x, w: (jax.nn.standardize(x @ w, 0), None), x, kernels)[0].var()

    assert peak_of(loss, (floats(36, 128, 128), STATE), 2 / 3) <= 20 * STATE_BYTES


def test_rows_that_never_interact_take_the_better_of_tiles_and_nested_loops():
    def loss(scales, state):
        return lax.scan(lambda state, x: (jnp.sin(state * x), None), state, scales)[0].sum()

    types = floats(1024, 512), floats(512, 512)
    assert peak_of(loss, types, 1 / 3) <= min(peak_of(loss, types, 0), 3 * 32 * 2**20)


def test_forward_mode_over_the_gradient_keeps_few_states_too():
    loss, types = program("wave", 2000)

    def product(function):
        return (
            jax.jit(lambda *args: jax.jvp(jax.grad(function), args, args)).lower(*types).compile()
        )

    assert 20 * peak_bytes(product(jaxops.lean(loss, recompute=1 / 3))) < peak_bytes(product(loss))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_on_a_mesh_each_device_keeps_its_own_part_and_sends_no_more(kind):
    def loss(kernel, state, inputs):
        _, outputs = lax.scan(lambda h, x: (jnp.tanh(h @ kernel + x), h[:, :2]), state, inputs)
        return jnp.sin(outputs).sum()

    mesh = jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices("cpu"))
    shapes = {(64, 64): P(), (1024, 64): P("a"), (900, 1024, 1): P(None, "a")}
    types = [floats(*s).update(sharding=jax.NamedSharding(mesh, p)) for s, p in shapes.items()]
    with jax.set_mesh(mesh), without_tiles():
        stock, ours = (step_of(loss, types, r).lower().compile() for r in (None, 1 / 3))
    assert peak_bytes(ours) < peak_bytes(stock) / 8
    assert communicated_bytes(ours) <= communicated_bytes(stock)


def test_the_plan_tells_of_the_loop_and_its_states():
    loss, types = program("wave", 1000)
    plan = jaxops.report(jaxops.lean(loss, recompute=1 / 3), *types).plan
    ((source, steps, (states, inner)),) = plan.loops
    assert source.startswith("long_loops.py:") and steps == 1000
    assert f"1,000 steps at {source}, as {states} × {inner} + {1000 - states * inner}" in str(plan)
    assert {row.count for row in plan.remaining[:2]} == {2 * states, inner}
