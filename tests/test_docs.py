"""The manual's examples run, and its links lead somewhere."""

import inspect
import re
from pathlib import Path

import pytest

import gemmsmith as gs

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_examples_run(page):
    """A page's blocks run in order, and share their names."""
    text, names = page.read_text(encoding="utf-8"), {"__name__": "manual"}
    for block in BLOCK.finditer(text):
        if block[1] == "python":
            padding = "\n" * text.count("\n", 0, block.start(2))  # for true line numbers
            exec(compile(padding + block[2], page, "exec"), names)


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_reference_has_every_public_name_and_parameter():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for name in gs.__all__:
        found = re.search(rf"`{name}(\(.*?\))?`", text)
        assert found, name
        if inspect.isfunction(function := getattr(gs, name)):
            listed = re.findall(r"[( *](\w+)", found[1])
            assert listed == list(inspect.signature(function).parameters), name
