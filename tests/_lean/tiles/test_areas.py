"""What is tiled, at what price, and how it combines with the rest of JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

import jaxops
from jaxops._lean.plans import listening
from jaxops._report.measure import live_product_flops
from tests.helpers import normal
from tests.support.lean import assert_agrees, assert_close, tiled, tiles_in
from tests.support.wide_programs import clipped_gradient

pytestmark = pytest.mark.usefixtures("quick_compile", "small_tiles")
X, W = normal((53, 4), (4, 96))  # The rows are a prime.
POLICIES = jax.checkpoint_policies


def energy(w, x):
    return jnp.square(jnp.tanh(x @ w)).mean()


def mlp(w, x, change=jnp.tanh):
    return x + change(x @ w) @ w.T / 16


def flops(function, *args):
    step = jax.jit(jax.value_and_grad(function, range(len(args))))
    return live_product_flops(step.trace(*args))


def check(transform, loss, *args, recompute=0.0, tolerance=2e-5):
    """``transform(loss)(*args)`` is the same under ``lean``. It gives the areas that were tiled."""
    with listening() as plans:
        ours = jax.jit(transform(jaxops.lean(loss, recompute=recompute)))(*args)
    assert_close(ours, jax.jit(transform(loss))(*args), tolerance)
    found = tiles_in(plans.values())
    assert found
    return found


def test_a_sum_over_rows_repeats_no_product():
    check(jax.value_and_grad, energy, W, X)
    assert flops(jaxops.lean(energy), W, X) == flops(energy, W, X)


def test_a_second_loop_is_paid_for():
    def loss(w, x):
        return jnp.sort(mlp(w, x), 0)[9].sum()

    assert not any(option.area.flops for option in tiled(loss, W, X, recompute=0.16))
    check(lambda f: jax.grad(f, (0, 1)), loss, W, X, recompute=0.17)
    assert 6 * flops(jaxops.lean(loss, recompute=0.17), W, X) == 7 * flops(loss, W, X)


def with_metrics(w, x):
    logits = x @ w
    fit, size = jnp.sin(logits).mean(), jnp.square(jax.nn.logsumexp(logits, 1)).mean()
    return fit + size / 9, (fit, size, logits.argmax(1), logits.max(), abs(logits).mean(0))


def test_metrics_cost_no_product():
    check(functools.partial(jax.value_and_grad, has_aux=True), with_metrics, W, X)
    first = lambda loss: lambda *args: loss(*args)[0]  # noqa: E731
    assert flops(first(jaxops.lean(with_metrics)), W, X) == flops(first(with_metrics), W, X)


@pytest.mark.parametrize("weights", [(0, 1, 0), (2, 0, 1), (0, 0, 3)])
def test_a_metric_has_its_gradient_too(weights):
    def total(results):
        loss, (fit, *_, means) = results
        return sum(k * each.sum() for k, each in zip(weights, (loss, fit, means), strict=True) if k)

    check(lambda loss: jax.grad(lambda *args: total(loss(*args)), (0, 1)), with_metrics, W, X)


def test_a_rule_that_is_not_linear_gets_the_real_cotangent():
    def loss(w, x):
        return clipped_gradient(jnp.tanh(x @ w)).sum()

    assert not tiled(loss, W, X)
    check(lambda f: jax.grad(lambda *args: f(*args) / 1000), loss, W, X, recompute=1)


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda x, t: (straight_through(*x), t[0]))

TRANSFORMS = {
    "vmap of grad": lambda f: lambda w, x: jax.vmap(jax.grad(f), (None, 0))(w, jnp.stack([x, -x])),
    "jvp": lambda f: lambda w, x: jax.jvp(f, (w, x), (jnp.cos(w), x)),
    "jvp of grad": lambda f: lambda w, x: jax.jvp(jax.grad(f), (w, x), (jnp.cos(w), x)),
    "grad of grad": lambda f: jax.grad(lambda w, x: jnp.square(jax.grad(f, 1)(w, x)).sum()),
    "grad of jvp": lambda f: jax.grad(lambda w, x: jax.jvp(f, (w, x), (w, jnp.cos(x)))[1]),
    "grad of checkpoint": lambda f: jax.grad(jax.checkpoint(f)),
}
LOSSES = {
    "one loop": lambda w, x: (straight_through(x @ w) ** 3).mean(),
    "two loops": lambda w, x: (mlp(w, x, lambda z: straight_through(z) ** 2).cumsum(0) ** 2).mean(),
    "totals that are saved": lambda w, x: jnp.sort(jax.nn.softmax(x @ w, 0) ** 2 @ w.T, 0)[
        -3:
    ].sum(),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_each_transformation(transform, loss):
    check(TRANSFORMS[transform], LOSSES[loss], W, X, recompute=2)


def test_a_loss_of_mapped_examples():
    def losses(loss):
        return jax.grad(lambda w, x: jnp.sin(jax.vmap(loss, (None, 0))(w, x)).sum())

    check(losses, energy, W, jnp.stack([X, X**2]), recompute=0.5)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_dropout_keeps_stock_s_mask(impl):
    def loss(w, x):
        kept = jax.random.bernoulli(jax.random.key(3, impl=impl), 0.5, (53, 96))
        return jnp.where(kept, jnp.sin(x @ w), 0).sum()

    (option,) = check(jax.value_and_grad, loss, W, X)
    masks = [value for value in option.step.inputs if value.shape == (53, 96)]
    assert [value.aval.dtype for value in masks] == [np.dtype(bool)] * (impl == "rbg")


def test_layers_that_share_a_bias_have_a_loop_each():
    def loss(table, x):
        bias = table[abs(jnp.arange(53)[:, None] - jnp.arange(53))]
        for _ in range(3):
            x = jnp.sort(x + jax.nn.softmax(x @ x.T + bias) @ x, 0)
        return x.std()

    found = check(jax.grad, loss, W[0], X, recompute=1)
    assert len(found) == 3 and len({option.alike for option in found}) <= 2


def network(kernels, x, norm=lambda x: x):
    for kernel in kernels:
        x = jax.nn.relu(norm(x @ kernel / 4))
    return x.mean()


def scanned(kernels, x, wrap=lambda f: f):
    def layer(x, kernel):
        return jnp.tanh(x @ kernel.astype(x.dtype) / 4 + kernels[0, 0]), ()

    return jnp.square(lax.scan(wrap(layer), x, kernels)[0]).mean()


def convolutional(kernels, x):
    x = x.reshape(-1, 4, 4, 1).repeat(4, 3)
    for kernel in kernels:
        layout = "NHWC", "HWIO", "NHWC"
        x = lax.conv_general_dilated(
            x, kernel[:9].reshape(3, 3, 4, 4), (1, 1), "SAME", None, None, layout
        )
        x = lax.reduce_window(jnp.tanh(x / 6), -jnp.inf, lax.max, (1, 2, 2, 1), (1,) * 4, "SAME")
    return x.mean()


def physics(kernels, x):
    def error(point):
        field = lambda point: jnp.tanh(jnp.tanh(point @ kernels[0, :2]) @ kernels[1]).sum()  # noqa: E731
        return jnp.trace(jax.hessian(field)(point)) ** 2

    return jax.vmap(error)(x[:, :2]).mean()


WHOLE_STEPS = {
    "layers": network,
    "a layer norm": functools.partial(network, norm=jax.nn.standardize),
    "our norm": functools.partial(network, norm=jaxops.rms_norm),
    "a scan": scanned,
    "a scan of checkpoints": functools.partial(scanned, wrap=jax.checkpoint),
    "convolutions": convolutional,
    "a Hessian": physics,
}
DEEP = normal((4, 16, 16), (203, 16))


@pytest.mark.one_in(3)
@pytest.mark.parametrize("name", WHOLE_STEPS)
def test_the_whole_step_accumulates_its_gradient(name):
    loss = WHOLE_STEPS[name]
    found = tiled(loss, *DEEP)
    assert [option.sized.tiling.length for option in found] == [203]
    assert flops(jaxops.lean(loss), *DEEP) <= flops(loss, *DEEP)
    assert_agrees(loss, *DEEP)


@pytest.mark.parametrize("recompute", [0, 9])
def test_but_never_across_a_batch_norm(recompute):
    loss = functools.partial(network, norm=lambda x: jax.nn.standardize(x, 0))
    along_the_batch = (
        o for o in tiled(loss, *DEEP, recompute=recompute) if o.sized.tiling.length == 203
    )
    assert not any(option.area.flops for option in along_the_batch)


def checkpointed(policy):
    def block(w, x):
        return checkpoint_name(mlp(w, x, lambda z: jnp.tanh(checkpoint_name(z, "wide"))), "narrow")

    def loss(w, x):
        for _ in range(2):
            x = jax.checkpoint(lambda w, x: jnp.sort(block(w, x), 0) ** 2 / 9, policy=policy)(w, x)
        return x.sum()

    return loss


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    ("policy", "count"),
    [
        (None, 2),
        (POLICIES.save_only_these_names("narrow"), 2),
        (POLICIES.save_only_these_names("wide"), 0),
        (POLICIES.dots_saveable, 0),
    ],
    ids=["none", "a narrow name", "a wide name", "dots"],
)
def test_a_checkpoint_s_policy_still_holds(policy, count):
    def saved(loss):
        leaves = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(loss, *args)[1], W, X))
        return sorted(leaf.shape for leaf in leaves if leaf.shape[:1] == (53,))

    loss = checkpointed(policy)
    assert len(tiled(loss, W, X, recompute=1)) == count
    # A plan that has no tiles may repeat more than the policy does, if it is allowed to.
    assert saved(jaxops.lean(loss, recompute=count)) == saved(loss)
    assert_agrees(loss, W, X, recompute=1)


def test_an_effect_happens_once():
    seen = []

    def loss(w, x):
        logits = x @ w
        jax.debug.callback(seen.append, logits.mean())
        return jnp.sin(logits).sum()

    assert tiled(loss, W, X)
    jax.block_until_ready(jax.jit(jax.grad(jaxops.lean(loss)))(W, X))
    jax.effects_barrier()
    assert_close(seen, [(X @ W).mean()], 1e-4)


def test_an_effect_in_a_custom_rule_happens_once():
    seen = []
    watched = jax.custom_vjp(lambda x: x)
    watched.defvjp(lambda x: (x, None), lambda _, g: (jax.debug.callback(seen.append, g), g)[1:])
    step = jax.grad(jaxops.lean(lambda w, x: jnp.sin(watched(x @ w)).sum(), recompute=1))
    jax.block_until_ready(jax.jit(step)(W, X))
    jax.effects_barrier()
    assert_close(seen, [jnp.cos(X @ W)], 1e-4)
