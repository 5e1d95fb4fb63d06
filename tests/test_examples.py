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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_file_reads_alike_however_it_was_saved(tmp_path, encoding, newline):
    gpt2 = pytest.importorskip("examples.gpt2", reason="needs the extra examples")
    (path := tmp_path / "text").write_bytes(f"Café “a”{newline}b".encode(encoding))
    assert gpt2.read_text(path, None) == "Café “a”\nb"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_an_unmarked_encoding_is_asked_for(tmp_path, encoding):
    gpt2 = pytest.importorskip("examples.gpt2", reason="needs the extra examples")
    text = "Café" if encoding == "cp1252" else "Cafe"
    (path := tmp_path / "text").write_bytes(text.encode(encoding))
    with pytest.raises(SystemExit, match=f"--encoding {encoding}"):
        gpt2.read_text(path, None)
    assert gpt2.read_text(path, encoding) == text
