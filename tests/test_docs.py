import doctest
import json
import re

import jax
import jax.numpy as jnp
import pytest

import jaxops
from benchmarks import reference
from benchmarks.tables import DOCS, filled
from jaxops.testing import check_op

pytestmark = pytest.mark.usefixtures("quick_compile")
NAMES = {"jax": jax, "jnp": jnp, "jaxops": jaxops}
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]


@pytest.mark.parametrize(
    "function", [*(getattr(jaxops, name) for name in jaxops.__all__), check_op]
)
def test_docstring_examples(function):
    example = doctest.DocTestParser().get_doctest(
        function.__doc__, dict(NAMES), function.__name__, None, 0
    )
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_pages_run_and_their_links_lead_somewhere(page):
    text, names = page.read_text("utf-8"), dict(NAMES)
    if re.search(r"from jaxops import (nnx|linen)", text):
        pytest.importorskip("flax")
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)
    links = re.findall(r"\]\(([\w/.]+)(?:#[\w-]+)?\)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_performance_page_shows_the_stored_run():
    present = pytest.importorskip("benchmarks.speed.present")
    run = json.loads((DOCS / "performance.json").read_text("utf-8"))
    for name, table in present.tables(run).items():
        assert filled("performance.md", name, table) == (DOCS / "performance.md").read_text("utf-8")


def test_the_op_table_is_current():
    expected = filled("ops.md", "ops", reference.table())
    assert (DOCS / "ops.md").read_text("utf-8") == expected, "run benchmarks.reference --write"


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_docs_quote_the_error_for_forward_mode(transform):
    with pytest.raises(TypeError, match="forward-mode") as caught:
        transform(jax.jacfwd(jaxops.tanh))(1.0)
    assert str(caught.value).splitlines()[0] in (DOCS / "conventions.md").read_text("utf-8")
