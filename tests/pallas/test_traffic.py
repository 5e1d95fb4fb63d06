"""Guards on the bytes that the kernels move and on their registers."""

import jax
import jax.numpy as jnp
import pytest

from tests.support.gpu_cases import Case, backward_alone, both_passes, compiled
from tests.support.traffic import Traffic

GUARDED = [
    Case("softmax", (4096, 32768)),
    Case("log_softmax", (16384, 1000)),
    Case("cross_entropy", (4096, 50257)),
    Case("layer_norm", (4096, 4096)),
    Case("rms_norm", (65536, 128)),
]


@pytest.mark.parametrize("case", GUARDED, ids=str)
def test_the_default_is_near_the_floor_and_no_worse_than_stock(case, gpu_compiler):
    moved, code = both_passes(case, "default")
    assert 0.99 <= moved.bytes / case.floors()[1] <= 1.1
    assert moved.bytes <= 1.01 * both_passes(case, "stock")[0].bytes
    assert code.spilled_bytes == 0


@pytest.mark.parametrize(
    "case",
    [
        Case("relu", (4096, 4096)),
        Case("gelu", (4099, 777)),
        Case("lsq_quantize", (4096, 4096), {"qmin": 0, "qmax": 3}),
    ],
    ids=str,
)
def test_elementwise_kernels_are_near_the_floor(case, gpu_compiler):
    moved, code = backward_alone(case, "pallas")
    assert 0.99 <= moved.bytes / case.floors()[0] <= 1.1
    assert code.spilled_bytes == 0


def test_traffic_counts_operands_results_slices_and_rereads(gpu_compiler):
    x = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    assert compiled(lambda a, b: a * b + a, x, x)[0] == Traffic(1, 3 * 2**22)
    assert compiled(lambda a: jnp.sin(a[:256]), x)[0] == Traffic(1, 2 * 2**20)
    too_wide = Case("softmax", (512, 262144), dtype=jnp.float32)
    assert backward_alone(too_wide, "pallas")[0].bytes > 1.5 * too_wide.floors()[0]
