"""Dispatch follows a tuning file, and explains one that it cannot use."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops._dispatch import tuning
from jaxops._dispatch.backends import XLA, Choice
from jaxops._dispatch.devices import Device
from jaxops._dispatch.tuning import Point, Table
from jaxops._report.compiler import lower_for
from jaxops.pallas.config import Config

CARD = "NVIDIA H100 80GB HBM3"
# This has the first format, which every later version must read. Its choices are made up.
STORED = Path(__file__).parent / "tuning_format_1.json"
POINT = Point("softmax", "backward", False, 4096, "bfloat16", 2**23)


@pytest.fixture
def use(tmp_path, monkeypatch):
    def name(text, encoding="utf-8"):
        (tmp_path / "tuning.json").write_text(text, encoding)
        monkeypatch.setenv("JAXOPS_TUNING", str(tmp_path / "tuning.json"))
        jax.clear_caches()

    yield name
    tuning._table_for.cache_clear()
    jax.clear_caches()


def has_kernel(function, shape=(2048, 4096)):
    gradient = jax.grad(lambda x: jnp.square(function(x)).sum())
    x = jax.ShapeDtypeStruct(shape, jnp.bfloat16)
    return "mosaic_gpu" in lower_for("h100", gradient, x).as_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_overrules_the_default_both_ways(encoding, use, gpu_compiler):
    assert has_kernel(jaxops.softmax) and not has_kernel(jaxops.tanh)
    use(STORED.read_text(), encoding)
    assert not has_kernel(jaxops.softmax) and has_kernel(jaxops.tanh)


def test_a_backend_that_failed_is_never_chosen(use, gpu_compiler):
    winners = {POINT: Choice("pallas", Config())}
    use(Table(CARD, "0", winners, {"softmax": ["pallas"], "log_softmax": ["pallas"]}).to_json())
    assert not has_kernel(jaxops.softmax) and not has_kernel(jaxops.log_softmax)


def test_a_file_for_another_card_is_named_and_not_used(use, gpu_compiler):
    use(Table("NVIDIA B200", "0", {POINT: XLA}).to_json())
    with pytest.warns(UserWarning, match=f"measured on NVIDIA B200, so it is not used for {CARD}"):
        assert has_kernel(jaxops.softmax)


def test_a_shipped_table_serves_unless_a_file_is_named(use, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "SHIPPED", tmp_path)
    tuning._table_for.cache_clear()
    (tmp_path / "NVIDIA_H100_80GB_HBM3.json").write_text(Table(CARD, "shipped").to_json())
    assert tuning.tuning_for(Device(CARD, True)).jax_version == "shipped"
    assert tuning.tuning_for(Device("NVIDIA L4", True)) is None
    use(Table(CARD, "named").to_json())
    assert tuning.tuning_for(Device(CARD, True)).jax_version == "named"


def test_the_nearest_point_decides_and_says_nothing_of_far_smaller_arrays():
    kernel = Choice("pallas", Config(step_bytes=256))
    table = Table(CARD, "0", {POINT: XLA, POINT._replace(width=32768): kernel})
    assert table.lookup(POINT._replace(width=5000, elements=2**30)) == XLA
    assert table.lookup(POINT._replace(width=50257)) == kernel
    assert table.lookup(POINT._replace(elements=2**10)) is None
    assert table.lookup(POINT._replace(dtype="float32")) is None


def test_the_first_format_reads_whole():
    table = tuning.read(STORED)
    assert json.loads(table.to_json()) == json.loads(STORED.read_text())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"winners": [', '"winners": ', "line [0-9]+ column"),
        ('"format": 1', '"format": 9', "it has format 9"),
        ('"card"', '"cart"', "'card' must be of type str; got None"),
        ('"xla"', '"cuda"', "a backend must be one of xla, pallas, triton; got 'cuda'"),
        ('"width": 4096', '"width": "4096"', "'width' must be of type int; got '4096'"),
        ('"block_elements": 4096', '"block_elements": 100', "must be a power of 2; got 100"),
        ('"cores": 132', '"cores": 0', "'cores' must be positive; got 0"),
        ('"cores"', '"kernels"', "pallas has no setting 'kernels'"),
    ],
)
def test_a_damaged_file_is_named_with_its_fault(old, new, message, use):
    use(STORED.read_text().replace(old, new))
    with pytest.raises(ValueError, match=f"tuning file .*tuning.json: .*{message}.*jaxops tune"):
        tuning.tuning_for(Device(CARD, True))


def test_a_missing_file_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXOPS_TUNING", str(tmp_path / "absent.json"))
    with pytest.raises(ValueError, match=r"absent\.json: .*No such file"):
        tuning.tuning_for(Device(CARD, True))
