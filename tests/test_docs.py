"""The manual's code runs, and its links lead somewhere."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import dtopk
from docs import make_reference
from tests.conftest import why_no_gpu

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def runs_of(page):
    if blocks := blocks_of(page):
        yield pytest.param(page, id=page.name)
    if any(block.startswith("# needs a GPU") for block in blocks):
        yield pytest.param(page, id=f"{page.name}, GPU", marks=pytest.mark.gpu)


@pytest.mark.parametrize("page", [run for page in PAGES for run in runs_of(page)])
def test_code_runs(page, tmp_path, monkeypatch):
    """A page's blocks share their names, and their own assertions check what they show."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in blocks_of(page):
        if block.startswith("# needs a GPU") and why_no_gpu():
            continue
        for framework in re.findall(r"^import (torch|jax|pandas|scipy)", block, re.M):
            pytest.importorskip(framework)
        exec(compile(block, str(page), "exec"), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_reference_is_what_the_docstrings_say():
    stored = make_reference.PAGE.read_text(encoding="utf-8")
    assert stored == make_reference.page(), "run python docs/make_reference.py"


EXAMPLES = {name: inspect.getdoc(thing) for name, thing in make_reference.public()}


@pytest.mark.parametrize("name", [name for name, text in EXAMPLES.items() if ">>>" in text])
def test_the_example_in_a_docstring(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "torch" in name:
        pytest.importorskip("torch")
    example = doctest.DocTestParser().get_doctest(EXAMPLES[name], {"dtopk": dtopk}, name, None, 0)
    assert not doctest.DocTestRunner().run(example).failed
