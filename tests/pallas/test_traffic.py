"""Guards on the bytes that the kernels move, and on their spills."""

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops._report.compiler import lower_for
from jaxops._report.traffic import Traffic, traffic
from tests.support.gpu_cases import Case, backward_alone, both_passes, compiled, kernel_profile

GUARDED = [
    Case("softmax", (4096, 32768)),
    Case("log_softmax", (16384, 1000)),
    Case("cross_entropy", (4096, 50257)),
    Case("layer_norm", (8192, 4096)),
    Case("rms_norm", (65536, 128)),
]


@pytest.mark.one_in(5)
@pytest.mark.parametrize("case", GUARDED, ids=str)
def test_the_default_is_near_the_floor_and_no_worse_than_stock(case, gpu_compiler):
    moved = both_passes(case, "default")
    assert 0.99 <= moved.bytes / case.floors()[1] <= 1.1
    assert moved.bytes <= 1.01 * both_passes(case, "stock").bytes
    kernels = [kernel_profile(case, "default", stage) for stage in ("forward", "backward")]
    assert {kernel.spilled_bytes for kernel in kernels if kernel} == {0}


@pytest.mark.one_in(3)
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
    assert 0.99 <= backward_alone(case, "pallas").bytes / case.floors()[0] <= 1.1
    assert kernel_profile(case, "pallas", "backward").spilled_bytes == 0


def bfloat16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def test_a_fused_mlp_takes_one_pass_for_both_gradients_and_the_activation(gpu_compiler):
    def gradients(g, x, bias, kernel):
        def layer(x, bias, kernel):
            return jaxops.activation_linear(x + bias, kernel, activation=jaxops.gelu)

        return jax.vjp(layer, x, bias, kernel)[1](g)

    types = bfloat16(8192, 8), bfloat16(8192, 2048), bfloat16(2048), bfloat16(2048, 8)
    # The sum with the bias takes 2 passes, the products 1 each, and the rest must take 4.
    assert compiled(gradients, *types).bytes / (2 * 8192 * 2048) < 8.2


def test_the_head_takes_loss_and_gradient_in_one_launch(gpu_compiler):
    step = jax.value_and_grad(jaxops.linear_cross_entropy, (0, 1))
    labels = jax.ShapeDtypeStruct((4096,), jnp.int32)
    text = lower_for("h100", step, bfloat16(4096, 1024), bfloat16(1024, 32000), labels).as_text()
    assert text.count("custom_call @mosaic_gpu") == 1


def test_traffic_counts_operands_results_slices_and_rereads(gpu_compiler):
    x = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    assert compiled(lambda a, b: a * b + a, x, x) == Traffic(1, 3 * 2**22)
    assert compiled(lambda a: jnp.sin(a[:256]), x) == Traffic(1, 2 * 2**20)
    too_wide = Case("softmax", (512, 262144), dtype=jnp.float32)
    assert backward_alone(too_wide, "pallas").bytes > 1.5 * too_wide.floors()[0]


def test_a_product_that_writes_in_place_counts_as_a_product():
    hlo = """
%in_place (x: f32[8,8], out: f32[16,8]) -> f32[16,8] {
  %x = f32[8,8]{1,0} parameter(0)
  %out = f32[16,8]{1,0} parameter(1)
  %product = f32[8,8]{1,0} custom-call(%x, %x), custom_call_target="__cublas$lt$matmul"
  ROOT %update = f32[16,8]{1,0} dynamic-update-slice(%out, %product)
}
ENTRY %main (x: f32[8,8], out: f32[16,8]) -> f32[16,8] {
  %x = f32[8,8]{1,0} parameter(0)
  %out = f32[16,8]{1,0} parameter(1)
  ROOT %fusion = f32[16,8]{1,0} fusion(%x, %out), kind=kCustom, calls=%in_place
}"""
    assert traffic(hlo).bytes == 2 * 8 * 8 * 4
    assert traffic(hlo, with_products=False).bytes == 0
