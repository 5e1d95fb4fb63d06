"""Public names, and pickles that name the paths of format 1."""

import importlib
import importlib.metadata
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxops
from jaxops.testing import check_op

# Format 1 pickled this: an NNX model with its input and output, every public function and class by
# name, and what nnx.export and compare return.
STORED = Path(__file__).parent.parent / "stored" / "format1.pickle"
RETURNED = (
    "Comparison",
    "Integers",
    "LSQ",
    "PlanSummary",
    "RemainingArrays",
    "Report",
    "SavedArrays",
)


def public_name(path):
    module, _, name = f"jaxops.{path}".rpartition(".")
    return getattr(importlib.import_module(module), name)


@pytest.mark.parametrize("name", [*jaxops.__all__, *RETURNED])
def test_a_public_name_reports_the_package(name):
    named = getattr(jaxops, name)
    assert named.__module__ == "jaxops"
    assert pickle.loads(pickle.dumps(named)) is named


def test_the_layers_report_their_public_modules():
    pytest.importorskip("tests.layers.frameworks")
    assert check_op.__module__ == "jaxops.testing"
    for module in (jaxops.nnx, jaxops.linen, jaxops.haiku):
        found = {getattr(getattr(module, name), "__module__", "") for name in module.__all__}
        assert {name for name in found if "jaxops" in name} == {"jaxops", module.__name__}


def test_a_pickle_of_format_1_opens_whole():
    nnx = pytest.importorskip("tests.layers.frameworks").nnx
    stored = pickle.loads(STORED.read_bytes())
    assert all(named is public_name(path) for path, named in stored["names"].items())
    model, x = stored["model"], stored["x"]
    np.testing.assert_allclose(model(x), stored["y"], atol=1e-6)
    assert (model.layers[0].implementation, model.layers[2].residual) == ("xla", "output")
    assert model.layers[6].weight_quantizer.lsq == jaxops.nnx.LSQ(4)
    gradients = nnx.grad(lambda model: model(x).sum())(model)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    np.testing.assert_equal(stored["exported"], jaxops.nnx.export(model))
    assert stored["comparison"]["a"].arrays[0].op == "jaxops.relu"
    assert stored["linen"].residual == "output"


def test_the_version_is_the_one_that_was_installed():
    try:
        installed = importlib.metadata.version("jaxops")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs jaxops to be installed")
    assert jaxops.__version__ == installed


def test_an_old_path_loads_before_jaxops_is_imported():
    program = r"import pickle; print(pickle.loads(b'cjaxops.vjp.from_input\ngelu\n.').__name__)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "gelu"
