"""The blockwise form, a few heads at a time.

One large product runs faster than many small ones, and updates the running sums less often. So a
block here holds no more scores than one over all heads would, but spans more queries and keys.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._base.dtypes import cast
from jaxops.vjp.attention import blockwise
from jaxops.vjp.attention.blocks import Span
from jaxops.vjp.attention.operands import Attended, Operands, Settings, Window

# The axis of the heads, in each operand and result that has one.
_HEAD_AXIS = dict.fromkeys(("query", "key", "value", "out", "g"), 2) | dict.fromkeys(
    ("bias", "mask", "peak", "total"), 1
)

Arrays = dict[str, Array]


def forward(operands: Operands, settings: Settings) -> Attended:
    parts, inner = _divide(operands, settings)
    if parts == 1:
        return blockwise.forward(operands, settings)

    def attend(operands: Operands) -> Arrays:
        return blockwise.forward(operands, inner)._asdict()

    batch, length, heads, _ = operands.query.shape
    out = blockwise.zeros(operands, (batch, length, heads, operands.value.shape[-1]))
    rows = blockwise.zeros(operands, (batch, heads, length))
    start = Attended(cast(out, operands.query.dtype), rows, rows)._asdict()
    return Attended(**_in_parts(attend, parts, start, operands))


def backward(
    operands: Operands, settings: Settings, wanted: Sequence[str], attended: Attended, g: Array
) -> Arrays:
    parts, inner = _divide(operands, settings)
    # The other two gradients may be sums over the heads.
    if parts == 1 or not {"query", "key", "value"}.issuperset(wanted):
        return blockwise.backward(operands, settings, wanted, attended, g)

    def gradients(operands: Operands, g: Array, **attended: Array) -> Arrays:
        return blockwise.backward(operands, inner, wanted, Attended(**attended), g)

    start = {name: getattr(operands, name) for name in wanted}
    return _in_parts(gradients, parts, start, operands, g=g, **attended._asdict())


def _divide(operands: Operands, settings: Settings) -> tuple[int, Settings]:
    """Into how many parts the heads go, and the settings for one part."""
    (batch, queries, heads, _), (_, keys, key_heads, _) = operands.query.shape, operands.key.shape
    is_symbolic = any(map(jax.export.is_symbolic_dim, (batch, queries, keys, heads, key_heads)))
    if settings.block_scores is None or is_symbolic or not operands.query.size:
        return 1, settings
    side = settings.block_size
    scores = min(settings.block_scores, batch * heads * side**2)
    # Small blocks skip more of what a window hides.
    per_head = queries * keys if settings.window == Window() else min(queries * keys, side**2)
    most = max(min(batch * heads * per_head // scores, key_heads), 1)
    parts = max(count for count in range(1, most + 1) if key_heads % count == 0)
    if settings.window == Window():
        side = max(side, math.isqrt(scores * parts // (batch * heads)))
    return parts, settings._replace(block_size=side)


def _in_parts(
    function: Callable[..., Arrays], parts: int, start: Arrays, operands: Operands, **others: Array
) -> Arrays:
    """``function(operands, **others)``, with each part's results written over ``start``.

    An operand that is in ``start`` is read from there, so that its memory can serve for both.
    """

    def step(results: Arrays, number: Array) -> tuple[Arrays, None]:
        def span(name: str, whole: Array) -> Span:
            size = max(whole.shape[_HEAD_AXIS[name]] // parts, 1)
            return Span(number * size, size, None)

        def part(arrays: Arrays) -> Arrays:
            return {
                name: span(name, array).of(results.get(name, array), _HEAD_AXIS[name])
                for name, array in arrays.items()
                if name in _HEAD_AXIS and array is not None
            }

        found = function(operands._replace(**part(operands._asdict())), **part(others))
        return {
            name: span(name, whole).replace(whole, found[name], _HEAD_AXIS[name])
            for name, whole in results.items()
        }, None

    return lax.scan(step, start, jnp.arange(parts, dtype=jnp.int32))[0]
