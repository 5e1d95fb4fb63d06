import gc
import os

import jax
import pytest
from hypothesis import HealthCheck, settings

from jaxops._dispatch import proof
from jaxops._dispatch.devices import available_kernel
from jaxops._report.compiler import allow_missing_gpu, has_gpu_compiler
from tests import tiers

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # workers share one GPU
gc.set_threshold(100_000)  # tracing makes many objects, and collecting less saves a tenth
allow_missing_gpu()
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture
def gpu_compiler():
    if has_gpu_compiler():
        return
    reason = "needs the extra gpu-compiler, which exists only for Linux"
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(params=["cpu", "h100"])
def target(request):
    """What to compile for. A test may give its own values through ``indirect``."""
    if request.param != "cpu":
        request.getfixturevalue("gpu_compiler")
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and available_kernel() != "pallas":
        pytest.skip("needs a GPU of compute capability 9.0 or more")


@pytest.fixture(autouse=True)
def _without_proofs(monkeypatch):
    # On a GPU a proof would compile each kernel a second time. test_proof.py turns them back on.
    monkeypatch.setattr(proof, "present_card", lambda device, interpret: None)


@pytest.fixture(autouse=True, scope="module")
def _release_executables():
    # Thousands of live executables exhaust the process's memory mappings.
    yield
    jax.clear_caches()


@pytest.fixture(scope="module")
def quick_compile():
    """For tests of what is traced rather than of what the compiler makes of it."""
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every case")
    parser.addoption("--part", type=tiers.part, default="1/1", help="run one part, such as 2/8")


def pytest_configure(config):
    tier = "full" if config.getoption("--full") else "quick"
    settings.register_profile(
        tier,
        max_examples=40 if tier == "full" else 10,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile(tier)


def pytest_collection_modifyitems(config, items):
    tier = items if config.getoption("--full") else tiers.quick(items)
    items[:] = [item for item in tier if tiers.is_in_part(item, *config.getoption("--part"))]
