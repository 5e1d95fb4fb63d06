"""The samples of a piecewise op reach every piece, or the generated matrix would miss one."""

import inspect

import jax
import numpy as np
import pytest

from jaxops.testing._catalogue import subject_for
from jaxops.vjp.core.record import OPS, Draw
from jaxops.vjp.elementwise.rules import ElementwiseOp

# Where the formula in x changes, for the ops whose pieces one mask does not tell apart.
KINKS = {
    "relu6": (0, 6),
    "hard_tanh": (-1, 1),
    "hard_sigmoid": (-3, 3),
    "hard_silu": (-3, 3),
    **dict.fromkeys(("abs", "elu", "celu", "selu", "softplus", "log_sigmoid", "sigmoid"), (0,)),
    **dict.fromkeys(("gelu", "silu"), (-1.3, -0.75, 0)),
}
MASKED = [
    op for op in OPS.values() if isinstance(op, ElementwiseOp) and op.formulas.branch is not None
]


def arguments(op, sample):
    drawn = [name for name, value in op.samples[sample].items() if isinstance(value, Draw)]
    return {**op.samples[sample], **dict(zip(drawn, subject_for(op, sample).args, strict=True))}


@pytest.mark.parametrize("name", KINKS)
def test_every_sample_lies_on_both_sides_of_every_kink(name):
    for sample in range(len(OPS[name].samples)):
        pieces = np.searchsorted(KINKS[name], arguments(OPS[name], sample)["x"])
        assert len(np.unique(pieces)) == len(KINKS[name]) + 1


@pytest.mark.parametrize("op", MASKED, ids=lambda op: op.name)
def test_every_sample_takes_every_branch(op, monkeypatch):
    """The op's own formulas run here on concrete values, in place of its jitted call."""
    found = []

    def record(op, operands, residual, implementation, **settings):
        found.append(op.formulas.evaluate(operands | settings)["branch"])

    monkeypatch.setattr(inspect.getmodule(op.function.__code__), "apply", record)
    for sample in range(len(op.samples)):
        op.function(**arguments(op, sample))
    assert len(found) == len(op.samples)
    assert all(len(np.unique(part)) > 1 for part in jax.tree.leaves(found))


def test_both_bounds_of_clip_act():
    x, low, high = arguments(OPS["clip"], 1).values()
    assert (x < low).any() and (x > high).any()


@pytest.mark.parametrize(("name", "sample"), [("cross_entropy", 1), ("linear_cross_entropy", 0)])
def test_some_labels_are_ignored_and_some_are_not(name, sample):
    given = arguments(OPS[name], sample)
    assert 0 < np.mean(given["labels"] == given["ignore_index"]) < 1
