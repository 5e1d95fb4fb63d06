"""What it costs to run steps again: FLOPs for products, and a model of time for all else.

Such a step is taken to be bound by memory. It moves its largest array once, a view moves nothing,
and an FFT, a sort or a solve moves it as often as its rule says.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

_FLOPS_PER_BYTE = 50  # This is between a CPU's and a GPU's. It only puts plans in order.


@dataclass(frozen=True, slots=True, order=True)
class Work:
    """An allowance limits each part alone, so cheap steps never pay for products.

    ``<`` compares the FLOPs first.
    """

    flops: float = 0
    traffic: float = 0  # These are the bytes that the other steps move.

    def __add__(self, other: "Work") -> "Work":
        return Work(self.flops + other.flops, self.traffic + other.traffic)

    def __sub__(self, other: "Work") -> "Work":
        return self + other * -1

    def __mul__(self, factor: float) -> "Work":
        return Work(self.flops * factor, self.traffic * factor)

    def __truediv__(self, count: float) -> "Work":
        return Work(self.flops / count, self.traffic / count)

    def __bool__(self) -> bool:
        return bool(self.flops or self.traffic)

    @property
    def time(self) -> float:
        """It is counted in FLOPs."""
        return self.flops + _FLOPS_PER_BYTE * self.traffic

    def is_within(self, limit: "Work") -> bool:
        return self.flops <= limit.flops and self.traffic <= limit.traffic

    def at_most(self, limit: "Work") -> "Work":
        return Work(min(self.flops, limit.flops), min(self.traffic, limit.traffic))

    def pays_for(self, price: "Work") -> float:
        """How many times."""
        pairs = (self.flops, price.flops), (self.traffic, price.traffic)
        return min((max(have, 0) // each for have, each in pairs if each), default=math.inf)

    def share_of(self, whole: "Work") -> float:
        """The larger of its two parts' shares."""
        return max(self.flops / max(whole.flops, 1), self.traffic / max(whole.traffic, 1))


def total(works: Iterable[Work]) -> Work:
    return sum(works, Work())
