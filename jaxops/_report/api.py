"""Where a gradient step's memory goes."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxops._base.checks import as_int, reject
from jaxops._base.options import check_choice
from jaxops._base.public import public
from jaxops._report import compiler
from jaxops._report.flops import count_flops
from jaxops._report.results import Comparison, Report
from jaxops._report.saved import saved_arrays

_ESTIMATE = "An estimate for one such card, compiled without it and so without its autotuning."
_UNCOUNTED = "The FLOPs count the body of a while loop, or of a scan under shard_map, only once."


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _is_trained(argument: Any) -> list[bool]:
    """Per leaf of a differentiated argument. Of NNX's variables, only a ``Param`` is trained."""
    nnx = sys.modules.get("flax.nnx")

    def is_state(node: Any) -> bool:
        return (
            nnx is not None and isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param)
        )

    return [
        not is_state(node)
        and (
            isinstance(leaf, float) or (_is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact))
        )
        for node in jax.tree.leaves(argument, is_leaf=is_state)
        for leaf in jax.tree.leaves(node)
    ]


def _flattened(
    fn: Callable[..., Any], args: Sequence[Any], argnums: Any
) -> tuple[Callable[..., Any], list[Any], list[Any]]:
    """``fn`` of the arrays to differentiate and the other arrays, and those two lists."""
    listed = argnums if isinstance(argnums, Sequence) else [argnums]
    positions = [as_int("report", "argnums", number) for number in listed]
    if any(not -len(args) <= position < len(args) for position in positions):
        reject("report", "argnums", f"among the {len(args)} arguments", argnums)
    chosen = {position % len(args) for position in positions}
    leaves, structure = jax.tree.flatten(list(args))
    trained = [flag and i in chosen for i, arg in enumerate(args) for flag in _is_trained(arg)]
    wanted = [index for index, flag in enumerate(trained) if flag]
    others = [index for index, leaf in enumerate(leaves) if _is_array(leaf) and not trained[index]]
    if not wanted:
        reject("report", "argnums", "arguments with a floating array in them", argnums, TypeError)

    def function(wanted_arrays: Sequence[Any], other_arrays: Sequence[Any]) -> Any:
        traced = dict(zip(wanted + others, [*wanted_arrays, *other_arrays], strict=True))
        out = fn(*jax.tree.unflatten(structure, (traced.get(*pair) for pair in enumerate(leaves))))
        if not _is_array(out) or out.shape or not jnp.issubdtype(out.dtype, jnp.floating):
            got = jax.tree.map(lambda leaf: jax.typeof(leaf).str_short(), out)
            reject("report", "fn", "a function with a floating scalar result", got, TypeError)
        return out

    return function, [leaves[index] for index in wanted], [leaves[index] for index in others]


def _name(fn: Any) -> str:
    inner = fn.func if isinstance(fn, functools.partial) else fn
    return getattr(inner, "__name__", type(inner).__name__)


@public
def report(
    fn: Callable[..., Any], *args: Any, argnums: int | Sequence[int] = 0, target: str | None = None
) -> Report:
    """What ``fn`` saves for its backward pass, for which lines, and its gradient's compiled peak.

    Nothing is run or allocated. The result prints as a table, and has ``saved_bytes``,
    ``temp_bytes``, ``flops``, ``arrays`` and ``plot()``.

    Args:
        fn: any differentiable function with a scalar result, with or without jaxops in it.
        args: pytrees, NNX modules among them, of arrays or ``jax.ShapeDtypeStruct``s. Other leaves,
            such as flags, are passed as they are.
        argnums: the arguments whose floating arrays are differentiated.
        target: ``"cpu"``, ``"h100"`` or ``"a100"``; by default, where the arguments would run. The
            GPUs need not be present, but need the extra ``jaxops[gpu-compiler]``.

    >>> x = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    >>> for relu in (jax.nn.relu, jaxops.relu):
    ...     print(jaxops.report(lambda x: relu(x).sum(), x).arrays[0].dtype)
    bool
    uint8
    """
    if not callable(fn):
        reject("report", "fn", "a function", type(fn).__name__, TypeError)
    check_choice("report", "target", target, (*compiler.TARGETS, None))
    function, wanted, others = _flattened(fn, args, argnums)
    with compiler.tracing_for(target, wanted, others) as arguments:
        arrays, parameters = saved_arrays(function, *arguments)
        traced = jax.jit(jax.value_and_grad(function)).trace(*arguments)
        compiled = traced.lower().compile()
    flops, complete = count_flops(compiled, traced.jaxpr, target)
    return Report(
        _name(fn),
        target or jax.default_backend(),
        compiler.peak_bytes(compiled),
        compiler.total_bytes(compiled),
        flops,
        arrays,
        parameters,
        (_ESTIMATE,) * (target not in (None, "cpu")) + (_UNCOUNTED,) * (not complete),
    )


@public
def compare(
    variants: Mapping[str, Callable[..., Any] | Report],
    *args: Any,
    argnums: int | Sequence[int] = 0,
    target: str | None = None,
) -> Comparison:
    """A ``report`` on each variant of a function, side by side. Ratios are to the first.

    A variant whose arguments differ, as another model's do, can be given as a finished report.
    The result prints as a table, maps names to reports, and has ``plot()``.

    >>> def loss(x):
    ...     return jaxops.relu(jnp.sin(x)).sum()
    >>> variants = {"mask": loss, "input": jaxops.options(residual="input")(loss)}
    >>> result = jaxops.compare(variants, jnp.ones(64))
    >>> result["mask"].saved_bytes, result["input"].saved_bytes
    (264, 512)
    """
    if not isinstance(variants, Mapping) or not variants:
        reject("compare", "variants", "a dict from names to functions", repr(variants), TypeError)
    return Comparison(
        {
            str(name): fn
            if isinstance(fn, Report)
            else report(fn, *args, argnums=argnums, target=target)
            for name, fn in variants.items()
        }
    )
