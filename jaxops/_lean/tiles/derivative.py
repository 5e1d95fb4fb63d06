"""A tiled area as a function that JAX can differentiate."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jaxops._lean.graph.derivative import Function
from jaxops._lean.graph.graph import Graph, pruned
from jaxops._lean.graph.jaxprs import evaluate
from jaxops._lean.tiles import loops
from jaxops._lean.tiles.passes import Tiling
from jaxops._lean.tiles.stages import Stages
from jaxops.vjp.core.forward_mode import jvp_without_zeros, tangents_of, zeros_of


class Tiled:
    """``function`` gives the area's outputs. Only a ``Derivative`` may differentiate it."""

    def __init__(self, tiling: Tiling, tiles: loops.Tiles) -> None:
        self._tiling, self._tiles, self._joint = tiling, tiles, tiling.passes.joint
        function = jax.custom_jvp(lambda *operands: self._forward(operands)[0])
        function.defjvp(self._jvp, symbolic_zeros=True)
        self.function: Function = function

    def _forward(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The outputs, and the saved totals or the loss's gradients."""
        tiling, joint, count = self._tiling, self._joint, len(self._joint.outputs)
        if tiling.loss is None:
            tiled = functools.partial(self._run, tiling.forward)

            def whole(*operands: Any) -> list[Any]:
                # The backward pass has a derivative of its own, which does not read the totals.
                totals = tiled(*map(lax.stop_gradient, operands))[count:]
                return [*evaluate(joint.forward, *operands)[:count], *totals]

            results = _with_derivative_of(whole, tiled)(*operands)
        else:
            results = self._with_gradients(tiling.loss, operands)
        return results[:count], results[count:]

    def _with_gradients(self, loss: int, operands: Sequence[Any]) -> list[Any]:
        """They are for a cotangent of 1, and are rounded only once they have been scaled."""
        stages, both = self._tiling.forward, self._whole((loss,), with_outputs=True)
        count = len(self._joint.outputs)

        def tiled(*operands: Any) -> list[Any]:
            found = loops.run(stages, self._tiles, *operands)
            return [*loops.rounded(found[:count], both.outputs[:count]), *found[count:]]

        def whole(*operands: Any) -> list[Any]:
            found = evaluate(both, *operands)
            return [*found[:count], *map(lax.convert_element_type, found[count:], types)]

        one = zeros_of(both.inputs[-1].aval) + 1
        program = jax.make_jaxpr(tiled)(*operands, one)
        types = [aval.dtype for aval in program.out_avals[count:]]
        return _with_derivative_of(whole, jaxpr_as_fun(program))(*operands, one)

    def _jvp(self, operands: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        joint, loss = self._joint, self._tiling.loss
        outputs, kept = self._forward(operands)
        differentiable = joint.differentiable_outputs
        counts = len(operands), len(kept)  # JAX's leak checker objects if a rule holds the tracers.

        def needs(used: Sequence[bool]) -> list[bool]:
            given = [i for i, is_used in zip(differentiable, used, strict=True) if is_used]
            repeats, reached = any(index != loss for index in given), joint.reached(given)
            reads_kept = repeats if loss is None else loss in given
            return (
                [repeats] * counts[0]
                + [reads_kept] * counts[1]
                + [index in reached for index in joint.argnums]
            )

        moving, residuals = {i: tangents[i] for i in joint.argnums}, [*operands, *kept]
        pushed = tangents_of(outputs, differentiable, self._pullback, residuals, moving, needs)
        return outputs, pushed

    def _pullback(
        self, residuals: Sequence[Any], cotangents: Sequence[Any], **_: Any
    ) -> dict[str, Any]:
        joint, loss = self._joint, self._tiling.loss
        count = len(joint.forward.inputs)
        operands, kept = residuals[:count], residuals[count:]
        pairs = zip(joint.differentiable_outputs, cotangents, strict=True)
        given = {index: cotangent for index, cotangent in pairs if cotangent is not None}
        gradients: dict[int, Any] = {}
        if loss in given:
            scale, (graph, argnums) = given.pop(loss), joint.backward((loss,))
            scaled = loops.rounded([_scaled(gradient, scale) for gradient in kept], graph.outputs)
            gradients.update(zip(argnums, scaled, strict=True))
        if given:
            saved, whole = kept if loss is None else [], self._whole(tuple(given))
            end = count + len(saved)

            def without_saved(*arrays: Any) -> list[Any]:
                return evaluate(whole, *arrays[:count], *arrays[end:])

            tiled = functools.partial(self._run, self._tiling.backward(tuple(given)))
            found = _with_derivative_of(without_saved, tiled)(*operands, *saved, *given.values())
            for index, each in zip(joint.backward(tuple(given)).argnums, found, strict=True):
                gradients[index] = gradients[index] + each if index in gradients else each
        return {str(index): gradient for index, gradient in gradients.items()}

    def _run(self, stages: Stages, *operands: Any) -> list[Any]:
        return loops.rounded(loops.run(stages, self._tiles, *operands), stages.graph.outputs)

    def _whole(self, given: tuple[int, ...], with_outputs: bool = False) -> Graph:
        """From the operands and these outputs' cotangents to the gradients, with no tiles."""
        forward, backward = self._joint.forward, self._joint.backward(given).graph
        outputs = [*self._joint.outputs * with_outputs, *backward.outputs]
        inputs, steps = [*forward.inputs, *backward.inputs], [*forward.steps, *backward.steps]
        return pruned(Graph(inputs, steps, outputs))


def _scaled(gradient: Any, scale: Any) -> Any:
    dtype = jnp.promote_types(jnp.result_type(gradient), scale.dtype)
    return lax.convert_element_type(gradient, dtype) * scale.astype(dtype)


def _with_derivative_of(whole: Function, tiled: Function) -> Callable[..., list[Any]]:
    """Tiles inline the custom rules that they meet, which a second derivative still needs."""
    function = jax.custom_jvp(lambda *operands: [*tiled(*operands)])
    function.defjvp(functools.partial(jvp_without_zeros, whole), symbolic_zeros=True)
    return function
