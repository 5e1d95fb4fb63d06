"""Small residuals must lower the compiled peak, which takes the barriers."""

import jax.numpy as jnp
import pytest

import jaxops
from benchmarks import workloads
from benchmarks.workloads import STOCK, Style
from jaxops._compiler import lower_for, peak_bytes


@pytest.fixture(params=["cpu", "h100"])
def target(request):
    if request.param != "cpu":
        request.getfixturevalue("gpu_compiler")
    return request.param


def peak(workload, style, target):
    arguments = workload.arguments(style, jnp.float32 if target == "cpu" else jnp.bfloat16)
    return peak_bytes(lower_for(target, workload.step(style), *arguments).compile())


@pytest.mark.parametrize("scan", [False, True], ids=["unrolled", "scan"])
def test_a_cnn_needs_a_fraction_of_the_memory(target, scan):
    workload = workloads.pooled_blocks((32, 32, 32, 16), depth=12)
    stock, ours = (peak(workload, Style(ops, scan=scan), target) for ops in (STOCK, jaxops))
    assert stock / ours >= 2.8
