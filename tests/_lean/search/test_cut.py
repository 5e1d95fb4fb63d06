"""The minimum cut, on graphs of a few steps."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxops._lean.graph.graph import Operation, Step, Value
from jaxops._lean.graph.rules import Kind, Rule
from jaxops._lean.search.cut import Network

ARGUMENT = Value.of(jax.core.ShapedArray((), "float32"))
NEVER = np.inf


def repeated(table, read):
    """``table`` has, for each value, its operands, the price of saving it and that of a repeat."""
    values, steps = {"x": ARGUMENT}, []
    for name, (operands, _, _) in table.items():
        operation = Operation(name, Rule(), Kind.POINTWISE)
        steps.append(Step.making(operation, [values[each] for each in operands], [ARGUMENT]))
        values[name] = steps[-1].outputs[0]
    prices = {values[name]: price for name, (_, price, _) in table.items()}
    network = Network(steps, prices, [values[name] for name in read])
    costs = np.array([cost for _, _, cost in table.values()], float)
    return {step.name for step in network.repeated(costs)}


@pytest.mark.parametrize(
    ("table", "read", "expected"),
    [
        pytest.param({"a": ("x", 8, 1)}, "a", "a", id="an argument is free to keep"),
        pytest.param({"a": ("x", 8, 9)}, "a", "", id="a repeat can cost more than its bytes"),
        pytest.param({"a": ("x", 8, 1), "b": ("x", 8, 1)}, "a", "a", id="only what is read"),
        pytest.param(
            {"a": ("x", 8, NEVER), "b": ("a", 8, 1), "c": ("a", 8, 1)},
            "bc",
            "bc",
            id="one array stands in for two",
        ),
        pytest.param(
            {"a": ("x", 8, NEVER), "b": ("x", 8, NEVER), "c": ("ab", 8, 1)},
            "c",
            "",
            id="two arrays do not stand in for one",
        ),
        pytest.param(
            {"a": ("x", 8, NEVER), "b": ("a", 1, 1), "c": ("b", 8, 1)},
            "c",
            "c",
            id="the narrowest place is saved",
        ),
    ],
)
def test_by_eye(table, read, expected):
    assert repeated(table, read) == set(expected)


def test_terabytes_do_not_overflow():
    table = {"a": ("x", 2.0**42, NEVER), "b": ("a", 2.0**40, 2.0**30), "c": ("b", 2.0**42, 1)}
    assert repeated(table, "c") == {"c"}


@st.composite
def tables(draw):
    table = {}
    for name in "abcdefg"[: draw(st.integers(1, 7))]:
        operands = draw(st.sets(st.sampled_from(["x", *table]), min_size=1, max_size=2))
        cost = draw(st.integers(1, 20) | st.just(NEVER))
        table[name] = sorted(operands), draw(st.integers(1, 20)), cost
    return table, sorted(draw(st.sets(st.sampled_from(list(table)), min_size=1)))


@given(tables())
def test_no_other_choice_is_cheaper(case):
    table, read = case

    def total(chosen):
        needed = {*read, *(operand for name in chosen for operand in table[name][0])}
        saved = needed - {"x", *chosen}
        return sum(table[name][1] for name in saved) + sum(table[name][2] for name in chosen)

    choices = (c for size in range(len(table) + 1) for c in itertools.combinations(table, size))
    assert total(repeated(table, read)) == min(map(total, choices))
