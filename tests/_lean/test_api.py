"""``lean`` takes any function, and composes with JAX's transformations."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, io_callback

import jaxops
from tests.helpers import normal
from tests.support.lean import (
    assert_agrees,
    assert_close,
    equations,
    gradient_program,
    results,
    taking_plan,
)

pytestmark = pytest.mark.usefixtures("quick_compile")
W, X = normal((64, 64), (80, 64))


@pytest.fixture(autouse=True)
def _take_the_plan_that_repeats_most():
    with taking_plan(-1):
        yield


def network(w, x):
    for activation in (jax.nn.gelu, jax.nn.relu, jnp.tanh):
        x = activation(x @ w / 8) * (x > -1)
    return x


def loss(w, x):
    return (network(w, x) ** 2).mean()


def with_branches(w, x):
    def layer(x, scale):
        return lax.cond(scale > 0, network, lambda w, x: x * scale, w, x), x.mean()

    def block(x, scales):
        return lax.scan(layer, x, scales)

    x, means = lax.scan(block, x, jnp.array([[1.0, -2.0], [-1.0, 3.0]]), reverse=True)
    return (x**2).mean() + means.sum()


def looped(step):
    return lambda w, x: lax.scan(lambda w, x: (w - step(w, x), ()), w, jnp.stack([x, -x]))[0]


def summed(function):
    return lambda *args: (function(*args) ** 2).sum()


def mapped(function, in_axes=(None, 0)):
    return lambda w, x: jax.vmap(function, in_axes)(w, jnp.stack([x, -x]))


TRANSFORMATIONS = {
    "value": lambda f: f,
    "grad": jax.grad,
    "grad of jit": lambda f: jax.grad(jax.jit(f), (0, 1)),
    "vmap of grad": lambda f: mapped(jax.grad(f)),
    "grad of vmap": lambda f: jax.grad(summed(mapped(f))),
    "grad of vmap of jit": lambda f: jax.grad(summed(mapped(jax.jit(f)))),
    "grad of vmap of grad": lambda f: jax.grad(summed(mapped(jax.grad(f)))),
    "scan of grad": lambda f: looped(jax.grad(f)),
    "grad of scan": lambda f: jax.grad(summed(looped(f))),
    "grad of checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
    "grad of grad": lambda f: jax.grad(summed(jax.grad(f))),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (w.T, -x)),
    "jvp of grad": lambda f: lambda w, x: jax.jvp(jax.grad(f), (w, x), (w.T, -x)),
    "grad of jvp": lambda f: jax.grad(lambda w, x: jax.jvp(f, (w, x), (w.T, -x))[1]),
    "hessian": lambda f: lambda w, x: jax.hessian(lambda s: f(w * s[0], x + s[1]))(jnp.ones(2)),
    "linearize": lambda f: lambda w, x: jax.linearize(f, w, x)[1](w.T, x),
    "lean": lambda f: jax.grad(jaxops.lean(f, recompute=0.2)),
}


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("name", "function"),
    [(name, loss) for name in TRANSFORMATIONS]
    + [(name, with_branches) for name in ("grad", "grad of vmap", "jvp", "grad of grad")],
)
def test_transformations(name, function):
    functions = jaxops.lean(function, recompute=0.34), function
    with jax.enable_x64(True):
        operands = W.astype(float), X.astype(float)
        assert_close(*(jax.jit(TRANSFORMATIONS[name](f))(*operands) for f in functions), 1e-12)


def test_without_jit():
    assert_close(jax.grad(jaxops.lean(loss))(W, X), jax.grad(loss)(W, X), 1e-5)


def test_a_named_axis():
    def centered(w, x):
        return loss(w, x - lax.pmean(x @ w, "batch"))

    def total(function):
        return lambda w, x: jax.vmap(function, (None, 0), axis_name="batch")(w, jnp.stack([x, -x]))

    assert_close(*(results(total(f), W, X) for f in (jaxops.lean(centered), centered)), 1e-5)


def test_any_arguments_and_results():
    def function(tree, count, mode="sum", *, key, sizes, activation):
        x = tree["x"][: sizes[0]] * jax.random.bernoulli(key, 0.5, (sizes[0], 64))
        for _ in range(count):
            x = activation(x @ tree["w"][0] / 8)
        extras = {"mode": mode, "key": jax.random.split(key), "best": x.argmax(), "x": tree["x"]}
        return getattr(x, mode)(), (extras, None, 3, np.arange(2))

    options = {"key": jax.random.key(0), "sizes": np.array([70]), "activation": jax.nn.relu}
    (ours, (extras, *rest)), (stock, (expected, *_)) = (
        jax.grad(f, has_aux=True)({"w": [W], "x": X}, 2, mode="mean", **options)
        for f in (jaxops.lean(function), function)
    )
    assert_close(ours, stock, 1e-5)
    assert all(np.all(extras[name] == expected[name]) for name in expected)
    assert rest[:2] == [None, 3]
    assert type(rest[2]) is np.ndarray


def test_a_closure_over_tracers():
    def outer(wrap, w, x):
        return wrap(lambda scale: loss(w * scale, x))(w[0, 0]) + wrap(lambda: loss(w, 2 * x))()

    ours, stock = (results(functools.partial(outer, f), W, X) for f in (jaxops.lean, lambda f: f))
    assert_close(ours, stock, 1e-5)


ODD_FUNCTIONS = {
    "the identity": lambda w, x: w,
    "a constant": lambda w, x: jnp.ones(3),
    "linear": lambda w, x: 2 * w.T,
    "no gradient": lambda w, x: lax.stop_gradient(x @ w),
    "empty": lambda w, x: network(w, x[:0]).sum(0),
    "complex": lambda w, x: abs(jnp.fft.fft(jnp.exp(1j * x) @ w)),
    "linear algebra": lambda w, x: jnp.linalg.solve(w @ w.T / 64 + jnp.eye(64), network(w, x).T),
    "top_k": lambda w, x: lax.top_k(x @ w, 3)[0] * jax.nn.silu(w[0, :3]),
    "scatter": lambda w, x: jnp.tanh(x.at[jnp.array([1, 1, 5])].add(w[:3]) @ w / 8),
    "a counted loop": lambda w, x: lax.fori_loop(0, 2, lambda _, x: network(w, x), x),
    "an empty scan": lambda w, x: lax.scan(lambda x, _: (network(w, x), ()), x, length=0)[0],
    "a loop with no gradient": lambda w, x: network(
        w, x * lax.while_loop(lambda n: n < x.max(), lambda n: n + 1, 0)
    ),
    "a switch": lambda w, x: lax.switch(x.argmax() % 3, [network, lambda w, x: x @ w], w, x),
    "integers": lambda w, x: network(w, x) * (x.astype(jnp.int8) @ w.astype(jnp.int8)),
    "float8": lambda w, x: network(w, x.astype(jnp.float8_e4m3fn).astype(x.dtype)),
}


@pytest.mark.parametrize("name", ODD_FUNCTIONS)
def test_odd_functions(name):
    assert_agrees(ODD_FUNCTIONS[name], W, X, recompute=1)


def test_an_unused_result_with_an_infinite_slope_gives_no_nan():
    def function(w, x):
        return loss(w, x), jnp.sqrt(jax.nn.relu(x @ w) * 0)

    ours, stock = (jax.grad(f, has_aux=True)(W, X)[0] for f in (jaxops.lean(function), function))
    assert np.isfinite(ours).all()
    assert_close(ours, stock, 1e-5)


def test_a_while_loop_has_its_forward_derivative():
    def function(x):
        return lax.while_loop(lambda x: x.sum() < 1e4, lambda x: x**2 + 1, jnp.sin(x))

    assert_close(*(jax.jvp(f, (X,), (X,)) for f in (jaxops.lean(function), function)), 1e-6)
    with pytest.raises(ValueError, match="Reverse-mode differentiation does not work"):
        results(jaxops.lean(function), X)


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("in_scan", [False, True])
def test_effects_happen_once(ordered, in_scan):
    def events(wrap):
        seen = []

        def note(name, x):
            jax.debug.callback(lambda _: seen.append(name), x, ordered=ordered)

        spy = jax.custom_vjp(lambda x: x)
        spy.defvjp(lambda x: (x, ()), lambda _, g: (note("backward", g), g)[1:])

        def body(w, x):
            note("forward", x := jnp.tanh(x @ w))
            io_callback(lambda: seen.append("io"), None, ordered=ordered)
            return network(w, spy(x))

        function = summed(looped(summed(body)) if in_scan else body)
        jax.block_until_ready(jax.jit(jax.grad(wrap(function)))(W, X))
        jax.effects_barrier()
        return seen if ordered else sorted(seen)

    assert events(jaxops.lean(recompute=1)) == events(lambda f: f) != []


def test_an_unknown_primitive_is_not_repeated():
    program = gradient_program(jaxops.lean(lambda w, x: network(w, jnp.sort(x @ w))), W, X)
    names = [equation.primitive.name for equation in equations(program)]
    assert names.count("sort") == 1
    assert names.count("tanh") > 1


def test_a_checkpoint_keeps_its_promise():
    def function(w, x):
        return jax.checkpoint(network)(w, x).sum()

    _, pullback = jax.vjp(jaxops.lean(function), W, X)
    assert sum(array.size for array in jax.tree.leaves(pullback)) <= W.size + X.size


def test_a_check_still_fails():
    def function(w, x):
        checkify.check(x.sum() > 1e9, "too small")
        return loss(w, x)

    error, _ = checkify.checkify(jax.grad(jaxops.lean(function)))(W, X)
    assert "too small" in error.get()


def test_a_mutable_array_is_updated_once():
    def function(w, calls):
        calls[...] += 1
        return loss(w, X)

    gradient = jax.jit(jax.grad(jaxops.lean(function)))(W, calls := jax.new_ref(jnp.array(0)))
    assert calls[...] == 1
    assert_close(gradient, jax.grad(loss)(W, X), 1e-5)


def test_symbolic_shapes_export():
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 64"), X.dtype)
    exported = jax.export.export(jax.jit(jax.grad(jaxops.lean(loss))))(W, batch)
    assert_close(exported.call(W, X), jax.grad(loss)(W, X), 1e-5)


READERS = {
    "a branch": lambda w: X if w[0, 0] > 0 else -X,
    "a slice": lambda w: X[: (w > 2).sum()],
    "a shape": lambda w: X[0] * jnp.ones(((w[0] > 1).sum(), 1)),
    "a mask": lambda w: X[w[0].repeat(2)[:80] > 0],
    "NumPy": lambda w: X * np.asarray(w > 0).mean(),
}


@pytest.mark.parametrize("name", READERS)
def test_a_function_that_reads_values_runs_unchanged_with_a_warning(name):
    def function(w):
        return loss(w, READERS[name](w))

    with pytest.warns(UserWarning, match="jaxops.lean: fn runs unchanged"):
        assert_close(jax.grad(jaxops.lean(function))(W), jax.grad(function)(W), 0)


def test_arguments_change_once_if_the_function_runs_unchanged():
    def function(w, batch):
        batch["seen"].append(1)
        x = batch.pop("x")
        return loss(w, x) if w[0, 0] > 0 else 0.0

    with pytest.warns(UserWarning, match="runs unchanged"):
        gradient = jax.grad(jaxops.lean(function))(W, batch := {"x": X, "seen": []})
    assert batch == {"seen": [1]}
    assert_close(gradient, jax.grad(loss)(W, X), 0)


def test_an_error_in_the_function_is_raised_as_it_is():
    with pytest.raises(TypeError, match="dot_general requires contracting dimensions") as raised:
        jax.grad(jaxops.lean(loss))(W, X.T)
    assert raised.value.__context__ is None


def test_without_differentiation_it_compiles_to_the_same_work():
    ours, stock = (jax.jit(f).lower(W, X).compile() for f in (jaxops.lean(loss), loss))
    assert ours.cost_analysis() == stock.cost_analysis()


def test_it_is_a_decorator_and_works_on_methods():
    class Trainer:
        @jaxops.lean(recompute=0.1)
        def objective(self, w):
            """Its own words."""
            return loss(w, X)

    assert (Trainer.objective.__name__, Trainer.objective.__doc__) == (
        "objective",
        "Its own words.",
    )
    assert_close(jax.grad(Trainer().objective)(W), jax.grad(loss)(W, X), 1e-5)


def test_lean_itself_pickles():
    assert pickle.loads(pickle.dumps(jaxops.lean)) is jaxops.lean


@pytest.mark.parametrize("recompute", [-0.1, np.nan, np.inf, "0.1", True, [0.1], 1j])
def test_a_bad_allowance_is_refused(recompute):
    with pytest.raises((ValueError, TypeError), match=r"lean.*recompute.*got") as raised:
        jaxops.lean(loss, recompute=recompute)
    assert str(recompute) in str(raised.value)


def test_an_allowance_in_place_of_the_function_is_refused():
    with pytest.raises(TypeError, match=r"lean.*fn.*recompute is a keyword.*0\.1"):
        jaxops.lean(0.1)
