"""The device and the mesh that a plan is for, and every number that was fitted to XLA."""

from dataclasses import dataclass
from typing import Any

from jaxops._base.compat import CPU_KEEPS_BARRIERS
from jaxops._base.sharding import is_partitioned
from jaxops._dispatch.devices import target_device


@dataclass(frozen=True)
class Target:
    """The defaults are a GPU's. ``benchmarks/estimate.py`` measures how well they fit."""

    mesh: Any
    is_gpu: bool = True
    keeps_barriers: bool = True

    # These decide between plans.
    # A plan must promise at most this share of JAX's own peak, or the gain may be an error.
    surely_below: float = 0.87
    # More work must promise at most this share of the peak with less.
    worth_more_work: float = 0.95
    # Or for each 1% more FLOPs it saves so many per cent of the peak less. That figure is exact.
    saved_for_work: float = 6
    # That counts while it saves over this share of the peak, or to settle a tie between estimates.
    saved_near_peak: float = 0.7
    # An option that costs FLOPs stays only if it brings the peak down to this share.
    worth_keeping: float = 0.99
    # One that costs none, and is often faster, goes only if the peak falls to this share.
    worth_dropping: float = 0.97
    # What a part of a model saves is still held while the rest runs, so it counts beside the peak.
    weight_of_saved_in_a_part: float = 0.5
    weight_of_saved: float = 0.01  # For a whole loss it only breaks ties.

    # These are the minimum cut's prices, in bytes for each element. XLA fuses views and pointwise
    # work into their readers, so those prices only keep a repeat from growing without need.
    view_price: float = 1 / 4096
    pointwise_price: float = 1 / 512
    reduction_price: float = 1.0  # This is for each element read: it takes a pass of its own.
    draw_price: float = 0.25  # A packed mask is cheaper to save than to draw, and noise is not.
    extra_write: float = 1.1  # Saving what XLA would not otherwise store costs this much more.

    # These describe XLA.
    stored_slowness: int = 2  # It stores a result that is this slow, if several fusions read it.
    longest_formula: int = 400  # It stores the result of more steps, if several others read it.
    most_fused_sources: int = 8  # It splits a fusion that reads more large arrays.
    runs_breadth_first: bool = False  # Otherwise it keeps close to the order of the program.
    copies_to_rearrange: bool = False  # It copies an operand that a product reads across its rows.
    library_steps: int = 0  # A library runs each reduction, with up to so many simple steps.
    small: int = 4096  # An array with fewer elements is worth neither packing nor a barrier.
    large_sum: int = 2**16  # A bias gradient over this many elements may be made late.

    @classmethod
    def current(cls, mesh: Any) -> "Target":
        """The one that a program is being traced for."""
        device = target_device([])
        if device.is_gpu:
            return cls(mesh)
        return cls(
            mesh,
            is_gpu=False,
            keeps_barriers=CPU_KEEPS_BARRIERS or device.kind != "cpu",
            surely_below=0.83,
            stored_slowness=1,
            runs_breadth_first=True,
            copies_to_rearrange=True,
            library_steps=40,
        )

    @property
    def is_partitioned(self) -> bool:
        return is_partitioned(self.mesh)
