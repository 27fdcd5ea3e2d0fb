"""The Python in the docs runs, each page from top to bottom."""

import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    "page",
    ["../README.md", "api.md", "same-bits.md", "compat.md", "norms.md", "convolution.md", "rope.md", "serving.md"],
)
def test_snippets_run(page):
    snippets = re.findall(r"^```python\n(.*?)^```$", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)
    assert snippets
    exec(compile("\n".join(snippets), page, "exec"), {})
