"""The temporary memory in use at each instruction, read from XLA's own dump of a compile."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxops._report.traced import TracedStep

_LIVE_RANGE = re.compile(r"^\s+(\S+\{[\d,]*\}):(\d+)-(\d+)$", re.MULTILINE)
# The colour after "@" is 0 for a device's own memory.
_VALUE = re.compile(r"value: <\d+ ([^\s{]+)(\{[\d,]*\})?[^>]*@0> \(size=(\d+),offset=(\d+)\)")


def live_bytes(traced: TracedStep) -> np.ndarray:
    """A loop's body counts once, with its stacks whole."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"xla_dump_to": folder, "xla_dump_hlo_as_text": True}
        # A hit in JAX's compilation cache would write no dump. This option is part of its key.
        traced.compile(
            options=options | {"xla_gpu_dump_autotune_results_to": f"{folder}/tuned.txt"}
        )
        files = [
            *Path(folder).glob("*buffer-assignment.txt"),
            *Path(folder).glob("*live-range.txt"),
        ]
        dump = "\n".join(file.read_text("utf-8") for file in files)
    ranges = {name: (int(first), int(last)) for name, first, last in _LIVE_RANGE.findall(dump)}
    if not ranges:
        raise NotImplementedError("jaxops: this compiler does not say when its buffers are in use")
    length = 1 + max(last for _, last in ranges.values())
    # Values at one offset share memory, as a loop's state does with its next, so each counts once.
    live, end = np.zeros(length, np.int64), np.zeros(length, np.int64)
    for offset, size, name in sorted(_temporaries(dump)):
        first, last = ranges.get(name, (0, -1))
        times = slice(first, last + 1)
        live[times] += (offset + size - end[times].clip(offset)).clip(0)
        end[times] = end[times].clip(offset + size)
    return live


def _temporaries(dump: str) -> Iterator[tuple[int, int, str]]:
    for allocation in dump.split("\nallocation ")[1:]:
        if "preallocated-temp" in allocation.partition("\n")[0]:
            for name, index, size, offset in _VALUE.findall(allocation):
                yield int(offset), int(size), name + (index or "{}")
