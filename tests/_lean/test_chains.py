"""An unrolled chain with no products is segmented under the allowance."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxops
from jaxops._lean.graph.jaxprs import from_jaxpr
from jaxops._lean.graph.work import Work, total
from jaxops._report.compiler import peak_bytes
from tests.helpers import WITH_BARRIERS, normal
from tests.support.lean import assert_agrees, plan_of, repeated_by, taking_plan
from tests.support.long_loops import laplacian

LENGTH, FIELD = 36, jax.ShapeDtypeStruct((128, 128), jnp.float32)
# By the primitive that takes the time.
STEPS = {
    "concatenate": lambda u, p: u + jnp.tanh(p) / 10 * laplacian(u) - u**3 / 100,
    "scatter-add": lambda u, p: u.at[1:-1].add(jnp.sin(p[2:] * (u[2:] + u[:-2] - 2 * u[1:-1])) / 8),
    "fft": lambda u, p: jnp.sin(jnp.fft.irfft(jnp.fft.rfft(u * p) * 0.9j)),
    "sort": lambda u, p: jnp.sort(jnp.tanh(u * p)) + u / 10,
    "lu": lambda u, p: jnp.linalg.solve(4 * jnp.eye(len(u)) + jnp.tanh(u) / len(u), p),
}


def chain(step, length=LENGTH):
    def loss(parameter, field):
        for _ in range(length):
            field = step(field, parameter)
        return jnp.mean(field**2)

    return loss


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=WITH_BARRIERS) if name == "sort" else name for name in STEPS]
)
def test_it_needs_less_than_one_array_for_each_step(name):
    """Without segments each of these keeps one to four."""
    step = jax.jit(jax.value_and_grad(jaxops.lean(chain(STEPS[name]), recompute=1 / 3)))
    assert peak_bytes(step.lower(FIELD, FIELD).compile()) <= 0.75 * LENGTH * 4 * FIELD.size


@pytest.mark.full
@WITH_BARRIERS
def test_with_a_stacked_input_and_a_record_of_each_step():
    def loss(parameter, field, forces):
        rows = []
        for force in forces:
            field = STEPS["concatenate"](field + force, parameter)
            rows.append(field[5])
        return jnp.stack(rows).var()

    step = jax.jit(jax.value_and_grad(jaxops.lean(loss, recompute=1 / 3)))
    compiled = step.lower(FIELD, FIELD, FIELD.update(shape=(LENGTH, *FIELD.shape))).compile()
    assert peak_bytes(compiled) <= 0.75 * LENGTH * 4 * FIELD.size


@pytest.mark.one_in(5)
@pytest.mark.usefixtures("quick_compile")
@pytest.mark.parametrize("name", STEPS)
def test_its_gradient_is_stock_s(name):
    with jax.enable_x64(True), taking_plan(-1):
        loss, args = chain(STEPS[name], 13), normal((64, 64), (64, 64), dtype=float)
        assert repeated_by(plan_of(loss, *args, recompute=1 / 3)).get(name)
        assert_agrees(loss, *args, recompute=1 / 3, tolerance=1e-11)


@pytest.mark.parametrize(("recompute", "least", "most"), [(0, 0, 0), (0.1, 0.2, 0.3), (1, 0.7, 1)])
def test_the_share_of_the_ffts_that_run_again(recompute, least, most):
    plan = plan_of(chain(STEPS["fft"]), FIELD, FIELD, recompute=recompute)
    assert least <= repeated_by(plan).get("fft", 0) / (2 * LENGTH) <= most


def sorted_by_key(u, p):
    return lax.sort((u * p, u), num_keys=1)[1]


def in_a_branch(u, p):
    order = lax.cond(p[0, 0] > 0, jnp.argsort, lambda u: jnp.argsort(-u), lax.stop_gradient(u))
    return u * order


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("sort", sorted_by_key),
        ("cond", in_a_branch),
        ("scatter", lambda u, p: u.at[jnp.arange(128) // 2].set(u * p)),
    ],
)
def test_what_could_send_a_gradient_to_another_element_is_never_repeated(name, step):
    loss = chain(lambda u, p: jnp.sin(p * step(u, p)), 13)
    with taking_plan(-1):
        repeated = repeated_by(plan_of(loss, FIELD, FIELD, recompute=1))
    assert repeated and name not in repeated


def test_a_norm_an_activation_and_dropout_are_no_chain():
    def loss(kernel, x):
        hidden = jax.nn.gelu(jax.nn.standardize(x @ kernel) * kernel[0])
        return (hidden * jax.random.bernoulli(jax.random.key(0), 0.9, x.shape) @ kernel).sum()

    assert not plan_of(loss, FIELD, FIELD).joint.links


@pytest.mark.parametrize(
    ("function", "passes"),
    [
        (jnp.transpose, 0),
        (jnp.sin, 1),
        (jnp.sort, 7),
        (jnp.fft.rfft2, 14 * 65 / 64),
        (lambda x: lax.linalg.cholesky(x, symmetrize_input=False), 8),
        (lambda x: lax.scan(lambda x, _: (jnp.sin(x), None), x, length=5)[0], 5),
    ],
    ids=["a view", "elementwise", "sort", "fft", "cholesky", "scan"],
)
def test_the_model_of_time(function, passes):
    steps = from_jaxpr(jax.make_jaxpr(function)(FIELD)).steps
    largest = max(step.work.traffic for step in steps)
    assert largest == passes * 4 * FIELD.size and total(s.work for s in steps).flops == 0


def test_cheap_steps_never_pay_for_products():
    assert not Work(flops=2).is_within(Work(flops=1, traffic=10**9))
