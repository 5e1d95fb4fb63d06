"""Every default kernel has enough loads under way, time for its instructions, and no spills."""

import pytest

from jaxops._base.compat import JAX_VERSION
from tests.helpers import matrix_cell
from tests.support.gpu_cases import Case, kernel_profile
from tests.support.machine_code import NEEDED_IN_FLIGHT, executed

WIDTHS = {
    ("layer_norm", "forward"): (768, 128, 1152, 5120),
    ("layer_norm", "backward"): (768, 128, 1152, 4096),
    ("rms_norm", "forward"): (4096, 576, 2048, 12288),
    ("rms_norm", "backward"): (2048, 576, 4096, 5120),
    ("softmax", "forward"): (32768, 50257),
    ("softmax", "backward"): (1000, 197, 50257),
    ("log_softmax", "forward"): (50257, 128256),
    ("log_softmax", "backward"): (32000, 128, 4096),
    ("cross_entropy", "forward"): (128256, 128, 1000, 50257),
    ("linear_cross_entropy", "forward"): (32000, 50257),
}


@pytest.mark.one_in(5)
@pytest.mark.parametrize(
    ("op", "stage", "width", "dtype"),
    [
        matrix_cell(
            *key,
            width,
            dtype,
            id="-".join([*key, str(width), dtype]),
            quick=(width, dtype) == (widths[0], "bfloat16"),
        )
        for key, widths in WIDTHS.items()
        for width in widths
        for dtype in ("bfloat16", "float16", "float32")
    ],
)
def test_a_default_kernel_keeps_memory_busy(op, stage, width, dtype, gpu_compiler):
    if JAX_VERSION < (0, 11):
        pytest.skip("the kernels are tuned on the code that later versions of Mosaic make")
    case = Case(op, (max(4096, 2**25 // width), width), dtype=dtype)
    found = kernel_profile(case, "default", stage)
    if found.prefetches:
        assert found.is_all_resident
        assert found.bytes_in_flight >= NEEDED_IN_FLIGHT / 2
    else:
        assert found.bytes_in_flight >= NEEDED_IN_FLIGHT
    assert 1 < found.instructions <= found.instruction_budget
    assert found.special_functions <= found.special_budget
    assert found.spilled_bytes == 0


@pytest.mark.parametrize(
    ("case", "stage"),
    [
        (Case("layer_norm", (4096, 32768)), "backward"),
        (Case("layer_norm", (4096, 7168)), "backward"),
        (Case("rms_norm", (4096, 6144), dtype="float32"), "backward"),
        (Case("layer_norm", (8192, 777)), "forward"),
    ],
    ids=str,
)
def test_a_kernel_that_could_not_is_not_the_default(case, stage, gpu_compiler):
    assert kernel_profile(case, "default", stage) is None


def test_instructions_count_once_per_trip_of_each_loop_around_them():
    sass = """
        /*0000*/ MOV R0, RZ ;
.L_x_0:
        /*0010*/ LDG.E R1, [R2] ;
.L_x_1:
        /*0020*/ MUFU.EX2 R1, R1 ;
        /*0030*/ @P0 BRA `(.L_x_1) ;
        /*0040*/ @!P1 BRA `(.L_x_0) ;
        /*0050*/ EXIT ;
.L_x_2:
        /*0060*/ BRA `(.L_x_2) ;
    """
    counts = [("MOV", 1), ("LDG.E", 5), ("MUFU.EX2", 15), ("BRA", 15), ("BRA", 5), ("EXIT", 1)]
    assert executed(sass, [3, 5]) == counts
