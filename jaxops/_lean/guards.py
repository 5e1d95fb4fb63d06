"""What a plan must pass before it runs: its budget, and for host memory a cap and a proof."""

import functools
import os
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops._base import compat
from jaxops._base.sizes import limit_text, size_text
from jaxops._dispatch import proof
from jaxops._dispatch.devices import target_device
from jaxops._lean import explain, pipeline
from jaxops._lean.emit.derivative import planned_call
from jaxops._lean.plan import Plan, Request

_CAP = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_DEFAULT_CAP = 64  # XLA counts it in GiB.


class OverBudgetError(ValueError):
    """No plan is within ``memory``."""


class FaultyOffloadError(RuntimeError):
    """Gradients with host memory are wrong on this card."""


class PinnedMemoryWarning(UserWarning):
    """A step that will not run with XLA's present settings."""


def check(plan: Plan, request: Request) -> None:
    if request.is_strict and request.memory is not None and plan.expected > request.memory:
        raise OverBudgetError(_shortfall(plan, request, request.memory))
    if not plan.work.host:
        return
    warn_of_the_cap(plan.work.host)
    card = proof.present_card(target_device([]), False)
    if card is not None and (failure := _failure_on(card)) is not None:
        raise FaultyOffloadError(
            f"jaxops.lean: offload failed its check on {card.device_kind} with JAX "
            f"{jax.__version__} ({failure}). Use offload=0, or another version of JAX"
        )


def _shortfall(plan: Plan, request: Request, memory: float) -> str:
    lines = [
        f"jaxops.lean: no plan fits in memory of {size_text(memory)}. The least that one reaches "
        f"is an estimated {size_text(plan.expected)}, with memory={limit_text(plan.expected)!r}."
    ]
    if plan.expected > plan.peak:
        lines.append("That is for the gradients, which XLA holds in 16 bits until the end.")
    else:
        lines += explain.in_the_way(explain.grouped([plan]))
    remedies = ["a smaller batch"]
    if request.recompute is not None:
        remedies.append("a larger recompute")
    if plan.region.target.link and (not request.offload or plan.work.host > request.offload / 2):
        remedies.append("more host memory as offload")
    return "\n".join([*lines, f"Try {', or '.join(remedies)}."])


def warn_of_the_cap(host_bytes: float) -> None:
    if note := over_the_cap(host_bytes):
        warnings.warn(f"jaxops: {note}", PinnedMemoryWarning, stacklevel=1)


def over_the_cap(host_bytes: float) -> str | None:
    """What to do, if XLA would refuse to pin so much."""
    cap = os.environ.get(_CAP, "").strip()
    allowed = (int(cap) if cap.isdecimal() else _DEFAULT_CAP) * 2**30
    if host_bytes <= allowed:
        return None
    return (
        f"The step pins {size_text(host_bytes)} of host memory for each device, and XLA allows "
        f"{size_text(allowed)} in all. Before JAX starts, set {_CAP} to more GiB than a "
        "host's devices pin together."
    )


@functools.cache
def _failure_on(card: Any) -> str | None:
    """XLA has had wrong gradients with host memory, and gave no error."""
    return proof.failure_of(_trial, card, jnp.float32)


def _trial() -> proof.Trial:
    """Layers in a scan, and then unrolled. The values of both wait on the host."""
    random = np.random.default_rng(0)
    kernels = (random.normal(size=(2, 6, 128, 128)) / 11).astype(np.float32)
    x = random.normal(size=(8192, 128)).astype(np.float32)

    def layer(x: Array, kernel: Array) -> Array:
        mixed = jnp.tanh(x @ kernel)
        return x + mixed - mixed.mean(0, keepdims=True)

    def loss(kernels: Array, x: Array) -> Array:
        with compat.without_scan3():
            x, _ = lax.scan(lambda x, kernel: (layer(x, kernel), None), x, kernels[0])
        return jnp.mean(functools.reduce(layer, kernels[1], x) ** 2)

    def offloaded(arrays: Any) -> Array:
        jaxpr = jax.make_jaxpr(loss)(*arrays)
        plain = pipeline.differentiate(jaxpr, (0, 1))
        assert plain is not None
        plan = pipeline.plan_for(plain, Request(0, offload=2**30))
        return planned_call(plan, jaxpr, *arrays)[0]

    stock = jax.grad(lambda arrays: loss(*arrays))
    return proof.Trial(jax.grad(offloaded), stock, (kernels, x), proof.FLOAT32_NOISE)
