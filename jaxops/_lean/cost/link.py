"""How fast each card copies to and from the host, beside how fast it computes."""

import re

# These are rough and unmeasured: dense 16-bit TFLOP/s, and the GB/s of the link each way.
_CARDS = {
    "T4": (65, 12),
    "V100": (125, 12),
    "A10G?": (70, 25),
    "L4": (120, 25),
    "4090": (165, 25),
    "A100|A800|L40S?": (330, 25),
    "GH200": (800, 400),
    "B200": (2000, 50),
}
_OTHERWISE = 800, 50  # These are an H100's and an H200's.


def flops_per_copied_byte(kind: str) -> float:
    named = (rates for name, rates in _CARDS.items() if re.search(rf"\b({name})\b", kind))
    tflops, link = next(named, _OTHERWISE)
    return 1000 * tflops / link
