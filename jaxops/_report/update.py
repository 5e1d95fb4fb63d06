"""The rest of a training step: an optax transformation's state, and its update."""

import inspect
import sys
from typing import Any

import jax

from jaxops._report.step import GradientStep

Arrays = dict[int, Any]  # These are by their position among the arguments' leaves.


class Update:
    """The optimiser sees the parameters as the user's loop would pass them, so masks apply."""

    def __init__(self, step: GradientStep) -> None:
        self._step, self._optimizer = step, step.optimizer
        numbers = (index if index in step.trained else None for index in range(len(step.leaves)))
        arguments = jax.tree.unflatten(step.structure, numbers)
        trained = [_as_parameters(each) for each in arguments if jax.tree.leaves(each)]
        self._positions = trained[0] if len(trained) == 1 else tuple(trained)

    def _as_tree(self, arrays: Arrays) -> Any:
        return jax.tree.map(arrays.__getitem__, self._positions)

    def _by_position(self, tree: Any) -> Arrays:
        return dict(zip(jax.tree.leaves(self._positions), jax.tree.leaves(tree), strict=True))

    def state_types(self, trained: Arrays) -> Any:
        """Each array that is like a parameter is sharded as that is, and the rest is replicated."""
        parameters = self._as_tree(trained)
        by_path = dict(jax.tree.leaves_with_path(parameters))
        shardings = (getattr(each, "sharding", None) for each in by_path.values())
        default = next(filter(None, shardings), None)
        if isinstance(default, jax.NamedSharding):
            default = default.update(spec=jax.P())

        def placed(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
            owners = (by_path.get(path[start:]) for start in range(len(path) + 1))
            like = next((p for p in owners if getattr(p, "shape", None) == leaf.shape), None)
            sharding = getattr(like, "sharding", None) or default
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map_with_path(placed, jax.eval_shape(self._optimizer.init, parameters))

    def apply(self, loss: Any, trained: Arrays, state: Any, others: Arrays) -> tuple[Any, ...]:
        """The new parameters, the new state, and what ``loss(trained, others)`` gave."""
        results, gradients = jax.value_and_grad(loss, has_aux=True)(trained, others)
        parameters, gradients = self._as_tree(trained), self._as_tree(gradients)
        # A line search or a schedule on plateaus needs these, and the others ignore them.
        extras = {
            "value": results[0],
            "grad": gradients,
            "value_fn": lambda tree: loss(self._by_position(tree), others)[0],
        }
        kinds = [
            each.kind for each in inspect.signature(self._optimizer.update).parameters.values()
        ]
        extras = extras if inspect.Parameter.VAR_KEYWORD in kinds else {}
        updates, state = self._optimizer.update(gradients, state, parameters, **extras)
        moved = jax.tree.map(
            lambda old, change: (old + change).astype(old.dtype), parameters, updates
        )
        return self._by_position(moved), state, results


def _as_parameters(argument: Any) -> Any:
    """``nnx.Optimizer`` passes a module's trained variables alone."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None or not isinstance(argument, nnx.Module):
        return argument
    return nnx.state(argument, lambda _, variable: bool(jax.tree.leaves(variable)))
