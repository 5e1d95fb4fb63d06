"""A report with an optimiser is that of the whole step, as a user writes it."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from jaxops._report.compiler import total_bytes

pytestmark = pytest.mark.usefixtures("quick_compile")
KERNEL_BYTES = 4 * 256 * 256


def arguments(**options):
    def array(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32, **options)

    return {"kernel": array(256, 256), "bias": array(256)}, array(512, 256)


def loss(parameters, x):
    return jnp.tanh(x @ parameters["kernel"] + parameters["bias"]).var()


def test_the_totals_are_those_of_a_step_by_hand():
    optimizer, (parameters, x) = optax.adam(1e-3), arguments()

    def step(parameters, state, x):
        value, gradients = jax.value_and_grad(loss)(parameters, x)
        updates, state = optimizer.update(gradients, state, parameters)
        return optax.apply_updates(parameters, updates), state, value

    def by_hand(donated):
        state = jax.eval_shape(optimizer.init, parameters)
        return total_bytes(
            jax.jit(step, donate_argnums=donated).lower(parameters, state, x).compile()
        )

    report = jaxops.report(loss, parameters, x, optimizer=optimizer)
    assert (report.total_bytes, report.undonated_bytes) == (by_hand((0, 1)), by_hand(()))
    size, parts = KERNEL_BYTES + 4 * 256, report.breakdown
    assert [*parts.values()][:3] == [size, 2 * size + 4, size]
    assert sum(parts.values()) == report.total_bytes
    assert "of optimiser state" in str(report) and "Without donation" in str(report)
    fitted = jaxops.fit(loss, parameters, x, optimizer=optimizer)
    assert fitted.total_bytes == report.total_bytes


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("optimizer", "kernels"),
    [
        (optax.sgd(0.1), 0),
        (optax.masked(optax.adam(1e-3), {"kernel": False, "bias": True}), 0),
        (optax.MultiSteps(optax.adam(1e-3), 4), 3),
        (optax.chain(optax.adam(1e-3), optax.contrib.reduce_on_plateau()), 2),
        (optax.lbfgs(memory_size=2), 7),
    ],
    ids=["no state", "a mask", "accumulation", "the loss", "a line search"],
)
def test_any_transformation(optimizer, kernels):
    (report,) = jaxops.compare({"": loss}, *arguments(), optimizer=optimizer).values()
    assert report.breakdown["optimiser state"] // KERNEL_BYTES == kernels


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_the_state_is_sharded_as_the_parameters_are(axis_type):
    mesh = jax.sharding.AbstractMesh((4,), ("fsdp",), (axis_type,))
    parameters, x = arguments(sharding=jax.NamedSharding(mesh, P("fsdp")))
    report = jaxops.report(
        lambda p, x: (p["kernel"] ** 2).sum() * p["bias"].sum() * x.sum(),
        parameters,
        x,
        optimizer=optax.adam(1e-3),
        target="cpu",
    )
    state = 2 * (KERNEL_BYTES + 4 * 256) // 4 + 4
    assert report.breakdown["optimiser state"] == state
    assert report.total_bytes - report.temp_bytes < 1.5 * state + 4 * x.size // 4 + 256


def test_of_a_module_it_gets_only_the_trained_variables():
    nnx = pytest.importorskip("flax.nnx")
    model = nnx.eval_shape(lambda: nnx.LoRALinear(256, 256, lora_rank=4, rngs=nnx.Rngs(0)))
    only_b = functools.partial(nnx.map_state, lambda path, _: path[-1] == "lora_b")
    options = {"optimizer": optax.masked(optax.trace(0.9), only_b)}
    lora = nnx.DiffState(0, nnx.LoRAParam)
    report = jaxops.report(lambda m, x: m(x).var(), model, arguments()[1], argnums=lora, **options)
    assert [*report.breakdown.values()][:2] == [2 * 4 * 256 * 4, 4 * 256 * 4]


def test_anything_else_is_named():
    with pytest.raises(TypeError, match=r"report: optimizer must be an optax .*; got function"):
        jaxops.report(loss, *arguments(), optimizer=optax.adam)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("target", ["T4", "a10g", "L40S", "a100-40gb"])
def test_the_rented_cards_compile(target, gpu_compiler):
    report = jaxops.report(loss, *arguments(), target=target)
    assert report.target == target.lower() and report.temp_bytes >= 4 * 512 * 256
