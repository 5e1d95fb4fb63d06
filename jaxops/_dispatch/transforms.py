"""Makes a kernel behave under differentiation, ``vmap`` and sharding.

A bare kernel has no derivative, and XLA would gather its operands onto every device.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.custom_partitioning import SdyShardingRule, custom_partitioning

from jaxops._base.dtypes import cast
from jaxops._base.shapes import Shape
from jaxops._base.sharding import (
    Spec,
    axis_names,
    broadcast_spec,
    common_spec,
    explicit_spec,
    is_explicitly_sharded,
    vary_over,
    varying_axes,
)
from jaxops._dispatch.backends import Choice
from jaxops._dispatch.fallback import Arrays, kernel_or_xla
from jaxops._dispatch.views import as_matrices, at_full_rank
from jaxops._formula.fusion import Fusion, Runner, Values, evaluate, evaluate_on_gpu


def composable(fusion: Fusion, arrays: Values, choice: Choice) -> Arrays:
    """``evaluate(fusion, arrays)``, in a kernel."""

    @jax.custom_jvp
    def call(arrays: Values) -> Arrays:
        results = _batchable(*at_full_rank(fusion, arrays), choice)
        return {n: cast(results[n].reshape(o.shape), o.dtype) for n, o in fusion.outputs.items()}

    call.defjvp(functools.partial(jax.jvp, functools.partial(evaluate, fusion)))
    return call(arrays)


def _batchable(fusion: Fusion, arrays: Arrays, choice: Choice) -> Arrays:
    @jax.custom_batching.custom_vmap
    def call(arrays: Arrays) -> Arrays:
        return _sharded(fusion, arrays, choice)

    @call.def_vmap
    def batch(size: int, batched: list[dict[str, bool]], arrays: Arrays) -> tuple[Arrays, Any]:
        arrays = {name: a if batched[0][name] else a[None] for name, a in arrays.items()}
        outputs = {name: o.update(shape=(size, *o.shape)) for name, o in fusion.outputs.items()}
        larger = replace(fusion, outputs=outputs)
        results = _batchable(larger, arrays, choice) if size else evaluate(larger, arrays)
        return results, dict.fromkeys(outputs, True)

    return call(arrays)


def _sharded(fusion: Fusion, arrays: Arrays, choice: Choice) -> Arrays:
    spec = _common_spec(fusion, [explicit_spec(array) for array in arrays.values()])
    if any(map(is_explicitly_sharded, arrays.values())):
        meshes = (jax.typeof(array).sharding.mesh for array in arrays.values())
        mesh = next(mesh for mesh in meshes if not mesh.empty)
        if not choice.is_named and any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
            return evaluate_on_gpu(fusion, arrays)  # A shard_map would gather along those axes.
        return _explicit(fusion, arrays, mesh, spec, choice)
    is_manual = bool(jax.sharding.get_abstract_mesh().manual_axes)
    if choice.is_named and not choice.interpret and not is_manual:
        return _automatic(fusion, arrays, choice)
    return _local(fusion, arrays, choice)


def _local(fusion: Fusion, arrays: Arrays, choice: Choice) -> Arrays:
    def of_arrays(run: Runner) -> Callable[[Arrays], Arrays]:
        varying = varying_axes(arrays.values())
        return lambda arrays: {n: vary_over(r, varying) for n, r in run(fusion, arrays).items()}

    kernel = of_arrays(functools.partial(as_matrices, choice=choice))
    if choice.is_named or choice.interpret:
        return kernel(arrays)
    return kernel_or_xla(choice.backend, kernel, of_arrays(evaluate_on_gpu), arrays)


def _explicit(fusion: Fusion, arrays: Arrays, mesh: Any, spec: Spec, choice: Choice) -> Arrays:
    in_specs, out_specs = _specs(arrays, spec), _specs(fusion.outputs, spec)
    with jax.sharding.use_abstract_mesh(mesh):
        mapped = jax.shard_map(
            functools.partial(_on_shard, fusion, fusion.shape(arrays), spec, choice),
            in_specs=(in_specs,),
            out_specs=out_specs,
        )
        return mapped(jax.reshard(arrays, in_specs))


def _automatic(fusion: Fusion, arrays: Arrays, choice: Choice) -> Arrays:
    shape = fusion.shape(arrays)

    @custom_partitioning
    def call(*operands: Array) -> tuple[Array, ...]:
        results = as_matrices(fusion, dict(zip(arrays, operands, strict=True)), choice)
        return tuple(results[name] for name in fusion.outputs)

    def partition(mesh: Any, operands: Any, results: Any) -> tuple[Any, ...]:
        specs = [tuple(operand.sharding.spec) for operand in operands]
        spec = _common_spec(fusion, [s + (None,) * (len(shape) - len(s)) for s in specs])

        def on_shard(*operands: Array) -> tuple[Array, ...]:
            results = _on_shard(
                fusion, shape, spec, choice, dict(zip(arrays, operands, strict=True))
            )
            return tuple(results[name] for name in fusion.outputs)

        def shardings(parts: Values) -> tuple[jax.NamedSharding, ...]:
            return tuple(jax.NamedSharding(mesh, s) for s in _specs(parts, spec).values())

        return mesh, on_shard, shardings(fusion.outputs), shardings(arrays)

    def factors(parts: Values, prefix: str) -> tuple[Any, ...]:
        return tuple(
            tuple(
                f"axis{axis}" if size > 1 else f"{prefix}{i}_{axis}"
                for axis, size in enumerate(part.shape)
            )
            for i, part in enumerate(parts.values())
        )

    rule = SdyShardingRule(factors(arrays, "operand"), factors(fusion.outputs, "result"))
    call.def_partition(partition, sharding_rule=rule)
    return dict(zip(fusion.outputs, call(*arrays.values()), strict=True))


def _on_shard(fusion: Fusion, shape: Shape, spec: Spec, choice: Choice, arrays: Arrays) -> Arrays:
    """One device's part of the work, with the sums over broadcast axes completed across devices."""
    shards = [math.prod(map(lax.axis_size, axis_names([entry]))) for entry in spec]
    outputs = {
        name: output.update(
            shape=tuple(-(-n // s) for n, s in zip(output.shape, shards, strict=True))
        )
        for name, output in fusion.outputs.items()
    }
    # A row that is split between devices needs collectives, which only XLA can run.
    across = axis_names(spec[axis] for axis in fusion.axes)
    part = replace(fusion, outputs=outputs, axis_names=across)
    results = evaluate(part, arrays) if across else _local(part, arrays, choice)
    for name, output in fusion.outputs.items():
        if name not in fusion.row_values and (
            summed := axis_names(
                s for s, a, b in zip(spec, output.shape, shape, strict=True) if a != b
            )
        ):
            results[name] = lax.psum(results[name], summed)
    return results


def _common_spec(fusion: Fusion, specs: list[Spec]) -> Spec:
    common = list(common_spec(specs))
    for axis in fusion.axes if fusion.own_kernel else ():
        common[axis] = None  # Such a kernel may reach across any split.
    return tuple(common)


def _specs(parts: Values, spec: Spec) -> dict[str, jax.P]:
    return {name: broadcast_spec(spec, part.shape) for name, part in parts.items()}
