"""Arrays past 2³¹ elements trace and lower, and no index could wrap."""

import math
import re

import jax
import pytest

import jaxops
from jaxops.testing._catalogue import subject_for
from jaxops.vjp.core.record import OPS

HUGE = 2**32 + 5


def assert_lowers_without_long_indices(function, *types):
    """Returns the lowered text."""
    text = jax.jit(function).lower(*types).as_text()
    indices = re.findall(r"iota dim = (\d+) : tensor<([\dx]+)x(\w+)>", text)
    lengths = [(int(shape.split("x")[int(axis)]), dtype) for axis, shape, dtype in indices]
    assert [(n, dtype) for n, dtype in lengths if n > 2**31 and not dtype.endswith("64")] == []
    return text


def test_the_guard_sees_an_index_that_would_wrap():
    with pytest.raises(AssertionError):
        assert_lowers_without_long_indices(lambda: jax.lax.iota("int32", HUGE))


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_a_huge_batch(op):
    subject = subject_for(op)
    types = [
        jax.ShapeDtypeStruct([2**27 if i == axis else n for i, n in enumerate(a.shape)], a.dtype)
        for a, axis in zip(subject.args, subject.axes["batch"], strict=True)
    ]
    assert max(math.prod(t.shape) for t in types) > 2**31
    assert_lowers_without_long_indices(subject.differentiate(subject.loss), *types)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jaxops.relu(x[:, 0]),
        lambda x: jaxops.softmax(x, axis=0),
        lambda x: jaxops.max_pool(x, (3,), 2, "SAME"),
    ],
)
def test_one_huge_axis(function):
    gradient = jax.grad(lambda x: function(x).sum())
    text = assert_lowers_without_long_indices(gradient, jax.ShapeDtypeStruct((HUGE, 1), "float32"))
    assert f"-> (tensor<{HUGE}x1xf32>" in text
