"""The order in which a GPU sums a group norm's images, run here on any device."""

import dataclasses

import jax
import pytest

from jaxops._dispatch import run
from jaxops._dispatch.devices import Device
from jaxops.testing._catalogue import subject_for
from jaxops.vjp.core.record import OPS, Draw, carry
from jaxops.vjp.norm import rules
from tests.helpers import matrix_cell
from tests.support.checks import ALL_CHECKS

HOPPER_WITHOUT_KERNELS = Device("H100", is_gpu=True, compute_capability=90, compiles_mosaic=False)
QUICK = ("values", "second_order", "vmap", "shard_map")


@pytest.fixture(params=[1, 2**30], ids=["one step", "two steps"])
def as_on_a_gpu(request, monkeypatch, quick_compile):
    for module in (rules, run):
        monkeypatch.setattr(module, "target_device", lambda _: HOPPER_WITHOUT_KERNELS)
    monkeypatch.setattr(rules, "_SUMS_THAT_FILL_A_GPU", request.param)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def of_images():
    op = OPS["group_norm"]
    sample = {**op.samples[0], "x": Draw(("batch", 3, 4, "features"))}
    yield dataclasses.replace(op, samples=[sample])
    carry(op.function, op)  # The copy has taken the function over.


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("check", "residual"),
    [
        matrix_cell(
            check, residual, id=f"{check}-{residual}", quick=check in QUICK and residual == "input"
        )
        for check in ALL_CHECKS
        for residual in ("input", "output")
    ],
)
def test_images(check, residual, of_images, as_on_a_gpu):
    subject = subject_for(of_images, residual=residual)
    step = jax.grad(lambda *args: subject.function(*args).sum())
    assert "complex" in str(jax.make_jaxpr(step)(*subject.args))
    ALL_CHECKS[check](subject)
