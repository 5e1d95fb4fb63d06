"""Traces a Python call to a jaxpr, and gives its caller the results and updates of a plain call."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxops._base import compat
from jaxops._lean import nnx_state, pytrees


def call_as_jaxpr(
    evaluate: Callable[..., Sequence[Any]], function: Callable[[], Any], arguments: Any
) -> Any:
    """``function()``, with its arrays computed by ``evaluate(jaxpr, *operands)``.

    The ``arguments`` that it was bound to enter as constants, so whatever is concrete or static
    stays so. After an error, their dicts, lists and NNX objects are as they were.
    """
    call = _Call(function, nnx_state.contents(arguments))
    with (
        nnx_state.restored_on_error(call.objects),
        pytrees.restored_on_error(arguments, nnx_state.is_object),
    ):
        with compat.without_scan3():
            jaxpr, operands = compat.with_constants_as_inputs(jax.make_jaxpr(call.trace)())
        return call.finish(evaluate(jaxpr, *operands))


class _Call:
    """Between ``trace`` and ``finish`` it holds all that a call made, apart from its tracers."""

    def __init__(self, function: Callable[[], Any], given: list[Any]) -> None:
        self._function = function
        self._given = {id(leaf): leaf for leaf in given}
        self.objects = nnx_state.owned(given)

    def trace(self) -> list[Any]:
        nnx_state.claim(self.objects)
        result = self._function()
        self.objects = nnx_state.owned(nnx_state.contents((self.objects, result)))
        self._updated = [
            (node, name)
            for node in self.objects
            for name, value in nnx_state.attributes(node).items()
            if any(map(self._is_computed, pytrees.flatten(value, nnx_state.is_object)[0]))
        ]
        updates = [getattr(node, name) for node, name in self._updated]
        leaves, self._rebuild = pytrees.flatten((result, updates), nnx_state.is_object)
        # No tracer may outlive its trace, or JAX's leak checker objects.
        for node, name in self._updated:
            nnx_state.set_attribute(node, name, None)
        self._others = [None if self._is_computed(leaf) else leaf for leaf in leaves]
        return [*filter(self._is_computed, leaves)]

    def finish(self, arrays: Sequence[Any]) -> Any:
        computed = iter(arrays)
        leaves = (next(computed) if leaf is None else leaf for leaf in self._others)
        result, updates = self._rebuild(leaves)
        for (node, name), value in zip(self._updated, updates, strict=True):
            nnx_state.set_attribute(node, name, value)
        nnx_state.claim(self.objects)
        return result

    def _is_computed(self, leaf: Any) -> bool:
        return isinstance(leaf, jax.core.Tracer) and id(leaf) not in self._given
