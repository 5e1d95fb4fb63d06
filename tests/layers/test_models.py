"""Changing the import makes no model worse on a GPU. These are the benchmark's, most cut short."""

import pytest

import jaxops
from tests.helpers import NEWEST

pytest.importorskip("flax.linen", reason="needs the extra flax")

from tests.support.models import convnets, transformers, unet
from tests.support.models.costs import cost
from tests.support.models.style import Style

pytestmark = pytest.mark.full
# Each has the most that it may need of stock's peak.
MODELS = {
    "GPT-2": (transformers.gpt2(depth=2), 1.02),
    "Llama": (transformers.llama(depth=2), 1.02),
    "Llama, scanned": (transformers.llama(classes=4096, scan=True), 1 / 1.6),
    "ViT-B": (transformers.vit(), 1 / 1.2),
    "ResNet-50": (convnets.resnet50(stages=[(64, 2, 1)]), 1.02),
    "MobileNet V2": (convnets.mobilenet_v2(stages=[(24, 2, 2)]), 1.02),
    "VGG-16": (convnets.vgg16(stages=[(64, 2), (128, 2)]), 1 / 2.5),
    "U-Net": (unet.unet(widths=(128, 256), blocks=1), 1.02),
    "GroupNorm stack": (unet.group_norm_stack(depth=3), 1.02),
}


@pytest.mark.parametrize("target", ["h100", "a100"])
@pytest.mark.parametrize("name", MODELS)
@NEWEST
def test_the_import_is_no_worse_than_stock(name, target, gpu_compiler):
    model, share = MODELS[name]
    stock, ours = (cost(model, style, target) for style in (Style(), Style(jaxops.linen)))
    assert ours.peak_bytes <= share * stock.peak_bytes
    assert ours.moved_bytes <= 1.05 * stock.moved_bytes
    assert ours.product_flops <= stock.product_flops


# On the largest images, XLA gives one bias's gradient in each block a pass of its own.
@pytest.mark.parametrize(
    ("shape", "share"),
    [
        pytest.param((16, 64, 64, 64), 1, id="few channels"),
        pytest.param((32, 32, 32, 256), 1, id="middle"),
        pytest.param((32, 16, 16, 512), 1, id="small images"),
        pytest.param((4, 128, 128, 128), 1.05, id="large images"),
    ],
)
@NEWEST
def test_the_bytes_of_residual_blocks_with_group_norms(shape, share, gpu_compiler):
    model = unet.residual_stack(shape)
    stock, ours = (cost(model, style, "h100") for style in (Style(), Style(jaxops.linen)))
    assert ours.moved_bytes <= share * stock.moved_bytes
    assert ours.peak_bytes <= 1.02 * stock.peak_bytes


def test_a_scanned_llama_on_flax_s_attention_needs_far_less(gpu_compiler):
    model = transformers.llama(scan=True, flax_attention=True)
    stock, ours = (cost(model, style, "h100") for style in (Style(), Style(jaxops.linen)))
    assert stock.peak_bytes >= 1.8 * ours.peak_bytes
