import numpy as np
import pytest


@pytest.mark.full
def test_the_demo_trains_alike_both_ways_in_less_memory(capsys):
    mnist = pytest.importorskip("examples.mnist", reason="needs the extra demo")
    runs = mnist.compare(steps=20)
    mnist.show(runs)
    stock, lean, layers, quantized = runs.values()
    for run in (lean, layers):
        np.testing.assert_allclose(run.losses[:10], stock.losses[:10], rtol=1e-4)
        assert stock.peak_bytes >= 3 * run.peak_bytes
    assert min(run.accuracy for run in runs.values()) > 0.7
    assert f"{quantized.accuracy:.1%}" in capsys.readouterr().out


@pytest.fixture
def texts():
    return pytest.importorskip("examples.text", reason="needs the extra examples")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_file_reads_alike_however_it_was_saved(texts, tmp_path, encoding, newline):
    text = "Café “a”\nb\n \n\nc\n".replace("\n", newline)
    (path := tmp_path / "text").write_bytes(text.encode(encoding))
    assert texts.read_paragraphs(path, "utf-8-sig") == ["Café “a”\nb", "c"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_another_encoding_is_asked_for(texts, tmp_path, encoding):
    text = "Café" if encoding == "cp1252" else "Cafe"
    (path := tmp_path / "text").write_bytes(text.encode(encoding))
    with pytest.raises(SystemExit, match=f"--encoding {encoding}"):
        texts.read_paragraphs(path, "utf-8-sig")
    assert texts.read_paragraphs(path, encoding) == [text]


def test_long_examples_are_cut_and_short_ones_padded(texts):
    tokens, targets = next(texts.batches([[1, 2, 3, 4, 5]], size=16, length=3))
    rows = {(*row, *target) for row, target in zip(tokens, targets, strict=True)}
    assert rows == {(1, 2, 3, 2, 3, 4), (4, 0, 0, 5, -100, -100)}
