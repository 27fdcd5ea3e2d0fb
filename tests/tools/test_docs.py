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


def test_links_lead_to_a_page_and_a_heading():
    for page in (*DOCS.glob("*.md"), *DOCS.parent.glob("*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"
