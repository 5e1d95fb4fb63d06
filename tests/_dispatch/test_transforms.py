"""With a kernel selected, the ops still compose with JAX's transformations and with sharding."""

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxops._dispatch import transforms
from jaxops._formula.fusion import evaluate
from jaxops._report.compiler import devices, lower_for
from jaxops.testing._catalogue import subject_for
from jaxops.testing._sharding import sharded
from jaxops.testing._suite import CHECKS
from jaxops.vjp.core.record import OPS
from tests.helpers import matrix_cell, subject_launches_kernel

pytestmark = pytest.mark.usefixtures("quick_compile")
SIZES = {"batch": 16, "features": 256}
# One for each path through the templates: packed, summed, rows, row values, columns, windows.
SUBJECTS = {
    "relu": 0,
    "lsq_quantize": 0,
    "log_softmax": 0,
    "cross_entropy": 0,
    "layer_norm": 1,
    "max_pool": 1,
}
TRANSFORMATIONS = ["vmap", "vmap_of_grad", "scan", "checkpoint", "second_order", "forward_mode"]
SHARDINGS = ["explicit_sharding", "explicit_feature_sharding", "shard_map"]


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    ("name", "check"),
    [
        matrix_cell(name, check, id=f"{name}-{check}", quick=(row + column) % 5 == 0)
        for row, name in enumerate(SUBJECTS)
        for column, check in enumerate(TRANSFORMATIONS + SHARDINGS)
    ],
)
def test_in_the_interpreter(name, check):
    with jax.default_device(jax.devices("cpu")[0]):
        subject = subject_for(OPS[name], SUBJECTS[name], None, "interpret", SIZES)
        assert subject_launches_kernel(subject)
        CHECKS[check](subject)


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", SUBJECTS)
def test_the_partitioning_of_a_compiled_kernel_sums_across_shards(name, monkeypatch):
    """The interpreter cannot run inside it, so each shard's formula stands in for the kernel."""
    monkeypatch.setattr(
        transforms, "as_matrices", lambda fusion, arrays, choice: evaluate(fusion, arrays)
    )
    composable = transforms.composable
    monkeypatch.setattr(
        transforms,
        "composable",
        lambda *args, choice: composable(*args, choice._replace(interpret=False)),
    )
    with jax.default_device(jax.devices("cpu")[0]):
        subject = subject_for(OPS[name], SUBJECTS[name], None, "interpret", SIZES | {"batch": 12})
        CHECKS["auto_sharding"](subject)
        if name != "max_pool":
            sharded(subject, "features", AxisType.Auto)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("name", ["relu", "layer_norm"])
def test_vmap_remat_and_second_order_compile(name, gpu_compiler):
    subject = subject_for(OPS[name], SUBJECTS[name], None, "pallas", SIZES)

    def program(xs, *others):
        gradient = jax.grad(jax.checkpoint(lambda x: subject.loss(x, *others)))
        return jax.vmap(gradient)(xs), jax.grad(lambda x: (gradient(x) ** 2).sum())(xs[0])

    xs = np.stack([subject.args[0]] * 2)
    assert "mosaic_gpu" in lower_for("h100", program, xs, *subject.args[1:]).compile().as_text()


@pytest.mark.one_in(3)
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        matrix_cell(name, mode, id=f"{name}-{mode}", quick=(row + column) % 2 == 0)
        for row, name in enumerate(SUBJECTS)
        for column, mode in enumerate(["Auto", "Explicit", "shard_map", "Auto, features"])
    ],
)
def test_four_h100s_gather_nothing(name, mode, gpu_compiler):
    subject = subject_for(OPS[name], SUBJECTS[name], None, "pallas", SIZES | {"batch": 64})
    kind = AxisType.Explicit if mode == "Explicit" else AxisType.Auto
    mesh = jax.sharding.Mesh(np.array(devices("h100", 4)), ("x",), axis_types=(kind,))
    axes = subject.axes["features" if "features" in mode else "batch"]
    specs = tuple(jax.P() if axis is None else jax.P(*[None] * axis, "x") for axis in axes)
    types = [
        jax.ShapeDtypeStruct(arg.shape, arg.dtype, sharding=jax.NamedSharding(mesh, spec))
        for arg, spec in zip(subject.args, specs, strict=True)
    ]
    loss = subject.loss
    if mode == "shard_map":
        loss = jax.shard_map(
            lambda *a: jax.lax.psum(subject.loss(*a), "x"),
            mesh=mesh,
            in_specs=specs,
            out_specs=jax.P(),
        )
    text = jax.jit(jax.grad(loss, subject.floats)).lower(*types).compile().as_text()
    assert "all-gather" not in text
    if "features" not in mode:
        assert "mosaic_gpu" in text
        assert ("all-reduce" in text) == (name in ("lsq_quantize", "layer_norm"))
