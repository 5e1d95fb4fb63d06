"""What it costs to run the steps of a loop again."""

import functools
import math

import jax

from jaxops._base import compat
from jaxops._lean.emit import storage
from jaxops._lean.graph.graph import Graph, Step
from jaxops._lean.graph.jaxprs import evaluate
from jaxops._lean.graph.joint import Joint
from jaxops._lean.graph.rules import iterations, product_flops
from jaxops._lean.graph.work import Work, total
from jaxops._lean.loops.iteration import Iteration
from jaxops._lean.plan import NEARLY_WHOLE, PASSES_IN_A_STEP

# With fewer steps it is more likely a model's layers, and nesting divides its memory by under 4.
LONG = 64


class Prices:
    """For one step. A step that is ``alone`` in its segment need not make the next state."""

    def __init__(self, iteration: Iteration, highest: Work) -> None:
        self._iteration, self._highest = iteration, highest
        self.real = functools.cache(self._real)

    def _real(self, alone: bool) -> Work:
        iteration = self._iteration
        if alone:
            return self.real(False).at_most(
                Work(self._flops(iteration.whole.only_saving), math.inf)
            )
        traffic = total(step.work for step in iteration.loop.bodies[0].steps).traffic
        return Work(self._flops(iteration.forward), traffic)

    def _flops(self, graph: Graph) -> int:
        """A loop over tiles may also form gradients, which are dead code unless it saves them."""
        run = functools.partial(storage.run, self._iteration.plan.region.target)
        types = (value.aval for value in graph.inputs)
        program = jax.make_jaxpr(functools.partial(evaluate, graph, run=run))(*types)
        return product_flops(compat.without_dead_code(program))

    def charged(self, alone: bool) -> Work:
        return self.real(alone).at_most(self._highest)

    def most_steps(self, allowance: Work, levels: int, alone: bool = False) -> int:
        """How many of the loop's steps may run again, ``levels`` times each."""
        length = iterations(self._iteration.loop.equation)
        affordable = allowance.pays_for(self.charged(alone))
        is_whole = affordable >= (NEARLY_WHOLE if length >= LONG else 1) * levels * length
        return length if is_whole else int(affordable // levels)


def steps_in(step: Step) -> int:
    """The length of a loop, times that of the longest inside it."""
    inner = (steps_in(each) for body in step.bodies for each in body.steps)
    return iterations(step.equation) * max(inner, default=1)


def highest_price(loop: Step, outer: Joint) -> Work:
    """A long loop's step costs at most a third of both passes' FLOPs, even with frozen weights.

    Otherwise a part of it could not run again, and that part's memory would grow with the length.
    """
    if steps_in(loop) < LONG:
        return Work(math.inf, math.inf)
    both = (s for s in (*outer.forward.steps, *outer.whole_backward.steps) if s.origin is loop)
    third = sum(each.flops for each in both) // (PASSES_IN_A_STEP * iterations(loop.equation))
    return Work(third, math.inf)
