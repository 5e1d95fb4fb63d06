import doctest
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops.testing import check_op
from tests.helpers import WITH_BARRIERS, matrix_cell

pytestmark = pytest.mark.usefixtures("quick_compile")
NAMES = {"jax": jax, "jnp": jnp, "jaxops": jaxops}
DOCS = Path(__file__).parent.parent / "docs"
MANUAL = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
PAGES = [*MANUAL, DOCS.parent / "CONTRIBUTING.md"]
RESULTS = sorted(DOCS.parent.glob("benchmarks/results/*.md"))


@pytest.mark.one_in(4)
@pytest.mark.parametrize(
    "function", [*(getattr(jaxops, name) for name in jaxops.__all__), check_op]
)
def test_docstring_examples(function):
    example = doctest.DocTestParser().get_doctest(
        function.__doc__, dict(NAMES), function.__name__, None, 0
    )
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize(
    "page", [matrix_cell(p, id=p.name, quick=p.stem != "guide") for p in PAGES]
)
def test_pages_run(page, request):
    text, names = page.read_text("utf-8"), dict(NAMES)
    if re.search(r"from jaxops import (nnx|linen)", text):
        pytest.importorskip("flax")
    if re.search(r'target="\w+"\)', text):
        request.getfixturevalue("gpu_compiler")
    if "assert plan.repeated" in text:  # The plan depends on the compiler.
        request.applymarker(WITH_BARRIERS)
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, *RESULTS], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w/.]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), (path, anchor)


def test_the_manual_stays_short():
    assert sum(len(page.read_text("utf-8").split()) for page in MANUAL) < 8000
