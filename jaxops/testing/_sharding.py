"""Checks on a mesh of the present devices."""

from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh

from jaxops.testing._subject import NotApplicable, Subject

_AXIS = "devices"


def _mesh(subject: Subject, axis: str, kind: AxisType) -> tuple[Mesh, tuple[jax.P, ...]]:
    """A mesh, and specs that shard the subject's ``axis`` over it."""
    positions = subject.axes.get(axis, [None] * len(subject.args))
    sizes = [arg.shape[p] for arg, p in zip(subject.args, positions, strict=True) if p is not None]
    counts = [n for n in (4, 2) if n <= jax.local_device_count() and sizes and sizes[0] % n == 0]
    if not counts:
        raise NotApplicable(f"there is no {axis} axis that several devices can share")
    mesh = Mesh(np.array(jax.local_devices()[: counts[0]]), (_AXIS,), axis_types=(kind,))
    return mesh, tuple(jax.P() if p is None else jax.P(*[None] * p, _AXIS) for p in positions)


def sharded(subject: Subject, axis: str, kind: AxisType) -> None:
    mesh, specs = _mesh(subject, axis, kind)
    args = jax.device_put(subject.args, [jax.NamedSharding(mesh, spec) for spec in specs])
    with jax.set_mesh(mesh):
        compiled = jax.jit(subject.differentiate(subject.loss)).lower(*args).compile()
        got = compiled(*args)
    subject.expect(got, subject.baseline(*subject.args), f"with the {axis} sharded")
    if axis == "batch" and "all-gather" in (compiled.as_text() or ""):
        raise AssertionError("sharding the batch causes an all-gather")


def auto_sharding(subject: Subject) -> None:
    sharded(subject, "batch", AxisType.Auto)


def explicit_sharding(subject: Subject) -> None:
    sharded(subject, "batch", AxisType.Explicit)


def explicit_feature_sharding(subject: Subject) -> None:
    sharded(subject, "features", AxisType.Explicit)


def shard_map(subject: Subject) -> None:
    """Each device takes part of the batch and all of the other arguments."""
    mesh, specs = _mesh(subject, "batch", AxisType.Auto)
    axes = subject.axes["batch"]

    @jax.shard_map(mesh=mesh, in_specs=specs, out_specs=jax.P())
    def loss(*args: Any) -> Array:
        return lax.psum(subject.loss(*args), _AXIS)

    pieces = [
        [arg] * mesh.size if axis is None else np.split(np.asarray(arg), mesh.size, axis)
        for arg, axis in zip(subject.args, axes, strict=True)
    ]
    losses, gradients = zip(*map(subject.baseline, *pieces), strict=True)
    expected = tuple(
        np.sum(parts, 0) if (axis := axes[position]) is None else np.concatenate(parts, axis)
        for position, parts in zip(subject.floats, zip(*gradients, strict=True), strict=True)
    )
    got = jax.jit(subject.differentiate(loss))(*subject.args)
    subject.expect(got, (np.sum(losses), expected), "shard_map")
