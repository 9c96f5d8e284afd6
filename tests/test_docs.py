"""Every Python block of the README and the manual runs, and every link leads somewhere."""

import re
from pathlib import Path

import matplotlib
import pytest

import ppmix
from ppmix.guides import factor

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=lambda p: p.stem
)
def test_the_snippets_run(page, tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    registered, namespace = list(factor.FACTORS), {"__name__": "__main__"}
    try:
        for block in BLOCK.findall(page.read_text("utf-8")):
            exec(compile(block, str(page), "exec"), namespace)
    finally:
        factor.FACTORS[:] = registered


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    modules = [
        ppmix,
        ppmix.models,
        ppmix.objectives,
        ppmix.guides,
        ppmix.families,
        ppmix.distributions,
        ppmix.plots,
    ]
    names = {name for module in modules for name in module.__all__}
    fit = ppmix.fit([0.0, 1.0, 3.0])
    names |= {name for name in dir(fit) if not name.startswith("_")}
    assert [name for name in sorted(names) if not re.search(rf"`[\w.]*\b{name}\b", reference)] == []
