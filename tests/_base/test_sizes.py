import functools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from jaxops._base.sizes import as_bytes, limit_text

read = functools.partial(as_bytes, "fit", "memory")


@pytest.mark.parametrize(
    ("memory", "expected"),
    [
        ("40GiB", 40 * 2**30),
        ("80 GB", 80e9),
        (" 1.5\N{NO-BREAK SPACE}tib\n", 1.5 * 2**40),
        ("512mb", 512e6),
        ("4096", 4096),
        ("8e9 bytes", 8e9),
        (40e9, 40e9),
        (np.int64(7), 7),
    ],
)
def test_memory_as_people_write_it(memory, expected):
    assert read(memory) == expected


@pytest.mark.parametrize(
    "memory",
    ["", "lots", "40 G", "1,5 GB", "-1GB", "80%", -5, np.nan, np.inf, True],
)
@pytest.mark.parametrize("argument", ["memory", "offload"])
def test_an_unreadable_size_is_named(memory, argument):
    for op, arguments in (("lean", ()), ("fit", (np.ones(2),))):
        message = f"jaxops.{op}: {argument} must be .*; got {re.escape(repr(memory))}"
        with pytest.raises((TypeError, ValueError), match=message):
            getattr(jaxops, op)(np.sum, *arguments, **{argument: memory})


@pytest.mark.parametrize("zero", [0, "0 B"])
def test_only_offload_may_be_zero(zero):
    assert callable(jaxops.lean(np.sum, offload=zero))
    with pytest.raises(ValueError, match="memory must be a positive number"):
        jaxops.lean(np.sum, memory=zero)


@given(st.integers(1, 2**45))
def test_a_limit_s_text_allows_the_size_and_little_more(size):
    assert size <= read(limit_text(size)) * (1 + 1e-12) <= 1.1 * size + 1e-6


@settings(derandomize=True, max_examples=50)
@given(st.integers(1, 999), st.integers(0, 3), st.sampled_from(["", " "]))
def test_both_kinds_of_unit(number, power, space):
    text = f"{number}{space}{'KMGT'[power]}"
    assert read(f"{text}B") == number * 1000 ** (power + 1)
    assert read(f"{text}iB") == number << 10 * (power + 1)
