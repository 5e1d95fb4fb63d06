"""What stands for cuDNN on a machine without it."""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax._src.nn import functions

from jaxops._base import compat
from jaxops._report.compiler import devices
from jaxops.vjp.attention import cudnn
from tests.helpers import INF, NAN


@contextlib.contextmanager
def as_if_installed():
    """JAX then lowers cuDNN's calls, though nothing can compile them."""
    with mock.patch.object(compat, "has_cudnn", lambda: True), compat.skipping_cudnn_checks():
        yield
    jax.clear_caches()


@contextlib.contextmanager
def imitated(function):
    """Every call that is meant for cuDNN goes to ``function``, on any device."""
    with (
        as_if_installed(),
        mock.patch.object(functions, "cudnn_dot_product_attention", function),
        mock.patch.object(cudnn, "_fused_or_xla", lambda fused, xla, settings, args: fused(args)),
    ):
        yield


def lowered(function, args, count=1, kind="Auto", spec=()):
    """As on a real H100. Unlike ``lower_for``, it does not turn cuDNN off."""
    cards = devices("h100", count)
    mesh = jax.sharding.Mesh(cards, "x", axis_types=(getattr(jax.sharding.AxisType, kind),))
    sharding = jax.NamedSharding(mesh, jax.P(*spec))
    types = [jax.ShapeDtypeStruct(arg.shape, arg.dtype, sharding=sharding) for arg in args]
    with jax.default_device(cards[0]):
        return jax.jit(function).lower(*types).as_text()


def imitation(query, key, value, bias, mask, queries, keys, *, scale, mask_type, **options):
    """What cuDNN computes and saves, with its finite mask, and NaN in the rows that it skips.

    It also gives NaN for a bias below that mask, and for a length outside the array.
    """
    bias = fused.combine_bias_and_mask(bias, mask, query.dtype)
    is_safe = bias is None or bias.min() >= fused.get_large_negative_number(query.dtype)
    for lengths, array in ((queries, query), (keys, key)):
        is_safe &= lengths is None or (lengths == lengths.clip(0, array.shape[1])).all()
    value *= jnp.where(is_safe, 1, NAN).astype(value.dtype)
    group = query.shape[2] // key.shape[2]
    rows, columns = jnp.arange(query.shape[1])[:, None], jnp.arange(key.shape[1])
    visible = (columns <= rows) | ("CAUSAL" not in mask_type.name)
    visible &= rows - columns < (options["sliding_window_length"] or INF)
    if queries is not None:
        visible &= (rows < queries[:, None, None, None]) & (columns < keys[:, None, None, None])

    def scores(query, key, bias, visible):
        products = jnp.einsum(
            "btnh,bsnh->bnts", query, key.repeat(group, 2), preferred_element_type="f"
        )
        return jnp.where(visible, scale * products + (0 if bias is None else bias), -INF)

    def mix(weights, value):
        return jnp.einsum("bnts,bsnh->btnh", weights, value.repeat(group, 2).astype("f"))

    def forward(query, key, value, bias, visible):
        log_sum_exp = jax.nn.logsumexp(found := scores(query, key, bias, visible), -1)
        out = mix(jnp.exp(found - log_sum_exp[..., None]), value).astype(query.dtype)
        return out, (query, key, value, bias, visible, log_sum_exp, out)

    def backward(saved, g):
        query, key, value, bias, visible, log_sum_exp, out = saved
        found, of_scores = jax.vjp(lambda *args: scores(*args, visible), query, key, bias)
        weights = jnp.exp(found - log_sum_exp[..., None])
        g_weights, g_value = jax.vjp(mix, weights, value)[1](g.astype("f"))
        mean = jnp.einsum("btnh,btnh->bnt", g, out, preferred_element_type="f")[..., None]
        g_query, g_key, g_bias = of_scores(weights * (g_weights - mean))
        return g_query, g_key, g_value, g_bias, None

    function = jax.custom_vjp(lambda *args: forward(*args)[0])
    function.defvjp(forward, backward)
    return function(query, key, value, bias, visible)
