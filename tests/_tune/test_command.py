"""The whole of ``python -m jaxops tune``, with the kernels in the interpreter."""

import contextlib
import os

import jax
import pytest

from jaxops.__main__ import main
from jaxops._dispatch import tuning, views
from jaxops._dispatch.backends import XLA, Choice
from jaxops._dispatch.tuning import Point, Table
from jaxops._tune import command, grid, winners
from jaxops._tune.measure import Result, Timing, measure
from jaxops.pallas.config import Config

pytestmark = [
    pytest.mark.usefixtures("quick_compile"),
    pytest.mark.skipif(jax.default_backend() == "gpu", reason="`make gpu` runs the real thing"),
]
KERNEL = Choice("pallas", Config())


@pytest.fixture(autouse=True)
def _restore_the_allocator(monkeypatch):
    name = "XLA_PYTHON_CLIENT_ALLOCATOR"
    monkeypatch.setenv(name, os.environ.get(name, "default"))


def tune(output, *ops):
    return main(["tune", "--interpret", "--output", str(output), "--ops", *ops])


def result(op, xla_seconds, kernel_seconds, failures=()):
    point = Point(op, "backward", False, 128, "bfloat16", 2048)
    timing = Timing(point, {XLA: xla_seconds, KERNEL: kernel_seconds}, 4e-6, 1e-6)
    return Result(grid.Case(op, "bfloat16", 16, 128), [timing], dict(failures))


def test_it_checks_times_prints_and_saves(tmp_path, capsys):
    assert tune(tmp_path / "t.json", "cross_entropy", "tanh") == 0
    printed, progress = capsys.readouterr()
    assert "3 of 3" in progress and "JAXOPS_TUNING=" in printed
    (row,) = (line for line in printed.splitlines() if "tanh" in line and "backward" in line)
    assert row.count("%") == 3
    table = tuning.read(tmp_path / "t.json")
    assert (table.card, table.jax_version, table.failed) == ("cpu", jax.__version__, {})
    points = {(p.op, p.stage, p.width) for p in table.winners}
    assert {("cross_entropy", "forward", 128), ("tanh", "backward", 0)} < points


@pytest.mark.full
@pytest.mark.parametrize("op", grid.tunable_ops())
def test_every_op_with_a_kernel_passes_its_check(op):
    found = measure(grid.cases([op], grid.TINY)[0], True, contextlib.nullcontext())
    assert not found.failures
    assert all(len(timing.seconds) > 1 for timing in found.timings) and found.timings


def test_a_kernel_that_is_slightly_wrong_fails_its_check(monkeypatch):
    launch = views.launch
    monkeypatch.setattr(views, "launch", lambda *a: jax.tree.map(lambda x: 1.05 * x, launch(*a)))
    found = measure(grid.Case("tanh", "bfloat16", 8, 256), True, contextlib.nullcontext())
    assert {choice.backend for choice in found.failures} == {"pallas"}
    assert "differ from the float32 reference" in winners.summary([found])
    assert winners.table_of([found], Table("cpu", "0")).has_failed("tanh", "pallas")


def test_a_kernel_wins_only_by_a_margin_and_never_after_a_failure():
    results = [result("tanh", 2e-6, 1e-6), result("exp", 1.02e-6, 1e-6), result("sin", 2e-6, 1e-6)]
    results.append(result("sin", 2e-6, 1e-6, {KERNEL: "wrong"})._replace(timings=[]))
    table = winners.table_of(results, Table("cpu", "0"))
    assert {p.op: c for p, c in table.winners.items()} == {"tanh": KERNEL, "exp": XLA, "sin": XLA}


def test_an_interruption_keeps_what_was_measured_and_what_the_file_had(tmp_path, monkeypatch):
    def interrupted(*_):
        yield result("tanh", 2e-6, 1e-6)
        raise KeyboardInterrupt

    earlier = winners.table_of([result("exp", 2e-6, 1e-6)], Table("cpu", "0"))
    (tmp_path / "t.json").write_text(earlier.to_json())
    monkeypatch.setattr(command, "_measured", interrupted)
    assert tune(tmp_path / "t.json", "tanh,sin") == 130
    assert {point.op for point in tuning.read(tmp_path / "t.json").winners} == {"exp", "tanh"}


def test_it_does_not_overwrite_another_file(tmp_path, capsys):
    (tmp_path / "notes.json").write_text("notes")
    assert tune(tmp_path / "notes.json", "tanh") == 1
    assert "Will not write" in capsys.readouterr().err
    assert (tmp_path / "notes.json").read_text() == "notes"


def test_without_a_gpu_it_says_so(tmp_path, capsys):
    assert main(["tune", "--output", str(tmp_path / "t.json")]) == 1
    assert "There is no GPU" in capsys.readouterr().err
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize(("op", "message"), [("conv", "no kernel for"), ("sofmax", "unknown op")])
def test_a_bad_op_is_named(op, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        tune(tmp_path / "t.json", op)
    assert f"{message} '{op}'" in capsys.readouterr().err
