"""Checks that JAX's transformations leave the gradients as they are."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base.dtypes import is_float
from jaxops.testing._subject import Function, NotApplicable, Subject, assert_close, score

_ORIGIN = np.zeros(2, np.float32)


def eager(subject: Subject) -> None:
    got = subject.differentiate(subject.loss)(*subject.args)
    expected = subject.baseline(*subject.args)
    subject.expect(got, expected, "eager")
    subject.expect(subject.loss(*subject.args), expected[0], "undifferentiated value")


def one_argument_at_a_time(subject: Subject) -> None:
    """Differentiating one traced function for several arguments must not mix up residuals."""
    if len(subject.floats) == 1:
        raise NotApplicable("there is one floating argument")
    loss = jax.jit(subject.loss)

    def gradients(*args: Any) -> tuple[Array, ...]:
        pullbacks = [
            jax.vjp(lambda arg, i=i: loss(*args[:i], arg, *args[i + 1 :]), args[i])[1]
            for i in subject.floats
        ]
        return tuple(pullback(1.0)[0] for pullback in pullbacks)

    subject.expect(
        jax.jit(gradients)(*subject.args), subject.baseline(*subject.args)[1], "gradient"
    )


def _variant(arg: Any) -> Any:
    """Another valid sample: the same elements in another order."""
    if arg.ndim == 0:
        return arg * 0.9375 if is_float(arg) else arg
    return np.roll(np.asarray(arg), 1)


def _stacked(subject: Subject, mapped: set[int], axis: int) -> tuple[list[Any], Any]:
    """Arguments with a new ``axis`` of size 2 where ``mapped``, and the results for their sum."""
    second = [_variant(arg) if i in mapped else arg for i, arg in enumerate(subject.args)]

    def combine(position: int, first: Any, second: Any, otherwise: Any) -> Any:
        return jnp.stack([first, second], axis) if position in mapped else otherwise

    args = [combine(i, a, b, a) for i, (a, b) in enumerate(zip(subject.args, second, strict=True))]
    (loss, gradients), (other_loss, others) = (subject.baseline(*a) for a in (subject.args, second))
    triples = zip(subject.floats, gradients, others, strict=True)
    return args, (loss + other_loss, tuple(combine(i, a, b, a + b) for i, a, b in triples))


def vmap(subject: Subject) -> None:
    """Over the data, on the last axis, and over the other arguments, on the first."""
    everything, data = set(range(len(subject.args))), {subject.floats[0]}
    for mapped, axis in [(data, -1), (everything - data or data, 0)]:
        args, expected = _stacked(subject, mapped, axis)
        mapping = jax.vmap(
            subject.loss, [axis if i in mapped else None for i in sorted(everything)]
        )
        total = subject.differentiate(lambda *args, mapping=mapping: mapping(*args).sum())
        subject.expect(jax.jit(total)(*args), expected, f"vmap over {sorted(mapped)}")


def vmap_of_grad(subject: Subject) -> None:
    args, expected = _stacked(subject, set(range(len(subject.args))), 0)
    losses, gradients = jax.jit(jax.vmap(subject.differentiate(subject.loss)))(*args)
    subject.expect((losses.sum(), gradients), expected, "per-example gradients")


def scan(subject: Subject) -> None:
    data = subject.floats[0]
    args, expected = _stacked(subject, {data}, 0)

    def total(*args: Any) -> Array:
        def step(total: Array, x: Array) -> tuple[Array, None]:
            return total + subject.loss(*args[:data], x, *args[data + 1 :]), None

        return lax.scan(step, jnp.float32(0), args[data])[0]

    subject.expect(jax.jit(subject.differentiate(total))(*args), expected, "scan")


def checkpoint(subject: Subject) -> None:
    names = ("nothing_saveable", "dots_saveable", "everything_saveable")

    def under_each_policy(*args: Any) -> dict[str, Any]:
        policies = {name: getattr(jax.checkpoint_policies, name) for name in names}
        losses = {name: jax.checkpoint(subject.loss, policy=p) for name, p in policies.items()}
        return {name: subject.differentiate(loss)(*args) for name, loss in losses.items()}

    expected = dict.fromkeys(names, subject.baseline(*subject.args))
    subject.expect(jax.jit(under_each_policy)(*subject.args), expected, "checkpoint")


def _in_a_plane(subject: Subject, function: Function) -> Function:
    """The score of ``function`` in a random plane through the sample, which is at its origin."""
    random = np.random.default_rng(7412)
    floats = [subject.args[position] for position in subject.floats]
    planes = [random.uniform(-1, 1, (*arg.shape, 2)).astype(np.float32) for arg in floats]

    def in_plane(point: Array) -> Array:
        moved = (arg + (plane * point).sum(-1) for arg, plane in zip(floats, planes, strict=True))
        return score(subject.of_floats(function, subject.args)(*moved))

    return in_plane


def _expected_hessian(subject: Subject, point: Array) -> Array:
    # Reverse over reverse serves any reference, be it a custom VJP itself.
    source = subject.function if subject.error_bounds else subject.reference
    return jax.jacrev(jax.grad(_in_a_plane(subject, source)))(point)


def second_order(subject: Subject) -> None:
    """``jax.hessian`` and reverse over reverse."""
    loss = _in_a_plane(subject, subject.function)

    def hessians(point: Array) -> tuple[Array, ...]:
        reverse = jax.jacrev(jax.grad(loss))(point)
        return jax.hessian(loss)(point), reverse, _expected_hessian(subject, point)

    forward, reverse, expected = jax.jit(hessians)(_ORIGIN)
    assert_close(forward, expected, "jax.hessian", 1e-4)
    assert_close(reverse, expected, "reverse over reverse", 1e-4)


def forward_mode(subject: Subject) -> None:
    """``jvp`` by way of ``jacfwd``, ``linearize``, and either mode over forward mode."""
    if not subject.has_forward_mode:
        raise NotApplicable("the function has a custom VJP and no rule for forward mode")
    loss = _in_a_plane(subject, subject.function)

    def derivatives(point: Array) -> tuple[dict[str, Array], ...]:
        first = {
            "jacfwd": jax.jacfwd(loss)(point),
            "linearize": jax.vmap(jax.linearize(loss, point)[1])(jnp.eye(2, dtype=point.dtype)),
            "expected": jax.grad(_in_a_plane(subject, subject.reference))(point),
        }
        second = {
            "jvp of jvp": jax.jacfwd(jax.jacfwd(loss))(point),
            "grad of jvp": jax.jacrev(jax.jacfwd(loss))(point),
            "expected": _expected_hessian(subject, point),
        }
        return first, second

    first, second = jax.jit(derivatives)(_ORIGIN)
    for found, tolerance in ((first, max(1e-4, 8 * subject.tolerance())), (second, 1e-4)):
        expected = found.pop("expected")
        for name, got in found.items():
            assert_close(got, expected, name, tolerance)


def export(subject: Subject) -> None:
    """Export the gradient with a symbolic batch size."""
    (size,) = jax.export.symbolic_shape("batch")
    types = [
        jax.ShapeDtypeStruct([size if i == axis else n for i, n in enumerate(arg.shape)], arg.dtype)
        for arg, axis in zip(subject.args, subject.axes["batch"], strict=True)
    ]
    exported = jax.export.export(jax.jit(subject.differentiate(subject.loss)))(*types)
    subject.expect(exported.call(*subject.args), subject.baseline(*subject.args), "exported")
