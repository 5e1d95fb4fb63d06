"""Names the op and the user's line behind each equation of a traced function."""

import re
import sysconfig
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import jax
from jax.extend.core import jaxprs_in_params

from jaxops._base import compat

_LIBRARIES = {"jax", "jaxlib", "flax", "haiku", "optax", "equinox"}
_OWN = str(PurePath(__file__).parent.parent)
_STANDARD_LIBRARY = PurePath(sysconfig.get_path("stdlib"))
_TAG = re.compile(r"(?P<op>jaxops[. ].+?)(\[\w+\])?")
_INCIDENTAL = {"convert_element_type", "broadcast_in_dim", "reshape", "transpose", "squeeze"}

KEEP_BITS = (
    "abs", "clip", "dropout", "hard_sigmoid", "hard_tanh", "leaky_relu", "max_pool", "relu",
    "relu6",
)  # fmt: skip
_KEEP_ONE = ("celu", "elu", "gelu", "hard_silu", "log_sigmoid", "mish", "selu", "silu", "softplus")
NAMESAKES = (*KEEP_BITS, *_KEEP_ONE)
# From a stock function or layer to the op that saves less. The ops that are absent save the same.
LEANER = {name: name for name in NAMESAKES} | {
    "BatchNorm": "batch_norm",
    "Dropout": "dropout",
    "GroupNorm": "group_norm",
    "LayerNorm": "layer_norm",
    "RMSNorm": "rms_norm",
    "reduce_window_max": "max_pool",
    "standardize": "layer_norm",
}
# These too are named as a whole.
_LOSSES = ("log_softmax", "softmax_cross_entropy", "softmax_cross_entropy_with_integer_labels")


class Site(NamedTuple):
    op: str
    source: str  # "file:line", or empty if no code of the user's is on the stack


def _is_own(file: str) -> bool:
    return PurePath(file).is_relative_to(_OWN)


def _is_jax(file: str) -> bool:
    return PurePath(file).is_relative_to(PurePath(jax.__file__).parent)


def _is_library(file: str) -> bool:
    path = PurePath(file)
    for index, part in enumerate(path.parts[:-1]):
        if part in ("site-packages", "dist-packages"):
            return path.parts[index + 1] in _LIBRARIES or _is_own(file)
    return _is_own(file) or path.is_relative_to(_STANDARD_LIBRARY) or _is_jax(file)


def library_function(equation: Any) -> str | None:
    """The name of the library function that an equation calls as a whole, if it does."""
    for inner in jaxprs_in_params(equation.params):
        name, file = compat.origin(inner)
        if equation.primitive.name not in ("jit", "custom_jvp_call", "custom_vjp_call"):
            return None
        # A framework's jit wraps the user's own code, and a custom derivative is one op.
        if _is_jax(file) or equation.primitive.name != "jit":
            return name.lstrip("_")
    return None


def _tagged_op(equation: Any) -> str | None:
    """The outermost of our ops that an equation belongs to, from its named scope."""
    tags = (_TAG.fullmatch(scope) for scope in compat.scopes(equation))
    return next((tag["op"] for tag in tags if tag), None)


def site_of(equation: Any, function: str | None = None) -> Site:
    tagged = _tagged_op(equation)
    op, source = tagged or function or equation.primitive.name, ""
    for file, name, line in compat.frames(equation):  # the innermost first
        if not _is_library(file):
            # IPython names a cell's file after its hash.
            cell = PurePath(file).parent.name.startswith("ipykernel_") or "<ipython-" in file
            source = f"{name.replace('.<locals>', '') if cell else PurePath(file).name}:{line}"
            break
        owner = name.removesuffix(".__call__")
        if (owner in LEANER or owner in _LOSSES) and not tagged:
            op = owner
    return Site(op, source)


def sites(jaxpr: Any) -> Iterator[tuple[Any, Site]]:
    """Each op's traceback, which the equations of its backward pass inherit, with its site."""
    for equation in sorted(jaxpr.eqns, key=lambda e: e.primitive.name not in _INCIDENTAL):
        function = _tagged_op(equation) or library_function(equation)
        inner = list(jaxprs_in_params(equation.params))
        if compat.is_checkpoint(equation):
            function = "checkpoint"
        if function is None and inner and _has_user_code(equation):
            for body in inner:
                yield from sites(body)
        else:
            yield compat.traceback(equation), site_of(equation, function)


def _has_user_code(equation: Any) -> bool:
    """Reductions and scatters hold a jaxpr too, but only to combine two elements."""
    calls = ("jit", "scan", "while", "cond", "shard_map", "closed_call", "jaxops_lean")
    return equation.primitive.name in calls
