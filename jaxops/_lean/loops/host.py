"""A loop's stacks in host memory, with each copy beside the work of another turn.

The stacks run one turn late: a turn sends off what the one before it kept, and the last turn's
stays on the device. So on the way back, each turn fetches what the next one will need. Nothing
but the scan itself touches a stack, since XLA would run any other step on the host's processor.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import Array

from jaxops._lean.emit.storage import blank, to_device, to_host
from jaxops._lean.graph.graph import Value

Arrays = list[Any]
# This takes the number of steps before it, a carry and a slice, as the body of a scan does.
Body = Callable[[Array, Any, Any], tuple[Any, Any]]
# This takes a body, a carry, and any stacks to go back over.
Loop = Callable[[Body, Any, Arrays | None], tuple[Any, Any]]


class OnHost(NamedTuple):
    """The stack of a value. Without ``last``, it does not run late."""

    stack: Any
    last: Any


class Offload(NamedTuple):
    """The ``values`` whose stacks are on the host. To overlap, the device holds one more turn's."""

    values: frozenset[Value] = frozenset()
    overlaps: bool = False

    def forward(self, loop: Loop, body: Body, carry: Any, kept: Sequence[Value]) -> Any:
        """The last carry, and the stacks of the values that ``body`` gives as ``kept``."""
        chosen = [index for index, value in enumerate(kept) if value in self.values]

        def turn(time: Array, pair: Any, _: None) -> tuple[Any, Arrays]:
            carry, earlier = pair
            carry, arrays = body(time, carry, None)
            sent = {index: to_host(earlier.get(index, arrays[index])) for index in chosen}
            return (carry, {i: arrays[i] for i in earlier}), _replaced(arrays, sent)

        blanks = {index: blank(kept[index]) for index in chosen if self.overlaps}
        (carry, last), stacks = loop(turn, (carry, blanks), None)
        return carry, _replaced(stacks, {i: OnHost(stacks[i], last.get(i)) for i in chosen})


def back_over(loop: Loop, body: Body, carry: Any, stacks: Arrays) -> Any:
    """The last carry. ``body`` gets each turn's values on the device, wherever their stacks are."""
    chosen = {index: each for index, each in enumerate(stacks) if isinstance(each, OnHost)}

    def turn(time: Array, pair: Any, slices: Arrays) -> tuple[Any, None]:
        carry, at_hand = pair
        fetched = {index: to_device(slices[index]) for index in chosen}
        carry, _ = body(time, carry, _replaced(slices, fetched | at_hand))
        return (carry, {index: fetched[index] for index in at_hand}), None

    last = {index: each.last for index, each in chosen.items() if each.last is not None}
    plain = _replaced(stacks, {index: each.stack for index, each in chosen.items()})
    return loop(turn, (carry, last), plain)[0][0]


def _replaced(arrays: Arrays, changes: dict[int, Any]) -> Arrays:
    return [changes.get(*pair) for pair in enumerate(arrays)]
