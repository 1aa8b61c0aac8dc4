"""The manual's examples run, and its links lead somewhere.

cuda/test_manual.py runs the GPU examples on a GPU, and cli/test_manual.py runs the commands.
"""

import inspect
import re

import pytest

import gemmsmith as gs
from tests.manual import PAGES, ROOT, blocks, commands, examples, prose

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", prose(page))


def simulate(example, names):
    """The GPU's own kernels run, on the simulator. Only the tensors stay on the host."""
    code = example.code.replace('Handle(device="cuda")', 'Handle(device="cuda-sim")')
    with gs.Handle(device="cuda-sim") as handle:
        example._replace(code=code.replace('"cuda"', '"cpu"')).run(names)
    assert "cuda-sim" in code or "sm_90" in handle.last_operation.name


@each_page
def test_examples_run(page):
    names = {"__name__": "manual"}
    for example in examples(page):
        if example.needs_gpu:
            simulate(example, names)
        else:
            example.run(names)


@each_page
def test_no_example_escapes_under_another_label(page):
    assert not {block.language for block in blocks(page)} & {"py", "python3", "pycon", "bash"}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert set(others) <= {ROOT / path for path, _ in links(readme)}


def test_every_make_target_exists():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.MULTILINE)
    assert {"demo", "test"} <= {line.split()[0] for line in commands("make")} <= set(targets)


def test_the_reference_has_every_public_name_and_parameter():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for name in gs.__all__:
        found = re.search(rf"`{name}(\(.*?\))?`", text)
        assert found, name
        if inspect.isfunction(function := getattr(gs, name)):
            listed = re.findall(r"[( *](\w+)", found[1])
            assert listed == list(inspect.signature(function).parameters), name
