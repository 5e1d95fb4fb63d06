"""All that is known of JAX's primitives, in one table. One that is absent is never repeated."""

import enum
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.extend.core import jaxprs_in_params

from jaxops._lean.graph import axes, pinned
from jaxops._lean.graph.pinned import Pinned


class Kind(enum.IntEnum):
    """From the cheapest to repeat. A call has the kind of the most costly equation in it."""

    VIEW = enum.auto()
    POINTWISE = enum.auto()
    REDUCTION = enum.auto()
    PRODUCT = enum.auto()
    ROUTINE = enum.auto()  # XLA fuses it with nothing, as with an FFT, a sort or a solve.
    OPAQUE = enum.auto()


class Total(enum.Enum):
    """How the results of tiles combine, where the tiled axis does not reach the result."""

    SUM = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()


class Linear(enum.Enum):
    """In which of its float operands a primitive is linear."""

    JOINTLY = enum.auto()  # A sum is.
    IN_EACH = enum.auto()  # A product is.
    IN_FIRST = enum.auto()  # A quotient is.


class Rule(NamedTuple):
    kind: Kind = Kind.OPAQUE
    labels: axes.AxisRule = axes.by_position
    flops: Callable[[Any], int] | None = None  # Only products count.
    # These are the operands of a product that XLA's CPU routines cannot read as they lie.
    rearranged: Callable[[Any], list[int]] | None = None
    # It needs its result's size so many times more. This is also told whether a GPU runs it.
    scratch: Callable[[Any, bool], float] | None = None
    passes: Callable[[Any], float] | None = None  # How often it moves its array, if not once.
    slowness: int = 0  # It is 1 for about a division's time, and 2 for several times that.

    # It can run in tiles along any other axis than these. With None it cannot at all.
    pinned: Pinned | None = None
    total: Total | None = None
    linear: Linear | None = None
    makes_axes: bool = False  # Its result may have an axis that no operand has.
    definition: str | None = None  # This parameter holds the same function in plain primitives.

    is_alias: bool = False  # The result is the first operand's buffer, under another type.
    is_in_library: bool = False  # XLA's CPU library can compute it inside a reduction.
    is_draw: bool = False  # It hashes a key, which takes about a hundred operations an element.
    is_stateful: bool = False  # Each run gives other results, though JAX sees no effect.
    is_sort: bool = False
    is_ordering: bool = False  # It tests which of two operands is larger.
    is_exact: bool = False  # A change in an operand's last bit can overturn the result.
    is_lookup: bool = False  # It reads any part of its first operand.
    is_update: bool = False  # It writes into its first operand's buffer.
    is_barrier: bool = False  # Each result is an operand, which XLA must store.
    is_copy: bool = False  # It brings an array from the host, while other work runs.
    is_sum: bool = False
    is_cast: bool = False
    is_transpose: bool = False
    is_convolution: bool = False
    is_constraint: bool = False  # It tells XLA how to shard its result.

    # These are of the primitives that hold other functions.
    bodies: tuple[str, ...] = ()  # The parameters that hold them. Each takes the last operands.
    is_call: bool = False  # XLA inlines the body.
    is_loop: bool = False
    is_per_shard: bool = False  # The body sees one device's part of each array.
    is_custom: bool = False  # The derivative is the user's, and not that of the body.
    is_checkpoint: bool = False  # The user's policy decides what its body saves.
    plans_bodies: bool = False  # Each body gets a plan of its own.


def _product_flops(equation: Any) -> int:
    summed = equation.params["dimension_numbers"][0][0]
    return (
        2
        * equation.outvars[0].aval.size
        * math.prod(equation.invars[0].aval.shape[a] for a in summed)
    )


def _ragged_product_flops(equation: Any) -> int:
    """Each element on the left meets one group's columns."""
    numbers = equation.params["ragged_dot_dimension_numbers"]
    (_, summed), (_, shared) = numbers.dot_dimension_numbers
    left, right = (operand.aval for operand in equation.invars[:2])
    others = {*summed, *shared, *numbers.rhs_group_dimensions}
    return 2 * left.size * math.prod(n for axis, n in enumerate(right.shape) if axis not in others)


def _convolution_flops(equation: Any) -> int:
    params = equation.params
    kernel, outputs = equation.invars[1].aval.shape, params["dimension_numbers"].rhs_spec[0]
    per_output = math.prod(kernel[:outputs] + kernel[outputs + 1 :])
    # The zeros that spread out the input of a strided convolution's gradient are skipped.
    return 2 * equation.outvars[0].aval.size * per_output // math.prod(params["lhs_dilation"])


def _halving_passes(equation: Any) -> float:
    """An FFT or a sort takes one for each time that its length can be halved."""
    params, shape = equation.params, equation.invars[0].aval.shape
    lengths = params["fft_lengths"] if "fft_lengths" in params else [shape[params["dimension"]]]
    return math.log2(max(math.prod(lengths), 2))


def _elimination_passes(equation: Any) -> float:
    """A factorisation or a solve takes one for each block of 16 columns."""
    largest = max((operand.aval for operand in equation.invars), key=lambda aval: aval.size)
    return max(min(largest.shape[-2:]) / 16, 1) if largest.ndim > 1 else 1


def _rearranged_factors(equation: Any) -> list[int]:
    """They want the shared axes first, and on the left several summed axes last."""
    summed, shared = equation.params["dimension_numbers"]
    found = {side for side in (0, 1) if list(shared[side]) != list(range(len(shared[side])))}
    return sorted(found | {0} if len(summed[0]) > 1 and min(summed[0]) == len(shared[0]) else found)


def _rearranged_images(equation: Any) -> list[int]:
    """They want the batch first and the channels last, which a kernel's gradient has neither."""
    batch, channels, *pixels = equation.params["dimension_numbers"].lhs_spec
    if batch != 0:
        return [0, 1]
    return [] if channels == len(pixels) + 1 else [0]


def _grouped_scratch(equation: Any, is_gpu: bool) -> float:
    """A CPU makes a depthwise kernel's gradient for each pair of channels, and then masks it."""
    groups, numbers = equation.params["batch_group_count"], equation.params["dimension_numbers"]
    is_depthwise = 1 < groups == equation.outvars[0].aval.shape[numbers.out_spec[1]]
    return 2 * groups if is_depthwise and not is_gpu else 0


def _scattered_scratch(equation: Any, is_gpu: bool) -> float:
    """A pool's gradient lists each maximum's coordinates. A CPU also lists every element's."""
    result, strides = equation.outvars[0].aval, equation.params["window_strides"]
    coordinates = 4 * result.ndim / result.dtype.itemsize
    return coordinates * (1 / math.prod(strides) + (not is_gpu))


_view = functools.partial(Rule, Kind.VIEW, pinned=pinned.none, linear=Linear.JOINTLY)
_pointwise = functools.partial(Rule, Kind.POINTWISE, pinned=pinned.none)
_joining = functools.partial(_pointwise, linear=Linear.JOINTLY)
_reduction = functools.partial(Rule, Kind.REDUCTION, axes.reduction, pinned=pinned.none)
_product = functools.partial(Rule, Kind.PRODUCT, total=Total.SUM, linear=Linear.IN_EACH)
_routine = functools.partial(Rule, Kind.ROUTINE)
_scatter = functools.partial(_routine, labels=axes.scatter, pinned=pinned.indexed, is_update=True)

_RULES = {
    "reduce_precision": _view(),
    "dynamic_slice slice split tile": _view(pinned=pinned.resized),
    "rev": _view(pinned=pinned.named("dimensions")),
    "unstack": _view(axes.unstack),
    "iota": _view(linear=None, makes_axes=True),
    "platform_index": Rule(Kind.VIEW),
    "copy layout_constraint name pvary reshard stop_gradient": _view(is_alias=True),
    "bitcast_convert_type random_unwrap random_wrap": _view(linear=None, is_alias=True),
    "sharding_constraint": _view(is_alias=True, is_constraint=True),
    "reshape": _view(axes.reshape, is_alias=True),
    "squeeze": _view(axes.squeeze, is_alias=True),
    "convert_element_type": _view(is_cast=True),
    "broadcast_in_dim": _view(axes.broadcast, is_in_library=True, makes_axes=True),
    "transpose": _view(axes.transpose, is_transpose=True),
    "add add_any": _joining(is_in_library=True, is_sum=True),
    "neg sub": _joining(is_in_library=True),
    "mul": _pointwise(is_in_library=True, linear=Linear.IN_EACH),
    "abs integer_pow max min rsqrt sqrt square": _pointwise(is_in_library=True),
    "div": _pointwise(slowness=1, is_in_library=True, linear=Linear.IN_FIRST),
    "exp": _pointwise(slowness=1, is_in_library=True),
    "exp2 expm1 log log1p logistic": _pointwise(slowness=1),
    "acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erf_inv erfc pow sin sinh tan "
    "tanh": _pointwise(slowness=2),
    "bessel_i0e bessel_i1e digamma igamma igammac lgamma polygamma": _routine(pinned=pinned.none),
    "and ceil clamp clz floor is_finite nextafter not one_minus_square or population_count rem "
    "round shift_left shift_right_arithmetic shift_right_logical sign xor": _pointwise(),
    "complex conj imag real select_n": _joining(),
    "concatenate": _joining(pinned=pinned.named("dimension")),
    "pad": _joining(pinned=pinned.padded),
    "stack": _joining(axes.stack),
    "ge gt le lt": _pointwise(is_ordering=True),
    "eq ne": _pointwise(is_exact=True),
    "gather": _joining(axes.gather, pinned=pinned.indexed, total=Total.SUM, is_lookup=True),
    "random_bits": _pointwise(slowness=2, pinned=pinned.drawn, makes_axes=True, is_draw=True),
    "threefry2x32": _pointwise(slowness=2, is_draw=True),
    "random_fold_in random_seed random_split": Rule(Kind.POINTWISE, slowness=2, is_draw=True),
    "reduce_sum": _reduction(total=Total.SUM, linear=Linear.JOINTLY, is_in_library=True),
    "reduce_max": _reduction(total=Total.MAX, is_in_library=True),
    "reduce_min": _reduction(total=Total.MIN, is_in_library=True),
    "reduce_and reduce_or": _reduction(),
    "reduce_prod": _routine(labels=axes.reduction, pinned=pinned.none),
    "argmax argmin": _reduction(is_exact=True),
    "cumsum": Rule(Kind.REDUCTION, pinned=pinned.named("axis"), linear=Linear.JOINTLY),
    "cumlogsumexp cummax cummin cumprod": _routine(pinned=pinned.named("axis")),
    "top_k": Rule(pinned=pinned.named("axis")),
    "sort": _routine(passes=_halving_passes, pinned=pinned.named("dimension"), is_sort=True),
    "fft": _routine(passes=_halving_passes),
    # Rounding can flip the vectors of an eigh, an svd or a qr, so those are never repeated alone.
    "cholesky custom_linear_solve lu triangular_solve": _routine(passes=_elimination_passes),
    "lu_pivots_to_permutation tridiagonal_solve": _routine(),
    "rng_uniform": Rule(is_stateful=True),
    "reduce_window_max": Rule(Kind.REDUCTION, pinned=pinned.windowed),
    "reduce_window_min": _routine(pinned=pinned.windowed),
    "reduce_window_sum": Rule(Kind.REDUCTION, pinned=pinned.windowed, linear=Linear.JOINTLY),
    "dot_general": _product(axes.product, _product_flops, _rearranged_factors, pinned=pinned.none),
    "ragged_dot_general": _product(
        axes.ragged_product, _ragged_product_flops, pinned=pinned.ragged
    ),
    "conv_general_dilated": _product(
        axes.convolution,
        _convolution_flops,
        _rearranged_images,
        _grouped_scratch,
        pinned=pinned.convolved,
        is_convolution=True,
    ),
    # A barrier marks work that its author wants done once, so it too needs an allowance.
    "optimization_barrier": Rule(
        Kind.PRODUCT, pinned=pinned.none, linear=Linear.JOINTLY, is_barrier=True
    ),
    "scatter": _scatter(linear=Linear.JOINTLY),
    "scatter-add": _scatter(total=Total.SUM, linear=Linear.JOINTLY),
    "scatter-max": _scatter(total=Total.MAX),
    "scatter-min": _scatter(total=Total.MIN),
    "select_and_scatter_add": Rule(
        scratch=_scattered_scratch, pinned=pinned.windowed, linear=Linear.IN_FIRST
    ),
    "dynamic_update_slice": _routine(pinned=pinned.resized, linear=Linear.JOINTLY, is_update=True),
    "custom_vmap_call": Rule(definition="call"),
    "jaxops_kernel_or_xla": Rule(definition="xla"),
    "custom_jvp_call custom_vjp_call": Rule(
        Kind.VIEW, bodies=("call_jaxpr",), is_call=True, is_custom=True
    ),
    "jit": Rule(Kind.VIEW, bodies=("jaxpr",), is_call=True, plans_bodies=True),
    "shard_map": Rule(bodies=("jaxpr",), is_call=True, is_per_shard=True, plans_bodies=True),
    "checkpoint remat2": Rule(
        bodies=("jaxpr",), is_call=True, is_checkpoint=True, plans_bodies=True
    ),
    "jaxops_lean": Rule(bodies=("jaxpr",), is_call=True),
    # Before JAX 0.11 the second has its body under another name.
    "closed_call eval_jaxpr": Rule(bodies=("call_jaxpr", "jaxpr"), is_call=True),
    "cond": Rule(Kind.PRODUCT, bodies=("branches",), plans_bodies=True),
    "scan": Rule(bodies=("jaxpr",), is_loop=True, plans_bodies=True),
    "while": Rule(bodies=("body_jaxpr",), is_loop=True),
}
RULES = {name: rule for names, rule in _RULES.items() for name in names.split()}
_UNKNOWN = Rule()


def rule_of(equation: Any) -> Rule:
    return RULES.get(equation.primitive.name, _UNKNOWN)


def bodies_of(equation: Any) -> list[Any]:
    found = (equation.params.get(name, ()) for name in rule_of(equation).bodies)
    return [body for each in found for body in (each if isinstance(each, tuple) else [each])]


def iterations(equation: Any) -> int:
    """How often its body runs. A ``while`` counts once, as nothing tells."""
    return equation.params.get("length", 1)


def product_flops(jaxpr: Any) -> int:
    """Of matrix products and convolutions, with a scan's body counted once per iteration."""
    return sum(map(equation_flops, jaxpr.eqns))


def equation_flops(equation: Any) -> int:
    if count := rule_of(equation).flops:
        return count(equation)
    bodies = [product_flops(body) for body in jaxprs_in_params(equation.params)]
    return max(bodies) * iterations(equation) if bodies else 0
