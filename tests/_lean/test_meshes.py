"""A Llama on a mesh gains on each device as it does on one, and communicates no more than stock."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jaxops
from jaxops._report.compiler import lower_for, peak_bytes
from tests.helpers import NEWEST
from tests.support.communication import communicated_bytes
from tests.support.lean import assert_close, taking_plan

pytest.importorskip("flax.linen", reason="needs the extra flax")

from tests.support.models.sharded import LAYOUTS, compile_step, llama

KINDS = {"Auto": AxisType.Auto, "Explicit": AxisType.Explicit}
QUICK = {("FSDP", "Auto", False), ("tensor", "Explicit", False), ("FSDP and tensor", "Auto", True)}
each_mesh = pytest.mark.parametrize(
    ("layout", "kind", "scan"),
    [
        pytest.param(*case, marks=() if case in QUICK else pytest.mark.full)
        for layout in [*LAYOUTS][1:]
        for kind in KINDS
        for case in ((layout, kind, False), (layout, kind, True))
    ],
)


@functools.cache
def costs(layout, kind, scan, recompute):
    """One device has a quarter of the batch, and so about as many activations as each of four."""
    tokens = 4 if layout == "one device" else 16, 128
    model = llama(layout, KINDS[kind], jax.devices("cpu"), scan=scan, tokens=tokens)
    compiled = compile_step(*model, recompute)
    return peak_bytes(compiled), communicated_bytes(compiled).total()


@pytest.mark.full
@NEWEST
@pytest.mark.parametrize("recompute", [0, 1 / 3])
@each_mesh
def test_each_device_gains_and_sends_no_more(layout, kind, scan, recompute):
    (stock, stock_sent), (ours, sent) = (costs(layout, kind, scan, r) for r in (None, recompute))
    alone = [costs("one device", "Auto", scan, r)[0] for r in (None, recompute)]
    assert stock - ours >= 0.95 * (alone[0] - alone[1]) > stock / 4
    assert 0 < sent <= stock_sent


@pytest.mark.one_in(3)
@pytest.mark.usefixtures("quick_compile")
@each_mesh
def test_the_gradients_are_stock_s(layout, kind, scan):
    model = llama(layout, KINDS[kind], jax.devices("cpu"), scan=scan, tokens=(8, 32), depth=2)
    random = np.random.default_rng(0)

    def filled(like):
        is_float = like.dtype == np.float32
        array = (
            random.normal(size=like.shape) / 8 if is_float else random.integers(99, size=like.shape)
        )
        return jax.device_put(array.astype(like.dtype), like.sharding)

    arguments = jax.tree.map(filled, model[2])
    with taking_plan(-1):
        ours, stock = (compile_step(*model, r)(*arguments) for r in (1 / 3, None))
    assert_close(ours, stock, 2e-5)


def test_idle_devices_do_not_change_the_program():
    _, loss, types = llama("one device", AxisType.Explicit, jax.devices("cpu"), depth=2)

    def text(count):
        jax.clear_caches()
        with mock.patch.object(jax, "device_count", lambda *_: count):
            return lower_for("cpu", jax.grad(jaxops.lean(loss, recompute=0.2)), *types).as_text()

    with jax.set_mesh(jax.tree.leaves(types)[0].sharding.mesh):
        assert text(1) == text(8)
