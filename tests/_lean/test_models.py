"""What lean gains on whole models, and what planning them costs. These are the benchmark's."""

import itertools
import sys

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxops
from jaxops._report.compiler import lower_for, peak_bytes
from tests.helpers import NEWEST

pytest.importorskip("flax.linen", reason="needs the extra flax")

from tests.support.models import FULL, SMALL, transformers
from tests.support.models.costs import cost
from tests.support.models.style import Style

BY_HAND = {"policy": jax.checkpoint_policies.nothing_saveable, "fused_head": True}


# Each has the least that it gains with no product repeated, and the most bytes that it then moves.
# The manual says that none moves more than a quarter more than stock.
BOUNDS = {
    "GPT-2": (4.5, 1.15),
    "Llama": (3, 1.15),
    "Llama, scanned": (4, 1.15),
    "Llama, Flax attention": (2.5, 1.15),
    "Llama, Flax attention, scanned": (2.5, 1.25),
    "ViT-B": (1.7, 1.15),
    "ResNet-50": (1.7, 1.15),
    "MobileNet V2": (1.8, 1.25),
    "VGG-16": (3.4, 1.15),
    "U-Net": (1.6, 1.25),
    "GroupNorm stack": (1.5, 1.15),
}
SHALLOWER = {"GPT-2": transformers.gpt2(depth=4), "ViT-B": transformers.vit(depth=4)}


def assert_allowances_are_kept_and_beat_checkpointing(model, target, shares, **options):
    """This gives stock's cost, and then that at each share."""
    costs = [cost(model, Style(recompute=share, **options), target) for share in (None, *shares)]
    for smaller, larger in itertools.pairwise(costs):
        assert larger.peak_bytes <= smaller.peak_bytes
    for share, found in zip(shares, costs[1:], strict=True):
        assert found.product_flops <= (1 + share) * costs[0].product_flops
    assert costs[-1].peak_bytes <= cost(model, Style(**BY_HAND, **options), target).peak_bytes
    return costs


@pytest.mark.full
@NEWEST
@pytest.mark.parametrize("name", FULL)
def test_each_model_on_an_h100(name, gpu_compiler):
    model, (gain, most_moved) = (FULL | SHALLOWER)[name], BOUNDS[name]
    shares = (0, 0.05, 1 / 3) if name in SHALLOWER else (0, 1 / 3)
    stock, lean, *_ = assert_allowances_are_kept_and_beat_checkpointing(model, "h100", shares)
    assert gain * lean.peak_bytes <= stock.peak_bytes
    assert lean.moved_bytes <= most_moved * stock.moved_bytes


@NEWEST
@pytest.mark.full
@pytest.mark.parametrize("name", ["Llama, Flax attention", "Llama, scanned"])
def test_a_llama_on_a_cpu(name):
    shares = 0, 0.05, 1 / 3
    assert_allowances_are_kept_and_beat_checkpointing(SMALL[name], "cpu", shares, dtype=jnp.float32)


def residual_mlp(activation):
    def loss(kernels, x):
        for kernel in kernels:
            x += activation(x @ kernel + kernel[0])
        return jnp.mean(x**2)

    return loss


def with_z_loss(kernels, x):
    """The logits have a second use, so the head stays as it is."""
    logits = jax.nn.gelu(x @ kernels[0]) @ jnp.tile(kernels[1], 8)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(x)))
    return losses.mean() + 1e-4 * jnp.mean(jax.nn.logsumexp(logits, -1) ** 2)


@pytest.mark.parametrize(
    "loss",
    [*map(residual_mlp, (jax.nn.gelu, jax.nn.silu, jnp.tanh)), with_z_loss],
    ids=["gelu", "silu", "tanh", "z-loss"],
)
def test_with_little_to_gain_nothing_is_lost(loss):
    kernels = [jax.ShapeDtypeStruct((512, 512), jnp.float32)] * 2
    x = jax.ShapeDtypeStruct((2048, 512), jnp.float32)
    stock, lean = (
        peak_bytes(lower_for("cpu", jax.value_and_grad(fn), kernels, x).compile())
        for fn in (loss, jaxops.lean(loss))
    )
    assert lean <= 1.02 * stock


def test_planning_grows_linearly_with_the_depth():
    """Calls are counted, since a time would depend on the machine."""

    def calls(depth):
        kernels = [jax.ShapeDtypeStruct((128, 128), jnp.float32)] * depth
        step = jax.grad(jaxops.lean(residual_mlp(jax.nn.gelu), recompute=0.2))
        counter = itertools.count()
        sys.setprofile(lambda frame, *_: "_lean" in frame.f_code.co_filename and next(counter))
        try:
            jax.eval_shape(step, kernels, jax.ShapeDtypeStruct((1024, 128), jnp.float32))
        finally:
            sys.setprofile(None)
        return next(counter)

    assert calls(32) <= 5 * calls(8)
