"""The manual's pages, and the examples in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    code: str

    @property
    def needs_gpu(self):
        return self.language == "python" and '"cuda"' in self.code

    def run(self, names):
        padding = "\n" * self.line  # so that a traceback shows the page's own line
        exec(compile(padding + self.code, self.page, "exec"), names)


def blocks(page):
    text = page.read_text(encoding="utf-8")
    return [
        Block(page, text.count("\n", 0, found.start(2)), found[1], found[2])
        for found in _BLOCK.finditer(text)
    ]


def examples(page):
    """A page's Python blocks, which run in order and share their names."""
    return [block for block in blocks(page) if block.language == "python"]


def prose(page):
    return _BLOCK.sub("", page.read_text(encoding="utf-8"))


def commands(program, pages=PAGES):
    """The arguments of each command for this program, in a shell block or inside a sentence."""
    lines = []
    for page in pages:
        lines += re.findall(r"`([^`]+)`", prose(page).replace("\n", " "))
        for block in blocks(page):
            if block.language == "sh":
                lines += block.code.splitlines()
            elif block.language == "console":
                lines += re.findall(r"^\$ (.*)", block.code, re.MULTILINE)
    found = (re.match(rf"(?:python -m )?{program} ([^#]+)", line) for line in lines)
    return sorted({each[1].strip() for each in found if each})
