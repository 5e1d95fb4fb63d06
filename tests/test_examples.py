import numpy as np
import pytest


def test_the_demo_trains_alike_both_ways_in_less_memory(capsys):
    mnist = pytest.importorskip("examples.mnist", reason="needs the extra demo")
    runs = mnist.compare(steps=20)
    mnist.show(runs)
    stock, lean, quantized = runs.values()
    np.testing.assert_allclose(lean.losses[:10], stock.losses[:10], rtol=1e-4)
    assert min(stock.accuracy, lean.accuracy, quantized.accuracy) > 0.7
    assert stock.peak_bytes >= 3 * lean.peak_bytes
    assert f"{quantized.accuracy:.1%}" in capsys.readouterr().out
