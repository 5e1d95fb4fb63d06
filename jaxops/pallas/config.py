"""The settings with which a Pallas kernel is launched. Tuning files store them by these names."""

from typing import NamedTuple


class Config(NamedTuple):
    """The defaults suit an H100."""

    cores: int = 132  # This is the number of SMs.
    block_elements: int = 2048  # An elementwise kernel takes this many per block and step.
    register_values: int = 32  # A thread keeps at most this much of a row in its registers.
    step_bytes: int = 128  # Of a wider row, a thread loads this much before it uses any.
    shared_memory_bytes: int = 72 * 2**10  # A block may fill this much, so that an SM holds three.
    persistent_blocks: int = 4  # An SM gets at most this many blocks that sum columns.
