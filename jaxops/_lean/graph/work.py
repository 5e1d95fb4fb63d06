"""What it costs to run steps again: FLOPs for products, and a model of time for all else.

Such a step is taken to be bound by memory. It moves its largest array once, a view moves nothing,
and an FFT, a sort or a solve moves it as often as its rule says.
"""

import math
import operator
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
    waiting: float = 0  # This is the time of copies to and from the host that no work hides.
    host: float = 0  # These are the bytes that one device pins there.

    @property
    def _parts(self) -> tuple[float, ...]:
        return self.flops, self.traffic, self.waiting, self.host

    def __add__(self, other: "Work") -> "Work":
        return Work(*map(operator.add, self._parts, other._parts))

    def __sub__(self, other: "Work") -> "Work":
        return Work(*map(operator.sub, self._parts, other._parts))

    def __mul__(self, factor: float) -> "Work":
        return Work(*(part * factor for part in self._parts))

    def __truediv__(self, count: float) -> "Work":
        return Work(*(part / count for part in self._parts))

    def __bool__(self) -> bool:
        return any(self._parts)

    @property
    def time(self) -> float:
        """It is counted in FLOPs."""
        return self.flops + _FLOPS_PER_BYTE * self.traffic + self.waiting

    @property
    def repeats(self) -> "Work":
        """Without the copies."""
        return Work(self.flops, self.traffic)

    def is_within(self, limit: "Work") -> bool:
        return all(map(operator.le, self._parts, limit._parts))

    def at_most(self, limit: "Work") -> "Work":
        return Work(*map(min, self._parts, limit._parts))

    def pays_for(self, price: "Work") -> float:
        """How many times."""
        pairs = zip(self._parts, price._parts, strict=True)
        limited = ((max(have, 0), each) for have, each in pairs if each and have < math.inf)
        return min((have // each for have, each in limited), default=math.inf)

    def share_of(self, whole: "Work") -> float:
        """The largest of the shares of its parts that take time."""
        shares = (
            (self.flops, whole.flops),
            (self.traffic, whole.traffic),
            (self.waiting, whole.time),
        )
        return max(part / max(of, 1) for part, of in shares)


def total(works: Iterable[Work]) -> Work:
    return sum(works, Work())
