"""The manual's `python` blocks run as they stand: a page's in order, in an empty folder.

A block that cannot run here tells its reader so, in a first line that starts with `# Needs a GPU`
or `# Needs another machine`. Such a block is only compiled.

Its links lead to files and headings that exist.
"""

import os
import re
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOT_HERE = ("# Needs a GPU", "# Needs another machine")


def python_blocks(page):
    """Each block's code, and the line of the page before its first."""
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    fences = (token for token in tokens if token.type == "fence")
    return [(f.content, f.map[0] + 1) for f in fences if f.info.split()[:1] in (["python"], ["py"])]


def run_page(page):
    namespace = {"__name__": "__main__"}
    for source, offset in python_blocks(page):
        # With the padding, a traceback shows the page's own lines.
        code = compile("\n" * offset + source, str(page), "exec")
        if not source.startswith(NOT_HERE):
            exec(code, namespace)
    return namespace


@pytest.mark.parametrize("page", [*filter(python_blocks, PAGES)], ids=lambda page: page.name)
def test_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):
        run_page(page)


def test_only_marked_blocks_are_left_out(tmp_path):
    page = tmp_path / "page.md"
    blocks = ["ran = [1]", "# Needs a GPU.\nran += [2]", "# Needs nothing.\nran += [3]"]
    page.write_text("".join(f"```python\n{block}\n```\n" for block in blocks))
    assert run_page(page)["ran"] == [1, 3]

    page.write_text("Text\n\n- A list\n\n  ```python\n  missing\n  ```\n")
    with pytest.raises(NameError) as caught:
        run_page(page)
    assert (caught.traceback[-1].path, caught.traceback[-1].lineno + 1) == (page, 6)


def anchors(page):
    """Of its headings, as GitHub makes them."""
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    titles = (text.content for tag, text in pairwise(tokens) if tag.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    """The file and the anchor of each link or image that is not on the web."""
    for block in MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8")):
        for token in block.children or ():
            target = token.attrs.get("href") or token.attrs.get("src")
            if target and "://" not in target:
                path, _, anchor = target.partition("#")
                yield (page.parent / (path or page.name)).resolve(), anchor


def broken_links(page):
    return [
        (file.name, anchor)
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_the_readme_links_to_every_page():
    assert {file for file, _ in links(PAGES[0])} >= {page.resolve() for page in PAGES[1:]}


def test_a_broken_link_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `out=` rule\n\n[a](#the-out-rule) [b](page.md#gone) ![c](gone.svg)\n")
    assert broken_links(page) == [("page.md", "gone"), ("gone.svg", "")]


def test_the_guides_first_op_does_not_overflow_in_float16():
    (source, _), *_ = python_blocks(ROOT / "docs" / "writing-ops.md")
    namespace = {}
    exec(source, namespace)
    x = np.array([[4], [300]], "float16").repeat(4096, axis=1)
    ones = np.ones_like(x)
    np.testing.assert_array_equal(namespace["rms_norm"](x, ones[0]), ones, strict=True)
