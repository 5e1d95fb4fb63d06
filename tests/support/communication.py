"""What a compiled program sends between devices."""

import collections
import math
import re

_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-done)?\("
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_CALLED = re.compile(r"(?:body|calls|to_apply)=(%[\w.-]+)")
_TRIPS = re.compile(r'"known_trip_count":\{"n":"(\d+)"')


def communicated_bytes(compiled):
    """By kind, the bytes that its collectives give one device, in every iteration of a loop."""
    pattern = r"^(ENTRY|%\S+) [^\n]*\{\n(.*?)^\}"
    computations = dict(re.findall(pattern, compiled.as_text(), re.S | re.M))
    found = collections.Counter()

    def add(name, times):
        for line in computations[name].splitlines():
            if match := _COLLECTIVE.search(line):
                for bits, shape in _ARRAY.findall(match[1]):
                    size = math.prod(map(int, filter(None, shape.split(","))))
                    found[match[2]] += times * size * int(bits or 8) // 8
            elif called := _CALLED.search(line):
                trips = _TRIPS.search(line)
                add(called[1], times * (int(trips[1]) if trips else 1))

    add("ENTRY", 1)
    return found
