"""Saved values on the host. A CPU copies nothing, so it shows the values and a compile the gain."""

import functools
import re
import warnings

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AxisType

import jaxops
from jaxops._dispatch import proof
from jaxops._lean import guards
from jaxops._lean.emit import storage
from jaxops._lean.plan import Fate
from jaxops._lean.plans import listening
from jaxops._lean.tiles.options import Tiler
from jaxops._report.compiler import host_bytes, peak_bytes, tracing_for
from tests.helpers import matrix_cell, normal
from tests.support.lean import (
    _with_target,
    assert_close,
    equations,
    loops_in,
    tiles_in,
    with_a_host,
)
from tests.support.models.long_context import Llama

ARRAY = 65536 * 2048 * 2  # These are the bytes of each activation in a compile.


def layer(x, kernels):
    mixed = jax.nn.gelu(x @ kernels[0]) @ kernels[1]
    return x + mixed - mixed.mean(0)


def unrolled(kernels, x, layer=layer):
    return jnp.mean(functools.reduce(layer, kernels, x).astype(jnp.float32) ** 2)


def scanned(kernels, x):
    return unrolled([], lax.scan(lambda x, each: (layer(x, each), None), x, kernels)[0])


def checkpointed(kernels, x):
    return unrolled(kernels, x, jax.checkpoint(layer))


def per_shard(kernels, x):
    def mean(kernels, x):
        return lax.pmean(unrolled(kernels, x), "data")

    return jax.shard_map(mean, in_specs=(P(), P("data")), out_specs=P())(kernels, x)


def squared(tree):
    return sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(tree))


AROUND = {
    "plain": lambda g: g,
    "accumulated": lambda g: lambda w, x: lax.map(lambda x: g(w, x), jnp.stack([x, -x])),
    "mapped": lambda g: lambda w, x: jax.vmap(g, (None, 0))(w, jnp.stack([x, -x])),
    "forward over it": lambda g: lambda w, x: jax.jvp(lambda w: g(w, x), (w,), (w,))[1],
    "reverse over it": lambda g: jax.grad(lambda w, x: squared(g(w, x))),
}


def taking_turns(rows, columns):
    """Every pair, of which one in each row runs without ``--full``."""
    return [
        pytest.param(row, column, marks=[] if i % len(columns) == j else [pytest.mark.full])
        for i, row in enumerate(rows)
        for j, column in enumerate(columns)
    ]


def check(loss, *arguments, around="plain", recompute=0):
    with with_a_host(), listening() as plans:
        gradient = jax.grad(jaxops.lean(loss, offload="1GB", recompute=recompute))
        ours = jax.jit(AROUND[around](gradient))(*arguments)
    assert any(plan.work.host for plan in plans.values())
    assert_close(ours, jax.jit(AROUND[around](jax.grad(loss)))(*arguments), 1e-4)


def small_arguments():
    kernels, x = normal((6, 2, 16, 16), (512, 16))
    return kernels / 4, x


@pytest.mark.usefixtures("quick_compile")
class TestGradients:
    @pytest.mark.one_in(3)
    @pytest.mark.parametrize(("around", "loss"), taking_turns(AROUND, [unrolled, scanned]))
    def test_under_other_transformations(self, loss, around):
        check(loss, *small_arguments(), around=around)

    @pytest.mark.one_in(3)
    @pytest.mark.parametrize(
        ("loss", "axis_type"),
        taking_turns([unrolled, scanned, per_shard], [AxisType.Auto, AxisType.Explicit]),
    )
    def test_on_a_mesh(self, loss, axis_type):
        kernels, x = small_arguments()
        with jax.set_mesh(jax.make_mesh((4,), ("data",), (axis_type,))):
            check(loss, kernels, jax.device_put(x, P("data")))

    @pytest.mark.full
    def test_with_tiles_between_attention_s_kernels(self, monkeypatch):
        monkeypatch.setattr(Tiler, "beside", lambda self, _: self._others)  # No other tiles.
        attention = functools.partial(jax.nn.dot_product_attention, is_causal=True)
        model = Llama(64, 512, 4, 50, 16, 2, attention)
        *weights, tokens, _ = model.argument_types(512, jnp.float32)
        weights = jax.tree.map(lambda each: normal(each.shape)[0] / 8, weights)
        tokens = jax.random.randint(jax.random.key(0), tokens.shape, 0, 50)
        lean = jaxops.lean(model.loss, offload="1GB", recompute=1)
        sizes = {"smallest_tile": 2**12, "fewest_rows": 16, "overhead_of_wide_tiles": 99}
        with with_a_host(), _with_target(**sizes), listening() as plans:
            ours = jax.jit(jax.grad(lean))(*weights, tokens, tokens)
        (loop,) = loops_in(plans.values())
        assert loop.work.host and max(len(each.area.own) for each in tiles_in(loop.children)) > 20
        assert_close(ours, jax.jit(jax.grad(model.loss))(*weights, tokens, tokens), 1e-4)


def compiled_for_h100(loss, axis_type=None, depth=8, **options):
    mesh = axis_type and jax.sharding.AbstractMesh((4,), ("data",), (axis_type,))

    def array(shape, *spec):
        sharding = mesh and jax.NamedSharding(mesh, P(*spec))
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding)

    kernels = [(array((2048, 2048)),) * 2] * depth
    kernels = array((depth, 2, 2048, 2048)) if loss is scanned else kernels
    with tracing_for("h100", kernels, array((65536 * (4 if mesh else 1), 2048), "data")) as types:
        return jax.jit(jax.grad(jaxops.lean(loss, **options))).lower(*types).compile()


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("loss", "axis_type"),
    [
        matrix_cell(unrolled, None, id="unrolled", quick=True),
        matrix_cell(scanned, AxisType.Auto, id="scanned on a mesh", quick=True),
        matrix_cell(checkpointed, None, id="checkpointed", quick=True),
        matrix_cell(scanned, None, id="scanned", quick=False),
        matrix_cell(unrolled, AxisType.Explicit, id="unrolled on a mesh", quick=False),
        matrix_cell(per_shard, AxisType.Explicit, id="per shard", quick=False),
    ],
)
def test_an_h100_holds_less_and_its_host_computes_nothing(loss, axis_type, gpu_compiler):
    compiled = compiled_for_h100(loss, axis_type, 12, offload="60GiB")
    # Without offload, each layer's input at least is saved on the device.
    assert peak_bytes(compiled) <= 12.1 * ARRAY and host_bytes(compiled) >= 9 * ARRAY
    assert not re.search(r'HostExecute|execution_thread="host', compiled.as_text())


@pytest.mark.full
@pytest.mark.parametrize("loss", [unrolled, scanned])
def test_a_budget_is_met_within_the_host_s_limit(loss, gpu_compiler):
    compiled = compiled_for_h100(loss, memory=15 * ARRAY, offload=9 * ARRAY, recompute=0)
    assert peak_bytes(compiled) <= 15 * ARRAY and 0 < host_bytes(compiled) <= 9 * ARRAY


def plan_for(loss, link, **options):
    with _with_target(link=link, least_offloaded=1024), listening() as plans:
        step = jax.jit(jax.grad(jaxops.lean(loss, **options))).trace(*small_arguments())
    return step, next(iter(plans.values()))


@pytest.mark.parametrize("loss", [unrolled, scanned])
def test_a_fast_link_is_preferred_to_repeats_and_a_slow_one_is_not(loss):
    memory = 0.95 * plan_for(loss, 0)[1].peak
    fast, slow = (plan_for(loss, link, memory=memory, offload="1GB")[1].work for link in (1, 1e6))
    assert fast.host and not fast.time
    assert slow.flops and not slow.host


def test_a_copy_back_waits_for_the_layer_before_and_not_for_its_own():
    step, plan = plan_for(unrolled, 1.0, offload="1GB")
    assert sum(fate is Fate.OFFLOAD for fate in plan.fates.values()) >= 6
    steps = step.jaxpr.eqns
    for start, fetch in enumerate(steps):
        if fetch.primitive.name == "device_put" and "host" in fetch.invars[0].aval.str_short():
            reader = next(
                i for i, e in enumerate(steps) if any(v is fetch.outvars[0] for v in e.invars)
            )
            assert "dot_general" in [each.primitive.name for each in steps[start:reader]]


@pytest.mark.parametrize("loss", [unrolled, scanned])
def test_on_a_cpu_it_changes_nothing(loss):
    types = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((4, 2, 64, 64), (2**14, 64)))
    types = tuple(types)
    ours, plain = (jax.jit(jax.grad(jaxops.lean(loss, offload=size))) for size in ("1GB", 0))
    assert ours.lower(*types).as_text() == plain.lower(*types).as_text()


def test_a_plan_above_xla_s_cap_names_the_setting(monkeypatch):
    setting = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
    types = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((40, 2, 16, 16), (2**24, 16))]
    monkeypatch.delenv(setting, raising=False)
    with with_a_host():
        with pytest.warns(UserWarning, match=f"pins 80.0 GiB .* allows 64.0 GiB.* {setting}"):
            jax.eval_shape(jax.grad(jaxops.lean(scanned, offload="1TB")), *types)
        monkeypatch.setenv(setting, "100")
        with warnings.catch_warnings(action="error"):
            jax.eval_shape(jax.grad(jaxops.lean(scanned, offload="1TB")), *types)


class TestTheProof:
    @pytest.fixture(autouse=True)
    def _as_if_on_a_card(self, monkeypatch, _without_proofs, quick_compile):
        monkeypatch.setattr(proof, "present_card", lambda device, interpret: jax.devices()[0])
        guards._failure_on.cache_clear()
        with with_a_host():
            yield
        guards._failure_on.cache_clear()

    def trace(self, offload):
        return jax.make_jaxpr(jax.grad(jaxops.lean(scanned, offload=offload)))(*small_arguments())

    def test_it_runs_once_and_only_for_offload(self):
        self.trace(0)
        assert guards._failure_on.cache_info().misses == 0
        self.trace("1GB"), self.trace("2GB")
        assert guards._failure_on.cache_info().misses == 1

    def test_wrong_values_from_the_host_raise(self, monkeypatch):
        monkeypatch.setattr(
            storage, "to_device", lambda x, fetch=storage.to_device: 1.01 * fetch(x)
        )
        with pytest.raises(RuntimeError, match=r"offload failed its check .* elements differ"):
            self.trace("1GB")


def test_the_proof_copies_both_in_a_loop_and_outside_one(gpu_compiler):
    trial = guards._trial()
    with tracing_for("h100", trial.arrays) as types:
        program = jax.make_jaxpr(trial.kernel)(*types)
    outside, in_all = (
        sum(each.primitive.name == "device_put" for each in steps)
        for steps in (program.eqns, equations(program))
    )
    assert 0 < outside < in_all


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", [0, 1])
@pytest.mark.parametrize("loss", [unrolled, scanned])
def test_on_a_card(loss, recompute):
    kernels, x = normal((8, 2, 256, 256), (16384, 256))
    lean = jaxops.lean(loss, offload="2GiB", recompute=recompute)
    step = jax.jit(jax.grad(lean)).lower(kernels / 16, x).compile()
    assert host_bytes(step) > 0 and guards._failure_on(jax.devices()[0]) is None
    assert_close(step(kernels / 16, x), jax.jit(jax.grad(loss))(kernels / 16, x), 1e-4)
