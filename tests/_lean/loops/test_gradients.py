"""A scan in nested loops gives stock JAX's values and derivatives, however it is split."""

import contextlib
import functools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import P, lax
from jax.sharding import AxisType

import jaxops
from jaxops._base.packing import Packed
from jaxops._lean.loops import host
from jaxops._lean.loops.split import Split
from jaxops._lean.plans import listening
from tests.helpers import matrix_cell, normal
from tests.support import programs
from tests.support.lean import (
    assert_close,
    assert_close_to_stock,
    each_flag,
    in_nested_loops,
    loops_in,
    results,
    tiles_in,
    with_flag,
    with_small_tiles,
)
from tests.tiers import examples

pytestmark = pytest.mark.usefixtures("quick_compile")
LENGTH, SPLIT = 11, Split((2, 2, 2), 3)


@pytest.fixture(autouse=True)
def _in_float64():
    with jax.enable_x64(True):
        yield


def arguments():
    return normal((8, 8), (4, 8), (LENGTH, 4, 8), dtype=float)


def check(function, *args, through=results, split=SPLIT, position=-1, **choices):
    with in_nested_loops(split, position, **choices), listening() as plans:
        ours = through(jaxops.lean(function, recompute=1), *args)
    assert loops_in(plans.values())
    assert_close(ours, through(function, *args), 1e-11)


def cell(w, h, x):
    return jnp.tanh(h @ w / 3 + x) * jax.nn.sigmoid(w[0])


def recurrent(w, h, xs, **options):
    last, ys = lax.scan(lambda h, x: (cell(w, h, x), jnp.sin(h)), h, xs, **options)
    return last + ys


def with_a_key_and_a_counter(w, h, xs):
    def step(carry, _):
        h, key, count = carry
        key, own = jax.random.split(key)
        h = cell(w, h, xs[count]) * jax.random.bernoulli(own, 0.8, h.shape)
        return (h, key, count + 1), own

    (h, *_), keys = lax.scan(step, (h, jax.random.key(0), 0), length=LENGTH)
    return h + jax.random.normal(keys[3], h.shape)


def with_a_log(w, h, xs):
    def step(index, carry):
        h = cell(w, carry[0], xs[index])
        return h, carry[1].at[index].set(h)

    return lax.fori_loop(0, LENGTH, step, (h, jnp.zeros_like(xs)))[1]


def with_carries_that_change_places(w, h, xs):
    """The last is replaced by a constant, so only the first step gives it a gradient."""

    def step(carry, x):
        first, second, third, once = carry
        return (second, third, cell(w, first, x + once), jnp.ones_like(once)), None

    return lax.scan(step, (h, jnp.zeros_like(h), h * h, w[:4]), xs)[0][0]


def with_an_unused_singular_carry(w, h, xs):
    def step(carry, x):
        return (cell(w, carry[0], x), jnp.sqrt(carry[1] * (x + abs(x)))), jnp.sqrt(x + abs(x))

    return lax.scan(step, (h, h * h), xs)[0][0]


def with_steps_that_fail_on_padding(w, h, xs):
    def step(h, pair):
        scale, row = pair
        return cell(w, h, jnp.log(scale) * w.at[row].get(mode="fill")), None

    return lax.scan(step, h, (1 + xs**2, jnp.arange(LENGTH) % 8))[0]


def with_constant_results(w, h, xs):
    def step(carry, x):
        return (cell(w, carry[0] * carry[1], x), 0.5, True), (2.0, x > 0, w[0], x)

    (h, *_), (twos, masks, rows, same) = lax.scan(step, (h, 1.0, False), xs)
    return h * twos.sum() + masks * same * rows[:, None]


def with_a_branch(w, h, xs):
    def step(h, x):
        return lax.cond(x[0, 0] > 0, cell, lambda w, h, x: jnp.sin(h), w, h, x), None

    return lax.scan(step, h, xs)[0]


@jax.custom_vjp
def _odd(x):
    return jnp.sin(x)


# Under a gradient JAX takes the forward rule's result, and not the function's.
_odd.defvjp(lambda x: (jnp.cos(x), x), lambda x, g: (g * jnp.tanh(x),))


def looping(step):
    return lambda w, h, xs: lax.scan(lambda h, x: (step(w, h, x), None), h, xs)[0]


DOTS = jax.checkpoint_policies.dots_saveable
LOOPS = {
    "stacked results": recurrent,
    "reversed": functools.partial(recurrent, reverse=True),
    "unrolled": functools.partial(recurrent, unroll=3),
    "all unrolled": functools.partial(recurrent, unroll=True, reverse=True),
    "map": lambda w, h, xs: lax.map(functools.partial(cell, w, h), xs),
    "nested": looping(lambda w, h, x: looping(cell)(w, h, jnp.stack([x] * LENGTH))),
    "a key and a counter": with_a_key_and_a_counter,
    "a log": with_a_log,
    "carries that change places": with_carries_that_change_places,
    "an unused singular carry": with_an_unused_singular_carry,
    "steps that fail on padding": with_steps_that_fail_on_padding,
    "constant results": with_constant_results,
    "a branch": with_a_branch,
    "a custom rule": looping(lambda w, h, x: _odd(cell(w, h, x))),
    "a solve": looping(lambda w, h, x: jnp.linalg.solve(w + 9 * jnp.eye(8), (h * x).T).T + x),
    "complex numbers": lambda w, h, xs: abs(looping(cell)(w * 0.3j, h + 0j, xs / 9)),
    "a checkpoint": looping(jax.checkpoint(cell)),
    "a policy": looping(jax.checkpoint(cell, policy=DOTS)),
    "in a checkpoint": jax.checkpoint(recurrent),
    "one of our ops": looping(lambda w, h, x: jaxops.relu(cell(w, h, x))),
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", LOOPS)
def test_each_kind_of_loop(name):
    # Under its last plan a map saves nothing, and has no need of nested loops.
    check(LOOPS[name], *arguments(), position=0 if name == "map" else -1)


ON_THE_HOST = {"residuals": Split((9,), 2), "states": Split((11, 1), 0)}
SUBTLE = "reversed", "carries that change places", "an unused singular carry"


@pytest.mark.parametrize("split", ON_THE_HOST.values(), ids=ON_THE_HOST)
@pytest.mark.parametrize("name", [matrix_cell(n, id=n, quick=n in SUBTLE) for n in LOOPS])
def test_with_stacks_on_the_host_and_another_plan_for_the_tail(name, split):
    check(LOOPS[name], *arguments(), split=split, position=0, tail_position=-1, overlaps=True)


@pytest.mark.parametrize("overlaps", [True, False])
def test_with_packed_masks_on_the_host(overlaps):
    clipped = looping(lambda w, h, x: jnp.clip(cell(w, h, x), -0.3, 0.3))
    args = normal((64, 64), (64, 64), (LENGTH, 64, 64), dtype=float)  # Small masks are not packed.
    with mock.patch.object(host, "to_host", wraps=host.to_host) as to_host:
        check(clipped, *args, split=ON_THE_HOST["residuals"], overlaps=overlaps)
    assert any(isinstance(call.args[0], Packed) for call in to_host.call_args_list)


def total(function):
    return lambda *args: jnp.sin(function(*args)).sum()


TRANSFORMS = {
    "eager": lambda f, *args: jax.grad(total(f), (0, 1, 2))(*args),
    "one argument": lambda f, *args: jax.jit(jax.grad(total(f), 2))(*args),
    "jvp": lambda f, *args: jax.jit(lambda *a: jax.jvp(f, a, a))(*args),
    "jvp of grad": lambda f, *args: jax.jit(lambda *a: jax.jvp(jax.grad(total(f)), a, a))(*args),
    "grad of grad": lambda f, *args: results(jax.grad(total(f)), *args),
    "vmap of grad": lambda f, w, h, xs: jax.jit(jax.vmap(jax.grad(total(f)), (None, 0, None)))(
        w, jnp.stack([h, -h]), xs
    ),
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_each_transformation(name):
    check(recurrent, *arguments(), through=TRANSFORMS[name])


@pytest.mark.full
@each_flag
def test_under_jax_s_next_defaults(flag):
    def through(function, *args):
        with with_flag(flag if hasattr(function, "__wrapped__") else None):
            return results(function, *args)

    check(recurrent, *arguments(), through=through)


def test_a_body_in_tiles():
    def loss(w, h, xs):
        def step(h, x):
            return cell(w, h, x), jax.nn.logsumexp(jnp.tile(h, (9, 1)) @ jnp.tile(w, 9), -1).mean()

        return lax.scan(step, h, xs)[1]

    with with_small_tiles(), in_nested_loops(SPLIT), listening() as plans:
        ours = results(jaxops.lean(loss, recompute=1), *arguments())
    (loop,) = loops_in(plans.values())
    assert tiles_in(loop.children)
    assert_close(ours, results(loss, *arguments()), 1e-11)


@pytest.mark.parametrize(
    ("kind", "is_in_scope"),
    [(AxisType.Auto, True), (AxisType.Auto, False), (AxisType.Explicit, True)],
)
def test_on_a_mesh(kind, is_in_scope):
    mesh = jax.make_mesh((4,), ("a",), (kind,), devices=jax.devices("cpu"))
    pairs = zip(arguments(), (P(), P("a"), P(None, "a")), strict=True)
    placed = [jax.device_put(x, jax.NamedSharding(mesh, spec)) for x, spec in pairs]
    with jax.set_mesh(mesh) if is_in_scope else contextlib.nullcontext():
        check(recurrent, *placed, through=lambda f, *a: jax.jit(jax.grad(total(f), (0, 1, 2)))(*a))


def test_with_stacked_keys_on_each_device():
    def per_device(w, h, xs):
        def step(carry, x):
            key, own = jax.random.split(carry[1])
            return (cell(w, carry[0], x), key), own

        key = jax.random.fold_in(jax.random.key(0), lax.axis_index("a"))
        (h, _), keys = lax.scan(step, (h, key), xs)
        return h * jax.random.normal(keys[5], h.shape)

    check(on_each_device(per_device), *arguments())


def on_each_device(function):
    mesh = jax.make_mesh((4,), ("a",), (AxisType.Auto,), devices=jax.devices("cpu"))
    return jax.shard_map(
        function, mesh=mesh, in_specs=(P(), P("a"), P(None, "a")), out_specs=P("a")
    )


def test_with_an_exchange_between_devices():
    def step(w, h, x):
        return cell(w, lax.ppermute(h, "a", [(i, (i + 1) % 4) for i in range(4)]), x)

    check(on_each_device(looping(step)), *arguments())


@pytest.mark.parametrize("place", ["the body", "a forward rule", "a backward rule"])
def test_an_effect_happens_once(place):
    calls = []

    def note(x, here):
        if here == place:
            jax.debug.callback(lambda _: calls.append(1), x)
        return x

    noted = jax.custom_vjp(lambda x: x)
    noted.defvjp(
        lambda x: (note(x, "a forward rule"), None), lambda _, g: (note(g, "a backward rule"),)
    )
    function = looping(lambda w, h, x: noted(note(cell(w, h, x), "the body")))
    with in_nested_loops(SPLIT):
        jax.block_until_ready(results(jaxops.lean(function, recompute=1), *arguments()))
    jax.effects_barrier()
    assert len(calls) == LENGTH


def test_a_generator_with_a_hidden_state_is_not_run_again():
    function = looping(lambda w, h, x: cell(w, h, x * lax.rng_uniform(0.0, 1.0, x.shape)))
    with in_nested_loops(SPLIT), listening() as plans:
        jax.make_jaxpr(jax.grad(total(jaxops.lean(function, recompute=1))))(*arguments())
    assert plans and not loops_in(plans.values())


def test_jax_s_checkers_find_no_fault():
    def noisy(w, h, xs):
        def step(h, key):
            return cell(w, h, jax.random.normal(key, h.shape)), None

        return lax.scan(step, h, jax.random.split(jax.random.key(0), LENGTH))[0]

    with jax.debug_key_reuse(True), jax.checking_leaks():
        check(recurrent, *arguments())
        with in_nested_loops(SPLIT):
            ours = results(jaxops.lean(noisy, recompute=1), *arguments())
        assert_close(ours, results(noisy, *arguments()), 1e-11)


@pytest.mark.full
def test_flax_s_and_haiku_s_loops():
    linen = pytest.importorskip("flax.linen", reason="needs the extra flax")
    nnx, hk = pytest.importorskip("flax.nnx"), pytest.importorskip("haiku")
    key, (_, h, xs) = jax.random.key(0), arguments()

    def through(function, *args):
        return jax.jit(jax.grad(total(function)))(*args)

    rnn = linen.RNN(linen.LSTMCell(8, param_dtype=float), time_major=True, reverse=True)
    check(rnn.apply, rnn.init(key, xs), xs, through=through)

    gru = hk.transform(lambda xs: hk.dynamic_unroll(hk.GRU(8), xs, h)[0])
    check(gru.apply, gru.init(key, xs), key, xs, through=through)

    def scanned(parameters, others):
        @nnx.scan(in_axes=(nnx.StateAxes({...: nnx.Carry}), nnx.Carry, 0), out_axes=nnx.Carry)
        def step(model, h, x):
            return jnp.tanh(model(h) + x)

        return step(nnx.merge(structure, parameters, others, copy=True), h, xs)

    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(8, 8, param_dtype=float, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
    )
    structure, *state = nnx.split(model, nnx.Param, ...)
    check(scanned, *state, through=through)


CASES = st.fixed_dictionaries(
    {
        "body": programs.programs(depth=1, longest=4),
        "lengths": st.lists(st.integers(1, 3), min_size=1, max_size=3).map(tuple),
        "tail": st.integers(0, 2),
        "position": st.integers(0, 2),
        "tail_position": st.none() | st.integers(0, 2),
        "overlaps": st.none() | st.booleans(),
        "reverse": st.booleans(),
        "unroll": st.integers(1, 2),
        "result": st.integers(0, 1),
    }
)


def check_random(case):
    split = Split(case["lengths"], case["tail"])

    def function(x, y, key, is_stock=False, wrap=lambda step: step):
        @wrap
        def step(carry, pair):
            (state, key), (scale, shift) = carry, pair
            key, own = jax.random.split(key)
            out = programs.run(case["body"], state * scale, y + shift, own, is_stock)
            # A body may ignore the state, and would then have nothing to save.
            return (jnp.tanh(out + state / 2), key), (out * state).mean(0)

        length, options = math.prod(split.lengths) + split.tail, ("reverse", "unroll")
        slices = jnp.cos(x[:length]), y[:length] / 8
        (last, _), means = lax.scan(step, (x, key), slices, **{n: case[n] for n in options})
        return (last, means)[case["result"]]

    args = *normal(*[(programs.SIDE,) * 2] * 2, dtype=float), jax.random.key(0)
    choices = {name: case[name] for name in ("position", "tail_position", "overlaps")}
    with in_nested_loops(split, **choices), listening() as plans:
        ours = results(jaxops.lean(function, recompute=1), *args)
    assert loops_in(plans.values())
    stock = functools.partial(function, is_stock=True)
    assert_close_to_stock(ours, stock, args, 1e-10, functools.partial(stock, wrap=jax.checkpoint))


@examples(quick=2, full=60)
@given(CASES)
def test_random_loops(case):
    check_random(case)
