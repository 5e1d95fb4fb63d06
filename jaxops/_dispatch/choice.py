"""Where a kernel pays: the one table behind ``implementation=None``.

An entry stands where an H100 compile moves fewer bytes with the kernel than with XLA, as
``python -m benchmarks.gpu`` shows. The ops that are absent are at the floor in XLA, which can also
fuse them with their neighbours. The widest norms miss the floor either way, and by less in XLA.
"""

import math

import jax

from jaxops._base.shapes import Shape
from jaxops._formula.fusion import Fusion

# The interpreter's callbacks are not allowed in a forward pass under jax.checkpoint, so it runs the
# forward kernels only for the checks that ask for them.
interpret_forward = jax.make_user_context(False)

# Smaller arrays stay in the L2 cache between XLA's passes, and fill too few blocks.
MIN_ELEMENTS = 2**22

_WIDE = range(128, 2**31)
_PAST_ONE_XLA_KERNEL = range(16384 + 1, 2**31)
# Wider than these, the partial sums for the parameters no longer fit in the L2 cache.
_ONE_COLUMN_SUM, _TWO_COLUMN_SUMS = range(128, 65536 + 1), range(128, 32768 + 1)

# The row widths for which the kernel is chosen. The row of an elementwise op is the last axis of a
# broadcast operand that is differentiated, such as a step per channel.
WIDTHS = {
    ("softmax", "forward"): _PAST_ONE_XLA_KERNEL,
    ("softmax", "backward"): _WIDE,
    ("log_softmax", "forward"): _PAST_ONE_XLA_KERNEL,
    ("log_softmax", "backward"): _WIDE,
    ("cross_entropy", "forward"): _WIDE,
    ("layer_norm", "forward"): _WIDE,
    ("layer_norm", "backward"): _TWO_COLUMN_SUMS,
    ("rms_norm", "forward"): _WIDE,
    ("rms_norm", "backward"): _ONE_COLUMN_SUM,
    ("lsq_quantize", "backward"): _TWO_COLUMN_SUMS,
}

# The ops that take implementation="triton", which is never the default and runs only a backward.
TRITON = frozenset({"softmax", "log_softmax", "cross_entropy", "layer_norm", "rms_norm"})


def suits(op: str, stage: str, fusion: Fusion, shape: Shape) -> bool:
    """Whether the table lists rows of this width."""
    if (op, stage) not in WIDTHS or any(map(jax.export.is_symbolic_dim, shape)):
        return False
    if fusion.axes:
        return math.prod(shape[axis] for axis in fusion.axes) in WIDTHS[op, stage]
    summed = (output.shape for output in fusion.outputs.values() if output.shape != shape)
    return any(part and part[-1] in WIDTHS[op, stage] for part in summed)
