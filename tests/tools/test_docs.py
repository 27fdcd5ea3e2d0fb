"""The Python in the docs runs, each page from top to bottom."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    "page", ["../README.md", *sorted(page.name for page in DOCS.glob("*.md") if b"```python" in page.read_bytes())]
)
def test_snippets_run(page):
    snippets = re.findall(r"^```python\n(.*?)^```$", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    assert snippets
    exec(compile("\n".join(snippets), page, "exec"), {})
