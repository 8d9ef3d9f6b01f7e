"""Runs the manual's Python examples, those of a page in order and in one namespace."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MARKS = {"": (), "needs the Hub": pytest.mark.full, "needs a GPU": pytest.mark.gpu}


def examples(page):
    """Each block with what it needs."""
    return re.findall(r'^```python(?: title="(.*?)")?\n(.*?)^```', page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    ("page", "needs"),
    [
        pytest.param(page, needs, marks=MARKS[needs], id=f"{page.name} {needs}".strip())
        for page in PAGES
        for needs in dict.fromkeys(needs for needs, _ in examples(page))
    ],
)
def test_examples(page, needs, tmp_path, monkeypatch):
    script = tmp_path / "example.py"  # Triton reads a function's source from its file
    script.write_text("\n".join(code for title, code in examples(page) if title in ("", needs)))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md", *ROOT.glob("benchmarks/**/*.md")], ids=lambda x: x.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert all(f"docs/{page.name}" in PAGES[0].read_text() for page in PAGES[1:])
