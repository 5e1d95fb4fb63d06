"""Compiles, checks and times every candidate for one case."""

import contextlib
import functools
import timeit
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._base.dtypes import is_float
from jaxops._dispatch import proof, tuning
from jaxops._dispatch.backends import XLA, Choice
from jaxops._dispatch.devices import describe
from jaxops._dispatch.tuning import Point
from jaxops._tune.grid import Case, candidates
from jaxops.vjp.core.record import OPS, Draw

Arguments = dict[str, Array]
Function = Callable[[Arguments], Array]


class Timing(NamedTuple):
    """One stage of a case. A candidate that failed has no time."""

    point: Point
    seconds: dict[Choice, float]
    stock_seconds: float
    copy_seconds: float  # A copy moves the stage's operands and results in this time.


class Result(NamedTuple):
    case: Case
    timings: list[Timing]
    failures: dict[Choice, str]


@dataclass(eq=False)
class _Trial:
    """A table that gives one answer, and notes what dispatch asks it."""

    choice: Choice
    asked: dict[str, Point] = field(default_factory=dict)

    def lookup(self, point: Point) -> Choice:
        self.asked.setdefault(point.stage, point)
        return self.choice

    def has_failed(self, op: str, backend: str) -> bool:
        return False

    def has_passed(self, point: Point, choice: Choice) -> bool:
        return True  # The tuner makes the comparison itself.


def device_seconds(run: Callable[[], Any]) -> float:
    """The least of several times, as other processes can only add to one."""
    jax.block_until_ready(run())
    if "cuda" in jax.devices()[0].client.platform_version:
        from jax.experimental.mosaic.gpu import profiler

        milliseconds: Any = profiler.measure(run, iterations=10)()[1]
        return min(milliseconds) / 1e3 if milliseconds else 0.0
    # CUDA's profiler is the only device timer in JAX. Queueing calls hides the cost of a launch.
    calls = 20 if jax.default_backend() == "gpu" else 1
    queued = functools.partial(timeit.repeat, number=1, repeat=min(calls, 3))
    return min(queued(lambda: jax.block_until_ready([run() for _ in range(calls)]))) / calls


def _vjp(function: Function, arguments: Arguments) -> Any:
    floats = {name: value for name, value in arguments.items() if is_float(value)}
    return jax.vjp(lambda floats: function(arguments | floats), floats)


class _Passes:
    """A function's forward and backward pass, compiled apart."""

    def __init__(self, function: Function, types: Any, cotangent: Any) -> None:
        def forward(arguments: Arguments) -> tuple[Array, dict[int, Array]]:
            out, pullback = _vjp(function, arguments)
            saved, self._tree = jax.tree.flatten(pullback)
            # Returning an array that exists anyway would add a copy to the time.
            names = {id(array): name for name, array in (arguments | {"": out}).items()}
            self._names = [names.get(id(array)) for array in saved]
            return out, {i: saved[i] for i, name in enumerate(self._names) if name is None}

        traced = jax.jit(forward).trace(types)
        self.forward = traced.lower().compile()
        pullback = self._pullback(types, *traced.out_info)
        cotangent = cotangent.update(dtype=traced.out_info[0].dtype)
        self.backward = (
            jax.jit(lambda pullback, g: pullback(g)).lower(pullback, cotangent).compile()
        )

    def _pullback(self, arguments: Any, out: Any, created: Any) -> Any:
        known = arguments | {"": out}
        saved = [created[i] if name is None else known[name] for i, name in enumerate(self._names)]
        return jax.tree.unflatten(self._tree, saved)

    def calls(self, arguments: Arguments, g: Array) -> dict[str, functools.partial[Any]]:
        out, created = self.forward(arguments)
        pullback = self._pullback(arguments, out, created)
        return {
            "forward": functools.partial(self.forward, arguments),
            "backward": functools.partial(self.backward, pullback, g.astype(out.dtype)),
        }


def _draw(case: Case, draw: Draw, key: Array) -> Array:
    if draw.kind == "key":
        return key
    values = jax.random.uniform(key, case.shape(draw))
    if draw.kind == "bool":
        return values < 0.7
    scaled = draw.low + (draw.high - draw.low) * values
    if draw.kind == "int":
        return scaled.astype(jnp.int32)
    return jnp.where(values < draw.nans, jnp.nan, scaled).astype(case.dtype)


def _bound(case: Case, function: Callable[..., Array], **options: Any) -> Function:
    return lambda arguments: function(**{**case.sample, **arguments}, **options)


def _data(case: Case) -> tuple[Arguments, Array, Any]:
    """Random arguments and a cotangent, and what JAX's own differentiation gives in float32."""
    *keys, last = jax.random.split(jax.random.key(0, impl="rbg"), len(case.draws) + 1)
    pairs = zip(case.draws.items(), keys, strict=True)
    arguments = {name: _draw(case, draw, key) for (name, draw), key in pairs}
    # The barrier keeps XLA from skipping the rounding, which the reference must share.
    arguments = jax.lax.optimization_barrier(arguments)
    wide = {name: a.astype(jnp.float32) if is_float(a) else a for name, a in arguments.items()}
    out, pullback = _vjp(_bound(case, OPS[case.op].function, implementation="autodiff"), wide)
    g = jax.random.uniform(last, out.shape, minval=-1).astype(case.dtype)
    g = jax.lax.optimization_barrier(g)
    return arguments, g, (out, pullback(g.astype(out.dtype)))


@functools.partial(jax.jit, static_argnums=0)
def _count_wrong(dtype: str, got: Any, expected: Any) -> Array:
    """The backward pass reads rounded arrays, so it may be off by two roundings of the largest."""
    noise = max(2 * float(jnp.finfo(dtype).eps), proof.FLOAT32_NOISE)
    return proof.count_wrong(got, expected, dtype, noise)


def _bytes_moved(call: functools.partial[Any]) -> int:
    arrays = jax.tree.leaves((call.args, call()))
    return sum(array.size * array.dtype.itemsize for array in arrays)


@contextlib.contextmanager
def _noting_failure(failures: dict[Choice, str], choice: Choice) -> Any:
    try:
        yield
    except Exception as error:
        failures[choice] = f"{type(error).__name__}: {str(error).strip():.200}"


# A GPU would otherwise multiply float32 matrices with 10-bit mantissas.
@jax.default_matmul_precision("highest")
def measure(case: Case, interpret: bool, exclusive: AbstractContextManager[Any]) -> Result:
    """Compiling leaves the device to other processes. All running is done within ``exclusive``."""
    op, failures = OPS[case.op], dict[Choice, str]()
    traced = jax.jit(functools.partial(_data, case)).trace()
    data, (types, cotangent, _) = traced.lower().compile(), traced.out_info
    stock = _Passes(_bound(case, op.stock), types, cotangent)
    trials = {c: _Trial(c) for c in candidates(op, describe(jax.devices()[0]), interpret)}
    passes = {}
    for choice, trial in trials.items():
        with _noting_failure(failures, choice), tuning.override(trial):
            passes[choice] = _Passes(_bound(case, op.function), types, cotangent)
    points = trials[XLA].asked

    with exclusive:
        arguments, g, expected = data()
        seconds: dict[str, dict[Choice, float]] = {stage: {} for stage in points}
        moved = dict.fromkeys(points, 0)
        for choice, compiled in passes.items():
            with _noting_failure(failures, choice):
                calls = compiled.calls(arguments, g)
                got = calls["forward"]()[0], calls["backward"]()
                if wrong := int(_count_wrong(case.dtype, got, expected)):
                    raise AssertionError(f"{wrong} elements differ from the float32 reference")
                for stage in points:
                    if op.gpu_kernels and op.gpu_kernels.has(choice.backend, stage):  # type: ignore[arg-type]
                        seconds[stage][choice] = device_seconds(calls[stage])
                        moved[stage] = moved[stage] or _bytes_moved(calls[stage])
        source = jnp.zeros((case.rows, case.width), case.dtype)
        per_byte = device_seconds(lambda: -source) / (2 * source.nbytes)
        of_stock = stock.calls(arguments, g)
        timings = [
            Timing(point, seconds[stage], device_seconds(of_stock[stage]), per_byte * moved[stage])
            for stage, point in points.items()
        ]
    return Result(case, timings, failures)
