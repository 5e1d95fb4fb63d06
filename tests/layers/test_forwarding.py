"""Our three packages give the frameworks' names, to programs and to type checkers."""

import importlib
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.layers.activations import ACTIVATIONS
from scripts.write_stubs import stub
from tests.layers.frameworks import OURS, STOCK, each_framework


@each_framework
def test_every_other_name_is_the_stock_one(framework):
    ours, stock, names = OURS[framework], STOCK[framework], {}
    exec(f"from jaxops.{framework} import *", names)
    assert names["Module"] is stock.Module
    assert names["LayerNorm"] is ours.LayerNorm is not stock.LayerNorm
    assert {name for name in dir(stock) if name[0] != "_"} | {"LSQ"} <= set(dir(ours))
    assert pickle.loads(pickle.dumps(ours.max_pool)) is ours.max_pool
    with pytest.raises(AttributeError, match="has 'Absent'"):
        _ = ours.Absent
    with pytest.raises(ModuleNotFoundError, match=f"jaxops.{framework}.absent"):
        importlib.import_module(f"jaxops.{framework}.absent")


@pytest.mark.parametrize(
    "path", ["linen.initializers", "nnx.bridge", "nnx.bridge.wrappers", "haiku.nets"]
)
def test_a_submodule_is_the_stock_one(path):
    stock = importlib.import_module(path if path.startswith("haiku") else f"flax.{path}")
    assert importlib.import_module(f"jaxops.{path}") is stock
    assert stock.__spec__.name == stock.__name__


@pytest.mark.parametrize("framework", ["nnx", "linen"])
def test_activations_are_the_ops_and_leave_complex_input_to_flax(framework):
    z = jnp.array([0.5 + 1j, -1 - 0.25j])
    for name in ACTIVATIONS:
        ours = getattr(OURS[framework], name)
        assert pickle.loads(pickle.dumps(ours)) is ours
        assert "custom_vjp" in str(jax.make_jaxpr(ours)(z.real))
        try:
            expected = getattr(STOCK[framework], name)(z)
        except (TypeError, ValueError):
            continue
        np.testing.assert_array_equal(ours(z, implementation="xla"), expected)


def test_a_fused_op_recognises_the_activations():
    def program(activation):
        fused = jax.make_jaxpr(lambda x: jaxops.gated(x, x, activation=activation))
        return str(fused(jnp.ones(4)))

    assert program(jaxops.nnx.silu) == program(jaxops.silu)


@each_framework
def test_the_stubs_are_current(framework):
    pytest.importorskip("mypy", reason="the stubs follow the versions that the linter sees")
    assert Path(OURS[framework].__file__).with_suffix(".pyi").read_text() == stub(framework)


@pytest.mark.full
def test_a_strict_type_checker_sees_the_real_names(tmp_path):
    api = pytest.importorskip("mypy.api")
    program = """
from jaxops import haiku as hk, linen as nn, nnx
class A(nnx.Module): ...
class B(nn.Module): ...
class C(hk.Module): ...
nnx.LayerNorm(4, residual="output", rngs=nnx.Rngs(0))
nn.Conv(4, (3,), residual="input")
nnx.Lineer  # wrong
nn.Dence  # wrong
hk.Lineer  # wrong
nnx.Conv(4, 4, 3, stride=2, rngs=nnx.Rngs(0))  # wrong
hk.Conv2D(4, 3, strides=2)  # wrong
"""
    (path := tmp_path / "model.py").write_text(program)
    printed = api.run(["--strict", "--follow-imports=silent", str(path)])[0]
    found = {int(line.split(":")[1]) for line in printed.splitlines() if ": error:" in line}
    assert found == {n for n, line in enumerate(program.splitlines(), 1) if "wrong" in line}, (
        printed
    )


def test_a_missing_framework_names_its_extra():
    program = """
import sys, jaxops
assert not {"flax", "haiku"} & set(sys.modules)
sys.modules.update(flax=None, haiku=None)
for name in ("nnx", "linen", "haiku"):
    try:
        __import__("jaxops." + name)
    except ImportError as error:
        print(str(error).split()[-1])
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["jaxops[flax]", "jaxops[flax]", "jaxops[haiku]"]
