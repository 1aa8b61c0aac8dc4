"""The manual's GPU examples run as they are written. test_docs.py runs them on the simulator."""

import pytest

from tests.manual import PAGES, examples

GPU_PAGES = [page for page in PAGES if any(each.needs_gpu for each in examples(page))]


def test_the_gpu_examples_are_found():
    assert {"README.md", "cuda.md"} <= {page.name for page in GPU_PAGES}


@pytest.mark.gpu
@pytest.mark.parametrize("page", GPU_PAGES, ids=lambda page: page.name)
def test_examples_run(page):
    names = {"__name__": "manual"}
    for example in examples(page):
        example.run(names)
