"""The elementwise ops in float64, and how far a function is from them."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops

Curve = Callable[[np.ndarray], np.ndarray]
DTYPES = (jnp.bfloat16, jnp.float16, jnp.float32)
UNDERFLOW = 1e-30  # below this a float32 intermediate may be flushed to zero


@dataclass(frozen=True)
class Exact:
    """An op's closed form, evaluated in float64."""

    op: str
    value: Curve
    slope: Curve
    arguments: dict[str, Any] = field(default_factory=dict)
    lowest: float = -math.inf  # of the domain
    kinks: tuple[float, ...] = ()  # where jaxops and JAX choose different slopes
    root: float = math.inf  # a zero of the slope that comes from cancellation

    def __str__(self) -> str:
        return ", ".join([self.op, *(f"{name}={value}" for name, value in self.arguments.items())])

    def function(self, **choices: Any) -> Callable[..., Any]:
        return functools.partial(getattr(jaxops, self.op), **self.arguments, **choices)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _cdf(x: np.ndarray) -> np.ndarray:
    return np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2


def _gelu_argument(x: np.ndarray) -> np.ndarray:
    return math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)


def _tanh_gelu_slope(x: np.ndarray) -> np.ndarray:
    u, du = _gelu_argument(x), math.sqrt(8 / math.pi) * (1 + 3 * 0.044715 * x**2)
    return _sigmoid(u) * (1 + x * du * _sigmoid(-u))


def _softplus(x: np.ndarray) -> np.ndarray:
    return np.logaddexp(x, 0)


def _exponential_unit(op: str, alpha: float, rate: float = 1, scale: float = 1, **kw: Any) -> Exact:
    return Exact(
        op,
        lambda x: scale * np.where(x > 0, x, alpha * np.expm1(rate * x)),
        lambda x: scale * np.where(x > 0, 1, alpha * rate * np.exp(rate * x)),
        **kw,
    )


CURVES = (
    Exact("relu", lambda x: np.maximum(x, 0), lambda x: 1.0 * (x > 0)),
    Exact("relu6", lambda x: np.clip(x, 0, 6), lambda x: 1.0 * ((x > 0) & (x < 6))),
    Exact(
        "leaky_relu",
        lambda x: np.maximum(x, x / 100),
        lambda x: np.where(x > 0, 1, 0.01),
        kinks=(0,),
    ),
    Exact("hard_tanh", lambda x: np.clip(x, -1, 1), lambda x: 1.0 * (np.abs(x) <= 1)),
    Exact("hard_sigmoid", lambda x: np.clip(x + 3, 0, 6) / 6, lambda x: (np.abs(x) < 3) / 6),
    Exact(
        "clip",
        lambda x: np.clip(x, -2, 5),
        lambda x: 1.0 * ((x >= -2) & (x <= 5)),
        {"min": -2, "max": 5},
    ),
    Exact("abs", np.abs, np.sign, kinks=(0,)),
    Exact("sigmoid", _sigmoid, lambda x: _sigmoid(x) * _sigmoid(-x)),
    Exact("tanh", np.tanh, lambda x: np.cosh(x) ** -2),
    Exact("exp", np.exp, np.exp),
    Exact("sqrt", np.sqrt, lambda x: 0.5 / np.sqrt(np.abs(x)), lowest=0),
    _exponential_unit("elu", 1),
    _exponential_unit("celu", 2, rate=0.5, arguments={"alpha": 2.0}),
    _exponential_unit("selu", 1.6732632423543772, scale=1.0507009873554805),
    Exact("softplus", _softplus, _sigmoid),
    Exact("log_sigmoid", lambda x: -_softplus(-x), lambda x: _sigmoid(-x)),
    Exact("gelu", lambda x: x * _sigmoid(_gelu_argument(x)), _tanh_gelu_slope, root=-0.7525),
    Exact(
        "gelu",
        lambda x: x * _cdf(x),
        lambda x: _cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
        {"approximate": False},
        root=-0.7518,
    ),
    Exact(
        "silu",
        lambda x: x * _sigmoid(x),
        lambda x: _sigmoid(x) * (1 + x * _sigmoid(-x)),
        root=-1.2785,
    ),
    Exact(
        "mish",
        lambda x: x * np.tanh(_softplus(x)),
        lambda x: np.tanh(_softplus(x)) + x * _sigmoid(x) * np.cosh(_softplus(x)) ** -2,
        root=-1.1924,
    ),
    Exact(
        "hard_silu",
        lambda x: x * np.clip(x + 3, 0, 6) / 6,
        lambda x: np.where(np.abs(x) < 3, (2 * x + 3) / 6, x > 0),
    ),
    Exact("log", np.log, lambda x: 1 / x, lowest=0),
    Exact("sin", np.sin, np.cos),
    Exact("cos", np.cos, lambda x: -np.sin(x)),
    Exact("square", np.square, lambda x: 2 * x),
    Exact("power", lambda x: x**3, lambda x: 3 * x**2, {"exponent": 3}),
    Exact("power", lambda x: x**2.5, lambda x: 2.5 * x**1.5, {"exponent": 2.5}, lowest=0),
    Exact("negative", np.negative, lambda x: -np.ones_like(x)),
    Exact("add", lambda x: x + 0.75, np.ones_like, {"y": 0.75}),
    Exact("subtract", lambda x: x - 0.75, np.ones_like, {"y": 0.75}),
    Exact("multiply", lambda x: x * 0.3, lambda x: np.full_like(x, 0.3), {"y": 0.3}),
    Exact("divide", lambda x: x / 0.3, lambda x: np.full_like(x, 1 / 0.3), {"y": 0.3}),
)


@functools.cache
def sample(dtype: Any) -> np.ndarray:
    """Every finite 16-bit value; for float32, every binade and a fine grid over [-32, 32]."""
    if np.dtype(dtype).itemsize == 2:
        values = np.arange(2**16, dtype=np.uint16).view(dtype)
    else:
        spread = np.arange(0, 2**32, 32749, dtype=np.uint32).view(np.float32)
        values = np.concatenate([spread, np.linspace(-32, 32, 2**17 + 1, dtype=np.float32)])
    with np.errstate(invalid="ignore"):
        return values[np.isfinite(values)]


@dataclass(frozen=True)
class Errors:
    value_ulp: float
    slope_ulp: float
    slope_absolute: float  # relative where the slope exceeds 1
    nans: int


def measure(exact: Exact, function: Callable[..., Any], dtype: Any) -> Errors:
    x = sample(dtype)
    x = x[x.astype(np.float64) >= exact.lowest]
    computed = jax.jit(jax.vmap(jax.value_and_grad(function)))(x)
    value, slope, wide = (np.asarray(array, np.float64) for array in (*computed, x))
    with np.errstate(all="ignore"):
        true_value, true_slope = exact.value(wide), exact.slope(wide)
        # XLA's CPU backend reads a float32 or bfloat16 subnormal as zero.
        normal = ((wide == 0) | (np.abs(wide) >= UNDERFLOW)) & ~np.isin(wide, exact.kinks)
        away = normal & (np.abs(wide - exact.root) > 0.1)
        in_range = normal & (
            np.maximum(abs(true_slope), abs(true_value)) < float(jnp.finfo(dtype).max)
        )
        absolute = np.abs(slope - true_slope) / np.maximum(np.abs(true_slope), 1)
        return Errors(
            _ulps(value[normal], true_value[normal], dtype),
            _ulps(slope[away], true_slope[away], dtype),
            float(absolute[in_range].max()),
            int((np.isnan(value) | np.isnan(slope)).sum()),
        )


def _ulps(got: np.ndarray, truth: np.ndarray, dtype: Any) -> float:
    info, size = jnp.finfo(dtype), np.abs(truth)
    smallest = max(float(info.tiny), UNDERFLOW)
    counted = ((size >= smallest) | (size == 0)) & (size < float(info.max))
    unit = 2.0 ** np.floor(np.log2(np.maximum(size, smallest))) * float(info.eps)
    return float((np.abs(got - truth) / unit)[counted].max())
