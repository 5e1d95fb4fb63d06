"""A fusion's formula as a graph of Triton expressions, traced on one element."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

from jaxops._base.dtypes import is_float
from jaxops._formula.fusion import Fusion, KernelBackend, Values, XlaBackend

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"}
_INFIX |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_CODE = {name: f"{{0}} {symbol} {{1}}" for name, symbol in _INFIX.items()} | {
    "abs": "tl.abs({0})",
    "exp": "tl.exp({0})",
    "max": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "min": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "neg": "-{0}",
    "select_n": "tl.where({0}, {2}, {1})",
}
_TYPES = {"f": "tl.float32", "i": "tl.int32", "b": "tl.int1"}


@dataclass(frozen=True, eq=False)
class Node:
    """A "load" of the array ``code``, a row's "sum" or "max", the "index", or an "expression"."""

    kind: str
    code: str = ""
    operands: tuple["Node", ...] = ()


# The trace keeps these as calls, which mark the reductions.
@jax.jit
def _sum(term: Array) -> Array:
    return term


@jax.jit
def _max(term: Array) -> Array:
    return term


@dataclass(frozen=True)
class _Marking(KernelBackend, XlaBackend):
    position: Any = None

    @property
    def index(self) -> Array:
        return self.position

    def sum(self, *terms: Array, fusible: int = 0) -> tuple[Array, ...]:
        return tuple(map(_sum, terms))

    def max(self, term: Array, at_least: float = -math.inf) -> Array:
        return jnp.maximum(_max(term), at_least)


def _constant(value: Any, dtype: Any) -> Node:
    number = np.asarray(value, dtype).item()
    text = f'float("{number}")' if isinstance(number, float) else int(number)
    return Node("expression", f"tl.full((1, 1), {text}, {_TYPES[np.dtype(dtype).kind]})")


def _translate(closed: Any, inputs: list[Node]) -> list[Node]:
    jaxpr = closed.jaxpr
    constants = (
        _constant(c, v.aval.dtype) for c, v in zip(closed.consts, jaxpr.constvars, strict=True)
    )
    nodes = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

    def read(atom: Any) -> Node:
        literal = isinstance(atom, Literal)
        return _constant(atom.val, atom.aval.dtype) if literal else nodes[atom]

    for equation in jaxpr.eqns:
        name, params, operands = (
            equation.primitive.name,
            equation.params,
            [*map(read, equation.invars)],
        )
        if name == "jit" and params["name"] in ("_sum", "_max"):
            results = [Node(params["name"][1:], operands=tuple(operands))]
        elif name == "jit":
            results = _translate(params["jaxpr"], operands)
        elif name == "convert_element_type":
            code = f"{{0}}.to({_TYPES[np.dtype(params['new_dtype']).kind]})"
            results = [Node("expression", code, tuple(operands))]
        else:
            results = [Node("expression", _CODE[name], tuple(operands))]
        nodes.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def trace(fusion: Fusion, arrays: Values) -> dict[str, Node]:
    """Each output's term for one element, in float32."""

    def formula(position: Array, *elements: Array) -> list[Array]:
        values = {name: jnp.float32(value) for name, value in fusion.constants.items()}
        backend = _Marking(fusion.shape(arrays), fusion.axes, position=position)
        results = fusion.formula(backend, **values | dict(zip(arrays, elements, strict=True)))
        return [results[name] for name in fusion.outputs]

    dtypes = [jnp.int32, *(jnp.float32 if is_float(a) else a.dtype for a in arrays.values())]
    # One element has no sharding, and the interpreter and the GPU have no use for 64 bits.
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), jax.enable_x64(False):
        closed = jax.make_jaxpr(formula)(*(jax.ShapeDtypeStruct((), dtype) for dtype in dtypes))
    inputs = [Node("index"), *(Node("load", name) for name in arrays)]
    return dict(zip(fusion.outputs, _translate(closed, inputs), strict=True))
