"""The device and the mesh that a plan is for, and every number that was fitted to XLA."""

import math
from dataclasses import dataclass, replace
from typing import Any

from jaxops._base.compat import CPU_KEEPS_BARRIERS
from jaxops._base.sharding import is_partitioned
from jaxops._dispatch.devices import target_device
from jaxops._lean.cost.link import flops_per_copied_byte


@dataclass(frozen=True)
class Target:
    """The defaults are a GPU's. ``benchmarks/estimate.py`` measures how well they fit."""

    mesh: Any
    is_gpu: bool = True
    keeps_barriers: bool = True
    # The devices do so many FLOPs while each copies a byte to the host. With 0 nothing goes there.
    link: float = 0

    # These decide between plans.
    # A plan must promise at most this share of JAX's own peak, or the gain may be an error.
    surely_below: float = 0.87
    # More work must promise at most this share of the peak with less.
    worth_more_work: float = 0.95
    # Or for each 1% more FLOPs it saves so many per cent of the peak less. That figure is exact.
    saved_for_work: float = 6
    # That counts while it saves over this share of the peak, or to settle a tie between estimates.
    saved_near_peak: float = 0.7
    # Tiles, or an option that costs FLOPs, stay only if they bring the peak down to this share.
    worth_keeping: float = 0.99
    worth_wide_tiles: float = 0.8  # A loop around many layers must bring it down to this share.
    # One of our ops that costs none, and is often faster, goes only if the peak falls to this.
    worth_dropping: float = 0.97
    # What a part of a model saves is still held while the rest runs, so it counts beside the peak.
    weight_of_saved_in_a_part: float = 0.5
    weight_of_saved: float = 0.01  # For a whole loss it only breaks ties.
    doubt: float = 0.1  # A budget leaves this share of the estimate as room for its error.
    doubt_in_a_tile: float = 0.2  # It leaves this share of a tile's arrays besides.

    # These are the minimum cut's prices, in bytes for each element. XLA fuses views and pointwise
    # work into their readers, so those prices only keep a repeat from growing without need.
    view_price: float = 1 / 4096
    pointwise_price: float = 1 / 512
    reduction_price: float = 1.0  # This is for each element read: it takes a pass of its own.
    draw_price: float = 0.25  # A packed mask is cheaper to save than to draw, and noise is not.
    extra_write: float = 1.1  # Saving what XLA would not otherwise store costs this much more.

    # These size a tile. Times are counted in the bytes that the device could move meanwhile.
    flops_per_byte: float = 270  # An H100 does 800 TFLOP/s in bfloat16, and moves 3 TB/s.
    launch_bytes: int = 2**21  # A kernel takes about a microsecond to start.
    fewest_rows: int = 1024  # With fewer, a weight's gradient takes longer to add than to make.
    smallest_tile: int = 2**25  # These are the bytes of its largest array.
    # Each tile reads the weights and adds to their gradients. That may add this share to a loop's
    # time, if none of it overlapped the products.
    overhead_of_tiles: float = 0.4
    overhead_of_wide_tiles: float = 0.1  # These slow most of the step.
    finer_tiles: int = 1  # To fit a budget, tiles may be so many times smaller than is efficient.
    # Tiles that run in both passes must promise to divide an area's memory by this much.
    gain_over_a_repeat: float = 2
    gain_over_a_fusion: float = 8
    # Halving them costs time, so it needs an allowance and must bring the peak down to this share.
    worth_smaller_tiles: float = 0.85
    # Larger tiles are faster, and may raise the peak by this share.
    spent_on_larger_tiles: float = 0.02
    room_beside_the_peak: float = 0.3  # A loop at another time tries this share of it first.

    least_offloaded: int = 2**20  # A copy of fewer bytes takes longer to start than to run.

    # These describe XLA.
    convolves_fast_in_loops: bool = True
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
            return cls(mesh, link=flops_per_copied_byte(device.kind) * _devices(mesh))
        return cls(
            mesh,
            is_gpu=False,
            keeps_barriers=CPU_KEEPS_BARRIERS or device.kind != "cpu",
            surely_below=0.83,
            flops_per_byte=10,
            launch_bytes=2**15,
            fewest_rows=128,
            smallest_tile=2**19,  # A few of them fit a core's cache.
            convolves_fast_in_loops=False,
            stored_slowness=1,
            runs_breadth_first=True,
            copies_to_rearrange=True,
            library_steps=40,
        )

    @property
    def is_partitioned(self) -> bool:
        return is_partitioned(self.mesh)

    def per_shard(self, mesh: Any) -> "Target":
        """For the body of a ``shard_map``, whose FLOPs are those of fewer devices."""
        return replace(self, mesh=mesh, link=self.link * _devices(mesh) / _devices(self.mesh))


def _devices(mesh: Any) -> int:
    """Those that share the FLOPs of a step."""
    return math.prod(size for name, size in mesh.shape.items() if name not in mesh.manual_axes)
