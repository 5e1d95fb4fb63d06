"""The settings with which a Triton kernel is launched."""

from typing import NamedTuple


class Config(NamedTuple):
    tile_elements: int = 4096  # A tile is larger only if one row that is held whole needs it.
    widest_held_row: int = 8192  # A wider row is streamed.
    rows_per_partial_sum: int = 32
    # With None, jax-triton asks the first card that is present, which is how AMD's are found.
    compute_capability: int | None = None
