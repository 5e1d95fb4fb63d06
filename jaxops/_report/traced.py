"""A step, traced for its target. Its plan can be read before anything is compiled."""

import contextlib
import functools
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jaxops._lean.guards import PinnedMemoryWarning
from jaxops._lean.plan import Plan
from jaxops._lean.plans import Listener
from jaxops._report import compiler, cudnn
from jaxops._report.saved import SavedArrays, saved_arrays
from jaxops._report.step import GradientStep
from jaxops._report.update import Update

_SECONDS_IN_SILENCE = 2.0


class TracedStep:
    """The gradient alone, or with an optimiser the whole step, whose old arrays are donated.

    Attributes:
        plans: those of the calls of ``lean`` in it. An outer one comes after those that it holds.
        stood_in: whether cuDNN's attention had a stand-in. It is known once this is compiled.
    """

    def __init__(self, step: GradientStep) -> None:
        self.step, self.stood_in = step, False
        self._has_card = step.target is None and jax.default_backend() == "gpu"
        self._listener = Listener()
        with self._tracing() as (self.trained, self.others):
            self.mesh = compiler.mesh_in((self.trained, self.others))
            if self.mesh is not None and step.target is None:
                compiler.check_is_concrete(step.owner, self.mesh)
            # All that follows evaluates this one jaxpr, so that it is planned only once.
            self._loss = jax.make_jaxpr(step.loss)(self.trained, self.others)
            self._update = Update(step) if step.optimizer else None
            self.state = self._update.state_types(self.trained) if self._update else ()
            self.program = self._trace(donates=True)
        self.plans = [*self._listener.plans.values()]

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[tuple[Any, ...]]:
        with (
            compiler.tracing_for(self.step.target, *self.step.arguments()) as types,
            contextlib.nullcontext() if self._has_card else cudnn.assumed(),
            self._listener.listening(),
            # This may be a mere trial, and a report has a note of its own.
            warnings.catch_warnings(action="ignore", category=PinnedMemoryWarning),
        ):
            yield types

    def _trace(self, donates: bool) -> jax.stages.Traced:
        def loss(trained: Any, others: Any) -> tuple[Any, list[Any]]:
            value, *aux = jaxpr_as_fun(self._loss)(*jax.tree.leaves((trained, others)))
            return value, aux

        # An optimiser needs each gradient where its parameter is, and leaves its results there.
        trained, state = (
            jax.tree.map(compiler.named_sharding, x) for x in (self.trained, self.state)
        )
        if self._update is None:
            gradient = jax.value_and_grad(loss, has_aux=True)
            placed = self.mesh and (None, trained)
            return jax.jit(gradient, out_shardings=placed).trace(self.trained, self.others)
        whole = jax.jit(
            functools.partial(self._update.apply, loss),
            out_shardings=self.mesh and (trained, state, None),
            donate_argnums=(0, 1) if donates else (),
        )
        return whole.trace(self.trained, self.state, self.others)

    def saved(self) -> tuple[tuple[SavedArrays, ...], tuple[SavedArrays, ...]]:
        with self._tracing():
            return saved_arrays(self._loss, self.trained, self.others)

    def compile(self, donates: bool = True, options: Any = None) -> jax.stages.Compiled:
        with self._tracing():
            program = self.program if donates else self._trace(donates)
            if self._has_card:
                lowered = program.lower()
            else:
                lowered, self.stood_in = cudnn.lower_with_stand_in(program)
            return compiler.compile_for(self.step.target, lowered, options)

    @property
    def devices(self) -> int:
        return self.mesh.size if self.mesh else 1

    @property
    def plan(self) -> Plan | None:
        """That of the outermost ``lean``."""
        return self.plans[-1] if self.plans else None

    @property
    def plan_key(self) -> Any:
        """Two steps of one function with an equal key need not both be compiled."""
        return self.plan and (self.plan.peak, self.plan.work, self.plan.changes_nothing)


@contextlib.contextmanager
def announcing(text: str) -> Iterator[None]:
    """If the scope is slow, this says what it is waiting for."""
    announce = functools.partial(print, text, file=sys.stderr, flush=True)
    timer = threading.Timer(_SECONDS_IN_SILENCE, announce)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
