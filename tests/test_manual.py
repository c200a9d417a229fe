"""The manual is true: its examples run, its links lead somewhere, and its reference is whole."""

import doctest
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

import graphkit as C
from graphkit.graph import operation

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
REFERENCE = runpy.run_path(str(ROOT / "docs/reference.py"))
ENTRIES = [
    item
    for entries in REFERENCE["contents"]().values()
    for entry in entries
    for item in (entry, *REFERENCE["members"](entry))
]
#: One name for each docstring that has examples.
EXAMPLES = {x.doc: x.name for x in ENTRIES if ">>>" in x.doc}


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    """What every example may assume: two imports, and a folder to write in."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(C.initializer, "_automatic_seeds", C.initializer._automatic_seeds)
    return {"C": C, "np": np, "__name__": "example"}


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def python_blocks(page):
    return [x for x in tokens(page) if x.type == "fence" and x.info == "python"]


@pytest.mark.parametrize("doc", EXAMPLES, ids=EXAMPLES.get)
def test_docstring_example(doc, namespace):
    test = doctest.DocTestParser().get_doctest(doc, namespace, EXAMPLES[doc], None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test)
    assert attempted and not failed


def test_the_guide_learns_and_its_pictures_can_be_drawn(namespace, tmp_path):
    pictures = runpy.run_path(str(ROOT / "docs/pictures.py"))
    guide = pictures["run_guide"]()
    assert guide["test_errors"][-1] < 0.05
    assert guide["small_error"] == pytest.approx(guide["test_errors"][-1], abs=0.01)
    pictures["draw"](guide, tmp_path)
    kept = sorted(ROOT.glob("docs/pictures/*"))
    assert [x.name for x in kept] == sorted(x.name for x in tmp_path.iterdir())
    assert max(x.stat().st_size for x in kept) < 60_000


@pytest.mark.parametrize(
    "page", [x for x in PAGES if python_blocks(x) and x.name != "guide.md"], ids=lambda x: x.name
)
def test_code_in_page(page, namespace, monkeypatch):
    if page.name == "cntk-files.md":
        shutil.copy(ROOT / "tests/cntk_files/models/convnet_bn.cntkmodel", "resnet.cntkmodel")
    if page.name == "architecture.md":  # it defines ops
        monkeypatch.setattr(operation, "OPERATIONS", {})
    for block in python_blocks(page):
        in_place = "\n" * (block.map[0] + 1) + block.content  # so a traceback has the page's lines
        exec(compile(in_place, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_names_in_page(page):
    parts = [part for token in tokens(page) for part in token.children or ()]
    for link in (x.attrs[key] for x in parts for key in ("href", "src") if key in x.attrs):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / (path or page.name)
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
    for code in (x.content for x in parts if x.type == "code_inline"):
        for name in re.findall(r"\bC(?:\.\w+)+", code):
            eval(name, {"C": C})


def test_the_architecture_names_files_that_exist():
    sources = [x.as_posix() for x in ROOT.glob("graphkit/**/*.py")]
    named = re.findall(r"`((?!tests/)[\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 30
    assert [x for x in named if not any(path.endswith(f"/{x}") for path in sources)] == []


def test_everything_public_has_a_docstring():
    assert {"C.relu", "C.Function.save", "C.io.transforms.crop"} <= {x.name for x in ENTRIES}
    assert [x.name for x in ENTRIES if not x.doc] == []


def test_the_reference_has_every_entry(namespace, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["reference.py"])
    REFERENCE["main"]()
    page = Path("output/api.html").read_text(encoding="utf-8")
    assert re.findall(r'<section id="(.*?)">', page) == [x.name for x in ENTRIES]
    assert "<b>C.reduce_sum</b>(x, axis=None, keepdims=True" in page
    assert "<pre><code>&gt;&gt;&gt; " in page
