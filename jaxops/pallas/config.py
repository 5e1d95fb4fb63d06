"""The settings with which a Pallas kernel is launched."""

from typing import NamedTuple


class Config(NamedTuple):
    """The defaults suit an H100."""

    block_elements: int = 2048  # An elementwise kernel handles this many elements per block.
    register_values: int = 128  # A thread holds this much of a row at once, in 255 registers.
    stream_values: int = 32  # Of a wider row, a thread takes this much per array and step.
    loads: int = 32  # A thread has at most this many loads of one array under way.
    rows_per_partial_sum: int = 32  # This keeps a column's partial sums small beside the matrix.
    min_blocks: int = 132  # With fewer blocks, an SM would be idle.
    l2_bytes: int = 50 * 2**20
    shared_memory_bytes: int = 224 * 2**10  # A block may fill this much with rows.
