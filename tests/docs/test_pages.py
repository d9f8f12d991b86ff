"""What the manual states about the code, and about itself, holds."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import shadegrad as sg
from shadegrad.cli import selection

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "code", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in sg.__all__ if not re.search(rf"(sg\.|`){name}\b", manual)] == []


def test_the_table_of_names_has_every_op_and_ggmls_names_select_them():
    text = (ROOT / "docs/names.md").read_text()
    functions = [name for name in sg.__all__ if inspect.isfunction(getattr(sg, name))]
    ops = [name for name in functions if getattr(sg, name).__module__.startswith("shadegrad.ops.")]
    assert [name for name in ops if f"`{name}`" not in text and not name.endswith("_frequencies")] == []
    theirs = set(re.findall(r"`([A-Z][A-Z0-9_]+)`", text))
    assert len(theirs) > 40
    assert all(selection.ops([name], []) for name in theirs)


def test_the_support_table_is_current():
    generator = runpy.run_path(str(ROOT / "tools/support_table.py"))
    assert generator["PAGE"].read_text() == generator["page"](), "run tools/support_table.py"
