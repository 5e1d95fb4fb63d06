"""Sizes in bytes, from and to the text that people write."""

import math
import numbers
import re
from typing import Any

from jaxops._base.checks import reject

_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_SIZE = re.compile(r"\s*(\d*\.?\d+(?:e\+?\d+)?)\s*(?:(?:([kmgt])(i?))?b|bytes)?\s*", re.IGNORECASE)


def as_bytes(op: str, argument: str, value: Any, may_be_zero: bool = False) -> float:
    number = "a number of bytes" if may_be_zero else "a positive number of bytes"
    accepted = f'{number}, or text such as "40GiB" or "80 GB"'
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        reject(op, argument, accepted, repr(value), TypeError)
    if not isinstance(value, str):
        size = float(value)
    elif found := _SIZE.fullmatch(value):
        digits, prefix, is_binary = found.groups("")
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = float(digits) * (1024 if is_binary else 1000) ** power
    else:
        size = math.nan
    if not (0 < size < math.inf or (may_be_zero and size == 0)):
        reject(op, argument, accepted, repr(value))
    return size


def unit_of(size: float) -> tuple[str, int]:
    power = min(max(int(size).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return _UNITS[power], 1024**power


def size_text(size: float) -> str:
    name, scale = unit_of(size)
    return f"{size / scale:.{1 if scale > 1 else 0}f} {name}"


def limit_text(size: float) -> str:
    """For a user to write as a limit. It is rounded up, so that it allows ``size``."""
    name, scale = unit_of(size)
    return f"{math.ceil(10 * size / scale) / 10:g}{name}"


def type_text(dtype: Any, shape: tuple[int, ...]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"
