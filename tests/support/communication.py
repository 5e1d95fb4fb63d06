"""What a compiled program sends between devices."""

import collections
import math
import re
from typing import NamedTuple

_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-done)?\("
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_CALLED = re.compile(r"(?:body|calls|to_apply)=(%[\w.-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


class Sent(NamedTuple):
    """An array that a collective gives one device, so many ``times`` in a step."""

    kind: str
    instruction: str
    shape: tuple[int, ...]
    bytes: int
    times: int
    is_in_a_loop: bool

    @property
    def size(self):
        return math.prod(self.shape)


def collectives(compiled):
    pattern = r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}"
    computations = dict(re.findall(pattern, compiled.as_text(), re.S | re.M))

    def sent_by(name, times, is_in_a_loop):
        for line in computations[name].splitlines():
            if match := _COLLECTIVE.search(line):
                for bits, sizes in _ARRAY.findall(match[1]):
                    shape = tuple(map(int, filter(None, sizes.split(","))))
                    size = math.prod(shape) * int(bits or 8) // 8
                    yield Sent(
                        match[2], line.partition("=")[0].strip(), shape, size, times, is_in_a_loop
                    )
            elif called := _CALLED.search(line):
                trips = _TRIPS.search(line)
                count = times * (int(trips[1]) if trips else 1)
                yield from sent_by(called[1], count, is_in_a_loop or "body=" in line)

    return [*sent_by("ENTRY", 1, False)]


def communicated_bytes(compiled):
    """By kind, the bytes that its collectives give one device, in every iteration of a loop."""
    found = collections.Counter()
    for each in collectives(compiled):
        found[each.kind] += each.times * each.bytes
    return found
