"""Searches for the least recomputation with which a step fits."""

import bisect
import math
import numbers
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from jaxops._base.checks import reject
from jaxops._base.public import public
from jaxops._lean.api import lean
from jaxops._report.compiler import memory_bytes
from jaxops._report.display import size_text
from jaxops._report.measure import measure_lean
from jaxops._report.results import Report, array_text
from jaxops._report.step import gradient_step

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# With frozen weights, a forward pass is more than a third of the step.
_SHARES = (
    0,
    0.01,
    0.02,
    0.03,
    0.04,
    0.05,
    0.075,
    0.1,
    0.125,
    0.15,
    0.2,
    0.25,
    1 / 3,
    0.5,
    2 / 3,
    1,
)
_MOST_COMPILES = 1 + (len(_SHARES) - 1).bit_length()
_SIZE = re.compile(r"\s*(\d*\.?\d+(?:e\+?\d+)?)\s*(?:(?:([kmgt])(i?))?b|bytes)?\s*", re.IGNORECASE)


@public
def fit(
    fn: Callable[Arguments, Result],
    *args: Any,
    memory: float | str,
    argnums: Any = 0,
    has_aux: bool = False,
    target: str | None = None,
) -> Callable[Arguments, Result]:
    """``lean(fn)`` with the least ``recompute`` at which its gradient step fits in ``memory``.

    It compiles at most five times, and runs nothing. The result's attribute ``recompute`` is the
    value that was found. The other arguments are those of ``report``.

    Args:
        memory: the limit on a report's ``total_bytes``, in bytes or as text such as ``"40GiB"`` or
            ``"80 GB"``. Leave room for an optimiser's state.

    Raises:
        ValueError: if ``memory`` is more than the GPU has, or if nothing fits. Then it gives the
            least that was reached, and the largest arrays.

    >>> x = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    >>> jaxops.fit(lambda w, x: jnp.tanh(x @ w).sum(), x, x, memory="10 MB").recompute
    0
    """
    limit = _as_bytes(memory)
    step = gradient_step("fit", fn, args, argnums, has_aux, target)
    _check_available(limit, memory, step.target)
    tried: dict[float, Report] = {}

    def fits(share: float) -> bool:
        tried[share] = measure_lean(step, share, f"{len(tried) + 1} of at most {_MOST_COMPILES}")
        return tried[share].total_bytes <= limit

    index = 0 if fits(0) else bisect.bisect_left(_SHARES, True, lo=1, key=fits)
    if index == len(_SHARES):
        raise ValueError(_shortfall(limit, min(tried.values(), key=lambda r: r.total_bytes)))
    fitted: Any = lean(fn, recompute=_SHARES[index])
    fitted.recompute = _SHARES[index]
    return fitted


def _as_bytes(memory: Any) -> float:
    accepted = 'a positive number of bytes, or text such as "40GiB" or "80 GB"'
    if isinstance(memory, bool) or not isinstance(memory, str | numbers.Real):
        reject("fit", "memory", accepted, repr(memory), TypeError)
    if not isinstance(memory, str):
        size = float(memory)
    elif found := _SIZE.fullmatch(memory):
        number, prefix, is_binary = found.groups("")
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = float(number) * (1024 if is_binary else 1000) ** power
    else:
        size = math.nan
    if not 0 < size < math.inf:
        reject("fit", "memory", accepted, repr(memory))
    return size


def _check_available(limit: float, memory: Any, target: str | None) -> None:
    available = memory_bytes(target)
    if available is None or limit <= available:
        return
    if target is None:
        source = "JAX may allocate on this device (see XLA_PYTHON_CLIENT_MEM_FRACTION)"
    else:
        source = f"target {target!r} has"
    accepted = f"at most the {available:,} bytes ({size_text(available)}) that {source}"
    reject("fit", "memory", accepted, repr(memory))


def _shortfall(limit: float, least: Report) -> str:
    fixed = least.total_bytes - least.temp_bytes
    lines = [
        f"jaxops.fit: nothing fits in memory of {size_text(limit)}. The least is "
        f"{size_text(least.total_bytes)}, with {least.name}.",
        f"Of that, {size_text(fixed)} is arguments and results, such as weights and gradients.",
    ]
    if least.arrays:
        lines.append("The largest arrays that it still saves are:")
    for row in least.arrays[:5]:
        place = f" at {row.source}" if row.source else ""
        lines.append(f"  {size_text(row.bytes)}: {array_text(row)} for {row.op}{place}")
    advice = "Shard the weights, or train fewer" if fixed >= limit else "Try a smaller batch"
    return "\n".join([*lines, f"{advice}."])
