"""Compiles a function for a CPU, or for a GPU that this machine need not have."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import math
import os
import shutil
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

from jaxops._base import compat
from jaxops._base.checks import reject
from jaxops._dispatch.devices import deviceless
from jaxops._report.cards import GPUS

TARGETS = ("cpu", *GPUS)
_SKIP_CHECK = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"
_SHARE_SETTINGS = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_DEFAULT_SHARE = "0.75"


def _plugin() -> str | None:
    return next(
        (c for c in ("cuda13", "cuda12") if importlib.util.find_spec(f"jax_{c}_plugin")), None
    )


def has_gpu_compiler() -> bool:
    return _plugin() is not None


def _check_plugin_version(plugin: str) -> None:
    """JAX ignores a plugin of another version, and compiling then fails for no clear reason."""
    found, needed = map(importlib.metadata.version, (f"jax-{plugin}-plugin", "jaxlib"))
    if found != needed:
        raise ImportError(
            f"jaxops: jax-{plugin}-plugin {found} does not work with jaxlib {needed}; run "
            f"`pip install jax-{plugin}-plugin=={needed} jax-{plugin}-pjrt=={needed}`"
        )


def _has_driver() -> bool:
    return shutil.which("nvidia-smi") is not None or os.path.exists("/dev/nvidiactl")


def allow_missing_gpu() -> None:
    """With no NVIDIA driver, keep the plugin from logging an error. Call before JAX computes."""
    if has_gpu_compiler() and not _has_driver():
        os.environ.setdefault(_SKIP_CHECK, "1")
        jax.config.update("jax_platforms", os.environ.setdefault("JAX_PLATFORMS", "cpu"))


@functools.cache
def devices(target: str, count: int = 1) -> list[Any]:
    """``count`` devices of ``target``; the GPUs can compile but not run."""
    if target == "cpu":
        if len(found := jax.devices("cpu")) < count:
            raise ValueError(
                f"jaxops: the mesh has {count} devices, and JAX has {len(found)} for the CPU; name "
                f'a GPU as target, or start with jax.config.update("jax_num_cpu_devices", {count})'
            )
        return found[:count]
    if (plugin := _plugin()) is None:
        raise ImportError(f"jaxops: compiling for {target} needs the extra jaxops[gpu-compiler]")
    _check_plugin_version(plugin)
    if not _has_driver():
        os.environ.setdefault(_SKIP_CHECK, "1")
        compat.register_gpu_compiler(plugin)
    return topologies.get_topology_desc(
        platform="cuda", target_config=GPUS[target].description, topology=f"1x1x{count}"
    ).devices


def memory_bytes(target: str | None) -> int | None:
    """Of a named card, or else what JAX may allocate on the present device. A CPU has no limit."""
    if target is not None:
        return GPUS[target].memory_bytes if target in GPUS else None
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def allocatable_bytes(target: str | None) -> int | None:
    """On a named card JAX takes a share, as it would in this process. A CPU has the machine's."""
    if target in GPUS:
        share = next(filter(None, map(os.environ.get, _SHARE_SETTINGS)), _DEFAULT_SHARE)
        return int(min(float(share), 1) * GPUS[target].memory_bytes)
    if (target or jax.default_backend()) == "cpu" and hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return memory_bytes(target)


def shard_shape(leaf: Any) -> tuple[int, ...]:
    sharding, shape = named_sharding(leaf), getattr(leaf, "shape", ())
    return sharding.shard_shape(shape) if sharding else shape


def bytes_per_device(tree: Any) -> int:
    arrays = (leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))
    return sum(math.prod(shard_shape(leaf)) * compat.itemsize(leaf.dtype) for leaf in arrays)


def named_sharding(leaf: Any) -> jax.NamedSharding | None:
    sharding = getattr(leaf, "sharding", None)
    return sharding if isinstance(sharding, jax.NamedSharding) and sharding.mesh.size > 1 else None


def mesh_in(tree: Any) -> Any:
    """The mesh of several devices that some leaf is on, if there is one."""
    shardings = filter(None, map(named_sharding, jax.tree.leaves(tree)))
    return next((sharding.mesh for sharding in shardings), None)


def check_is_concrete(owner: str, mesh: Any) -> None:
    if isinstance(mesh, jax.sharding.AbstractMesh):
        reject(owner, "target", f"one of {TARGETS} for arguments on an abstract mesh", None)


@contextlib.contextmanager
def tracing_for(target: str | None, *args: Any) -> Iterator[tuple[Any, ...]]:
    """Gives ``args``, pytrees of arrays or of their types, as types on devices of ``target``.

    Those form a mesh like the arguments', or else like the current one. Without a target the
    arguments stay as they are, and decide the devices themselves.
    """
    if target is None:
        yield args
        return
    given = mesh_in(args) or jax.sharding.get_abstract_mesh()
    cards = devices(target, max(given.size, 1))

    def mesh_like(mesh: Any) -> jax.sharding.Mesh:
        if mesh.empty:
            return jax.sharding.Mesh(np.array(cards), ("device",))
        if mesh.size != len(cards):
            raise ValueError(
                f"jaxops: the arguments are on meshes of two sizes, {given} and {mesh}"
            )
        grid = np.array(cards).reshape(mesh.axis_sizes)
        return jax.sharding.Mesh(grid, mesh.axis_names, mesh.axis_types)

    def placed(leaf: Any) -> jax.ShapeDtypeStruct:
        like = leaf if hasattr(leaf, "shape") else jax.typeof(leaf)
        named = named_sharding(leaf)
        mesh, spec = (given, jax.P()) if named is None else (named.mesh, named.spec)
        sharding, weak = jax.NamedSharding(mesh_like(mesh), spec), getattr(like, "weak_type", False)
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding, weak_type=weak)

    # Mosaic reads the compute capability from the default device.
    with (
        compat.compile_time_eval_within(_off_absent_cards),
        compat.trusting_the_lowering_backend(),
        jax.default_device(cards[0]),
        deviceless(cards[0].platform == "gpu"),
        contextlib.nullcontext() if given.empty else jax.set_mesh(mesh_like(given)),
    ):
        yield jax.tree.map(placed, args)


@contextlib.contextmanager
def _off_absent_cards() -> Iterator[None]:
    """A function may compute while it is traced, as under ``jax.ensure_compile_time_eval``."""
    with contextlib.ExitStack() as stack:
        if deviceless.value:
            stack.enter_context(jax.default_device(None))
            with jax.core.eval_context():  # JAX refuses to change the mesh within a trace.
                stack.enter_context(jax.set_mesh(None))
        yield


def compile_for(
    target: str | None, lowered: jax.stages.Lowered, options: Any = None
) -> jax.stages.Compiled:
    if target in GPUS:
        compat.drop_host_callbacks(lowered)
    return lowered.compile(options)


def lower_for(target: str | None, function: Callable[..., Any], *args: Any) -> jax.stages.Lowered:
    with tracing_for(target, *args) as types:
        return jax.jit(function).lower(*types)


def total_bytes(compiled: jax.stages.Compiled) -> int:
    analysis: Any = compiled.memory_analysis()
    results = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    return peak_bytes(compiled) + analysis.argument_size_in_bytes + results


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    """The memory that a program needs besides its arguments and results."""
    analysis: Any = compiled.memory_analysis()
    return analysis.temp_size_in_bytes


def host_bytes(compiled: jax.stages.Compiled) -> int:
    """The pinned host memory that it needs for each device."""
    analysis: Any = compiled.memory_analysis()
    return analysis.host_temp_size_in_bytes


def saved_bytes(function: Callable[..., Any], *args: Any) -> int:
    """The size of what ``function`` saves for its backward pass."""
    saved = jax.eval_shape(lambda *args: jax.vjp(function, *args)[1], *args)
    leaves = jax.tree.leaves(saved)
    return sum(math.prod(leaf.shape) * compat.itemsize(leaf.dtype) for leaf in leaves)
