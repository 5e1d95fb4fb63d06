"""Checks that our own ops pass, and that ``check_op`` does not ask of a user's function."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType, Mesh

from jaxops._base.dtypes import is_float
from jaxops.testing._subject import Function, Subject
from jaxops.testing._suite import CHECKS


def _directions(subject: Subject) -> list[np.ndarray]:
    random = np.random.default_rng(7413)
    return [random.uniform(-1, 1, subject.args[i].shape).astype(np.float32) for i in subject.floats]


def _slope(subject: Subject, loss: Function, args: Sequence[Any]) -> Any:
    floats = [args[position] for position in subject.floats]
    tangents = [jnp.ones_like(x) * d for x, d in zip(floats, _directions(subject), strict=True)]
    return jax.jvp(subject.of_floats(loss, args), floats, tangents)[1]


def _expect_slope(subject: Subject, got: Any, gradients: Sequence[Any], what: str) -> None:
    pairs = zip(gradients, _directions(subject), strict=True)
    terms = np.concatenate([np.ravel(np.float64(g) * direction) for g, direction in pairs])
    allowed = max(1e-5, subject.error_bounds.get("float32", 0)) * np.abs(terms).sum()
    np.testing.assert_allclose(got, terms.sum(), rtol=1e-5, atol=allowed, err_msg=what)


def assert_slope(subject: Subject, loss: Function, args: Sequence[Any], what: str) -> None:
    """The ``jvp`` of ``loss`` against the reference's gradient."""
    got = jax.jit(lambda *args: _slope(subject, loss, args))(*args)
    _expect_slope(subject, got, subject.baseline(*subject.args)[1], what)


def forward_mode_transformed(subject: Subject) -> None:
    data = subject.floats[0]

    def over_two_copies(mapping: Callable[[Function, Any], Any]) -> Function:
        def loss(*args: Any) -> Any:
            def of_data(x: Any) -> Any:
                return subject.loss(*args[:data], x, *args[data + 1 :])

            return mapping(of_data, jnp.stack([args[data]] * 2)).mean()

        return loss

    losses = {
        "vmap": over_two_copies(lambda f, xs: jax.vmap(f)(xs)),
        "scan": over_two_copies(lax.map),
        "checkpoint": jax.checkpoint(subject.loss),
    }
    slopes = jax.jit(lambda *args: {n: _slope(subject, f, args) for n, f in losses.items()})
    for name, got in slopes(*subject.args).items():
        _expect_slope(subject, got, subject.baseline(*subject.args)[1], name)


def _mesh(kind: AxisType) -> Mesh:
    return Mesh(np.array(jax.devices("cpu")[:2]), ("devices",), axis_types=(kind,))


def _specs(subject: Subject, axis: str) -> list[jax.P]:
    return [jax.P() if at is None else jax.P(*[None] * at, "devices") for at in subject.axes[axis]]


def forward_mode_sharded(subject: Subject) -> None:
    for kind in (AxisType.Auto, AxisType.Explicit):
        with jax.set_mesh(_mesh(kind)):
            args = jax.device_put(subject.args, _specs(subject, "batch"))
            got = jax.jit(lambda *args: _slope(subject, subject.loss, args))(*args)
        _expect_slope(subject, got, subject.baseline(*subject.args)[1], kind.name)

    def mapped(loss: Function) -> Function:
        specs = tuple(_specs(subject, "batch"))
        return jax.shard_map(
            lambda *args: lax.psum(loss(*args), "devices"),
            mesh=_mesh(AxisType.Auto),
            in_specs=specs,
            out_specs=jax.P(),
        )

    # The check of shard_map holds this gradient to the reference.
    loss = mapped(subject.loss)
    both = jax.jit(
        lambda *args: (_slope(subject, loss, args), jax.grad(loss, subject.floats)(*args))
    )
    _expect_slope(subject, *both(*subject.args), "shard_map")


def mixed_sharding(subject: Subject) -> None:
    """The data is sharded and the rest is not, the reverse, and each along an axis of its own."""
    data, whole = subject.floats[0], [jax.P()] * len(subject.args)
    batch, features = _specs(subject, "batch"), _specs(subject, "features")
    pairs = (batch, whole), (whole, batch), (features, whole), (whole, features), (batch, features)
    distinct = {(*rest[:data], own[data], *rest[data + 1 :]) for own, rest in pairs}
    layouts = sorted(distinct - {tuple(whole)}, key=str)
    step = subject.differentiate(subject.loss)
    with jax.set_mesh(_mesh(AxisType.Explicit)):
        placed = [jax.device_put(subject.args, list(specs)) for specs in layouts]
        results = jax.jit(lambda placed: [step(*args) for args in placed])(placed)
    for specs, got in zip(layouts, results, strict=True):
        subject.expect(got, subject.baseline(*subject.args), f"sharded as {specs}")


def nested_vmap(subject: Subject) -> None:
    """The data is mapped on both sides of a map over the other floating arguments."""
    data, others = subject.floats[0], subject.floats[1:]
    over_data = [0 if i == data else None for i in range(len(subject.args))]
    over_others = [0 if i in others else None for i in range(len(subject.args))]
    mapped = jax.vmap(jax.vmap(jax.vmap(subject.loss, over_data), over_others), over_data)
    args = [
        jnp.broadcast_to(a, (3, 5, *a.shape))
        if i == data
        else jnp.stack([a] * 2)
        if i in others
        else a
        for i, a in enumerate(subject.args)
    ]
    weights = np.arange(1, 31, dtype=np.float32).reshape(3, 2, 5)
    got = jax.jit(jax.grad(lambda *args: (weights * mapped(*args)).sum(), subject.floats))(*args)
    of_data, *of_others = subject.baseline(*subject.args)[1]
    expected = [np.multiply.outer(weights.sum(1), of_data)]
    expected += [np.multiply.outer(weights.sum((0, 2)), gradient) for gradient in of_others]
    subject.expect(got, expected, "nested vmap")


def debug_modes(subject: Subject) -> None:
    """No false alarm, and the same results without jit, from NumPy arrays and Python numbers."""
    args = [jnp.nan_to_num(arg) if is_float(arg) else arg for arg in subject.args]
    expected = subject.baseline(*args)
    cotangent = jax.eval_shape(subject.function, *args)
    random = np.random.default_rng(7414)
    cotangent = jax.tree.map(lambda leaf: np.float32(random.normal(size=leaf.shape)), cotangent)

    def both_passes(*args: Any) -> Any:
        floats = [args[position] for position in subject.floats]
        out, pullback = jax.vjp(subject.of_floats(subject.function, args), *floats)
        return out, pullback(cotangent)

    error, compiled = jax.jit(checkify.checkify(both_passes, checkify.float_checks))(*args)
    error.throw()
    with jax.debug_key_reuse(True):
        jax.eval_shape(jax.jit(both_passes), *args)
    plain = [(a.item() if a.ndim == 0 else np.asarray(a)) if is_float(a) else a for a in args]
    # A masked log-probability is -inf by definition.
    is_finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(compiled))
    with jax.disable_jit(), jax.debug_nans(True), jax.debug_infs(is_finite):
        value, stepwise = subject.function(*plain), both_passes(*plain)
    subject.expect((value, stepwise), (compiled[0], compiled), "without jit")
    with jax.disable_jit():
        subject.expect(subject.differentiate(subject.loss)(*plain), expected, "without jit")


_OWN = forward_mode_transformed, forward_mode_sharded, mixed_sharding, nested_vmap, debug_modes
ALL_CHECKS = CHECKS | {check.__name__: check for check in _OWN}
