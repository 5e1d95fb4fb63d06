import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.__main__ import main
from jaxops.testing import check_op
from jaxops.testing._suite import CHECKS
from jaxops.vjp.core.record import OPS
from jaxops.vjp.elementwise import math

pytestmark = pytest.mark.usefixtures("quick_compile")
X = np.linspace(-2, 2, 24, dtype=np.float32).reshape(8, 3)


def sine(backward):
    function = jax.custom_vjp(lambda x: jnp.sin(x))
    function.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (backward(x, g),))
    return function


NOT_FOR_SINE = "one_argument_at_a_time", "explicit_feature_sharding", "forward_mode"


def only(*names):
    return set(CHECKS) - set(names)


def test_a_right_op_passes_every_check_that_applies():
    ran = check_op(sine(lambda x, g: g * jnp.cos(x)), X, reference=jnp.sin)
    assert set(ran) == only(*NOT_FOR_SINE)


def test_a_gradient_that_is_off_by_a_thousandth_fails_every_check():
    with pytest.raises(AssertionError, match="of 14 checks failed") as caught:
        check_op(sine(lambda x, g: g * jnp.cos(x) * 1.001), X, reference=jnp.sin)
    # The error is below the rounding of bfloat16, and about that of float16.
    for name in only(*NOT_FOR_SINE, "half_precision"):
        assert f"\n{name}: AssertionError" in str(caught.value)


@pytest.mark.parametrize(
    ("check", "backward"),
    [
        ("finite_differences", lambda x, g: g * jnp.cos(x + 1e-3)),
        ("finite_differences", lambda x, g: g * jax.lax.stop_gradient(jnp.cos(x))),
        ("half_precision", lambda x, g: g * jnp.cos(x.astype(jnp.float32))),
    ],
    ids=["first order", "second order", "dtype"],
)
def test_a_planted_fault_is_caught_without_a_reference(check, backward):
    with pytest.raises(AssertionError, match=f"1 of 1 checks failed\n{check}"):
        check_op(sine(backward), X, skip=only(check))


def test_a_fault_in_forward_mode_alone_is_caught():
    def sine_and(wrong_forward):
        @jax.custom_jvp
        def function(x):
            return jnp.sin(x)

        def push(x, t):
            # The solver runs forward, and its transpose in reverse.
            solve = jax.lax.custom_linear_solve
            return solve(
                lambda v: v, t * jnp.cos(x), lambda _, v: v * wrong_forward, lambda _, v: v
            )

        function.defjvp(lambda primals, tangents: (function(*primals), push(*primals, *tangents)))
        return function

    skip = only("values", "finite_differences", "forward_mode")
    assert "forward_mode" in check_op(sine_and(1.0), X, reference=jnp.sin, skip=skip)
    with pytest.raises(AssertionError, match=r"2 of 3 checks failed\nfinite_diff") as caught:
        check_op(sine_and(1.01), X, reference=jnp.sin, skip=skip)
    assert "\nforward_mode: AssertionError" in str(caught.value)


def test_an_all_gather_is_caught():
    with pytest.raises(AssertionError, match="all-gather"):
        check_op(lambda x: x * jnp.sort(x, axis=0), X, skip=only("auto_sharding"))


@pytest.mark.parametrize("arguments", [{"skip": ["typo"]}, {"batched": [1]}])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=f"check_op: {next(iter(arguments))} must be"):
        check_op(jnp.sin, X, **arguments)


@pytest.mark.full
def test_the_command_prints_a_row_for_each_residual(capsys):
    assert main(["check", "tanh"]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if "tanh" in line]
    assert rows == [["tanh", "output", "ok", "ok", "ok"], ["tanh", "input", "ok", "ok", "-"]]


def test_the_command_fails_on_a_planted_wrong_gradient(monkeypatch, capsys):
    monkeypatch.delattr(jaxops.sin, "_jaxops_op")  # This is restored, after the copy sets it.
    wrong = dataclasses.replace(OPS["sin"], residuals=OPS["cos"].residuals)
    monkeypatch.setattr(math, "_SIN", wrong)
    assert main(["check", "sin"]) == 1
    assert ["sin", "input", "FAILED", "FAILED", "ok"] in map(
        str.split, capsys.readouterr().out.splitlines()
    )


def test_the_command_refuses_an_unknown_op(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "typo"])
    assert "unknown op 'typo'" in capsys.readouterr().err
