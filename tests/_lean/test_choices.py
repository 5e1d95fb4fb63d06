"""``lean`` takes what lowers the peak, leaves the rest, and is never worse than JAX alone."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxops
from jaxops._report import cudnn
from jaxops._report.compiler import peak_bytes, tracing_for
from tests.helpers import NEWEST
from tests.support.lean import plan_of, taking_plan, without_tiles
from tests.support.ordinary import PROGRAMS, array, cross_entropy, energy

# On each of these some plan that looks good needs more than stock.
TRAPS = {
    "cpu": ("linear probe", "long filter", "first convolution", "depthwise multiplier"),
    "h100": ("smoothed", "preference", "linear probe"),
}


def lowered(target, loss, types, recompute):
    chosen = loss if recompute is None else jaxops.lean(loss, recompute=recompute)
    with tracing_for(target, *types) as placed, cudnn.assumed():
        return cudnn.lower_with_stand_in(jax.jit(jax.value_and_grad(chosen)).trace(*placed))[0]


@pytest.mark.one_in(3)
@NEWEST
@pytest.mark.parametrize(
    ("target", "name"),
    [
        pytest.param(target, name, marks=() if name in TRAPS[target] else pytest.mark.full)
        for target in TRAPS
        for name in PROGRAMS
    ],
    indirect=["target"],
)
def test_it_is_never_worse(target, name):
    program = PROGRAMS[name](1, jnp.float32 if target == "cpu" else jnp.bfloat16)
    stock, *others = (lowered(target, *program, share) for share in (None, 0, 0.1, 1 / 3, 1))
    limit = 1.02 * peak_bytes(stock.compile())
    for step in {step.as_text(): step for step in others}.values():
        assert peak_bytes(step.compile()) <= limit


@pytest.mark.parametrize("recompute", [0, 1])
def test_with_nothing_to_gain_the_program_is_jax_s_own(recompute):
    def loss(kernel, x):
        return jnp.tanh(x @ kernel).sum()

    types = array(jnp.float32, 256, 256), array(jnp.float32, 4096, 256)
    with without_tiles():
        ours, stock = (lowered("cpu", loss, types, share).as_text() for share in (recompute, None))
    assert ours == stock


def attend(x):
    return jax.nn.softmax(x @ x.mT) @ x


def test_each_option_is_weighed_alone():
    """The allowance would pay for both, but the head's logits are freed before the peak."""

    def loss(operands, labels):
        x, kernel = operands
        return jnp.sin(cross_entropy(attend(x)[:, :40].reshape(-1, 32) @ kernel, labels)).sum()

    types = [array(jnp.float32, 8, 4096, 32), array(jnp.float32, 32, 4096)], array(jnp.int32, 320)
    with taking_plan(-1):
        assert len(plan_of(loss, *types, recompute=1).options) == 2
    (option,) = plan_of(loss, *types, recompute=1).options
    assert option.name == "dot_product_attention"


def test_the_allowance_goes_to_the_loop_where_it_frees_most():
    """Both loops do as many FLOPs, but the narrow one's products are 16 times as large."""

    def loop(kernels, x):
        def layer(x, kernel):
            for _ in range(4):
                x = jnp.sin(x @ kernel)
            return x, ()

        return energy(lax.scan(layer, x, kernels)[0])

    def loss(kernels, inputs):
        return sum(map(loop, kernels, inputs))

    kernels = [array(jnp.float32, 8, width, width) for width in (32, 512)]
    inputs = [array(jnp.float32, rows, width) for rows, width in ((65536, 32), (256, 512))]
    with without_tiles():
        plan = plan_of(loss, kernels, inputs, recompute=0.13)
    spent = {option.replaces.outputs[0].shape[-1]: option.work.flops for option in plan.options}
    assert not spent.get(512)
    # An equal share for each loop would be half of this.
    assert 0.11 * plan.region.plain.flops < spent[32] <= 0.13 * plan.region.plain.flops


@pytest.mark.full
@NEWEST
def test_a_little_work_that_halves_what_is_saved_settles_a_tie():
    """The last layer's hidden array is alive at the peak whether it is saved or repeated."""

    def layer(kernels, x, sizes):
        up, down = kernels
        return x + lax.ragged_dot(jax.nn.silu(lax.ragged_dot(x, up, sizes)), down, sizes)

    def loss(layers, x, sizes, layer=layer):
        for kernels in layers:
            x = layer(kernels, x, sizes)
        return energy(x)

    kernels = array(jnp.float32, 4, 64, 512), array(jnp.float32, 4, 512, 64)
    types = [kernels] * 6, array(jnp.float32, 16384, 64), array(jnp.int32, 4)
    ours = jaxops.report(jaxops.lean(loss, recompute=0.4), *types)
    by_hand = jaxops.report(functools.partial(loss, layer=jax.checkpoint(layer)), *types)
    assert ours.saved_bytes <= by_hand.saved_bytes
    assert ours.temp_bytes <= by_hand.temp_bytes
