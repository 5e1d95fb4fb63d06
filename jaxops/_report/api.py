"""Where a gradient step's memory goes."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxops._base.checks import reject
from jaxops._base.public import public
from jaxops._report.measure import measure
from jaxops._report.results import Comparison, Report
from jaxops._report.step import gradient_step
from jaxops._report.traced import TracedStep


@public
def report(
    fn: Callable[..., Any],
    *args: Any,
    optimizer: Any = None,
    argnums: Any = 0,
    has_aux: bool = False,
    target: str | None = None,
) -> Report:
    """What ``fn`` saves for its backward pass, for which lines, and its gradient's compiled peak.

    Nothing is run or allocated. The result prints as a table, and has ``saved_bytes``,
    ``temp_bytes``, ``flops``, ``arrays``, ``plan``, ``plot()`` and ``remedies()``.

    Args:
        fn: any differentiable function with a scalar result, with or without jaxops in it.
        args: pytrees, NNX modules among them, of arrays or ``jax.ShapeDtypeStruct``s. Other leaves,
            such as flags, are passed as they are.
        optimizer: any optax transformation. The whole step is then compiled, with its update, and
            with the parameters and its state donated. Its state is sharded as the parameters are.
        argnums: the arguments whose floating arrays are differentiated. An ``nnx.DiffState`` in
            place of a number chooses among a module's variables.
        has_aux: whether ``fn`` returns a pair of the loss and anything else.
        target: ``"cpu"``, ``"h100"``, ``"h200"``, ``"b200"``, ``"a100"``, ``"a100-40gb"``,
            ``"l40s"``, ``"a10g"``, ``"l4"``, ``"t4"`` or ``"rtx4090"``; by default, where the
            arguments would run. The GPUs need not be present, but need the extra
            ``jaxops[gpu-compiler]``. If arguments are sharded, over an abstract mesh too, the peak
            is that of each device.

    >>> x = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    >>> for relu in (jax.nn.relu, jaxops.relu):
    ...     print(jaxops.report(lambda x: relu(x).sum(), x).arrays[0].dtype)
    bool
    uint8
    """
    step = gradient_step("report", fn, args, argnums, has_aux, target, optimizer)
    return measure(TracedStep(step), also_undonated=True)


@public
def compare(
    variants: Mapping[str, Callable[..., Any] | Report],
    *args: Any,
    optimizer: Any = None,
    argnums: Any = 0,
    has_aux: bool = False,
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

    def measured(fn: Any) -> Report:
        step = gradient_step("compare", fn, args, argnums, has_aux, target, optimizer)
        return measure(TracedStep(step))

    pairs = variants.items()
    return Comparison({str(n): fn if isinstance(fn, Report) else measured(fn) for n, fn in pairs})
