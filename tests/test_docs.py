"""The manual's `python` blocks run as they stand: a page's in order, in an empty folder.

A block that cannot run here tells its reader so, in a first line that starts with `# Needs a GPU`
or `# Needs another machine`. Such a block is only compiled.

A block fenced as `text output` is exactly what the `python` block before it prints.

Its links lead to files and headings that exist, and so do the source paths that it names.
"""

import contextlib
import io
import os
import re
import shlex
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
ARCHITECTURE = ROOT / "docs" / "architecture.md"
NOT_HERE = ("# Needs a GPU", "# Needs another machine")


def python_blocks(page):
    """Each block's code, the line of the page before its first, and any output that it promises."""
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    blocks = []
    for fence in (token for token in tokens if token.type == "fence"):
        words = fence.info.split()
        if words[:1] in (["python"], ["py"]):
            blocks.append((fence.content, fence.map[0] + 1, None))
        elif words == ["text", "output"]:
            blocks[-1] = (*blocks[-1][:2], fence.content)
    return blocks


def run_page(page):
    namespace = {"__name__": "__main__"}
    for source, offset, output in python_blocks(page):
        # With the padding, a traceback shows the page's own lines.
        code = compile("\n" * offset + source, str(page), "exec")
        if source.startswith(NOT_HERE):
            continue
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, namespace)
        if output is not None:
            assert printed.getvalue() == output, f"{page.name}:{offset} prints something else"
    return namespace


@pytest.mark.parametrize("page", [*filter(python_blocks, PAGES)], ids=lambda page: page.name)
def test_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # What a page tunes must not change the schedules that other tests see.
    with mock.patch.dict(os.environ, TE_OPS_TUNING_DIR=str(tmp_path / "tuning")):
        run_page(page)


def test_the_tutorial_skips_no_block_and_shows_real_output():
    blocks = python_blocks(TUTORIAL)
    assert not any(source.startswith(NOT_HERE) for source, _, _ in blocks)
    samples = [output for source, _, output in blocks if ".explain()" in source]
    assert samples
    assert all(samples)


def test_a_stale_output_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nprint(1)\n```\n\n```text output\n1\n```\n\n```text\n2\n```\n")
    run_page(page)
    page.write_text("```python\nprint(1)\n```\n\n```text output\n2\n```\n")
    with pytest.raises(AssertionError, match="prints something else"):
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


def missing_paths(page):
    """A bare file name after a path and a comma is in that path's folder."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(
        r"(?<![\w/.-])((?:te_ops|schedules|scripts|tests|examples|\.ci)/(?:[\w./-]*[\w/])?)"
        r"((?:`, `\w+\.py)*)",
        text,
    )
    paths = []
    for path, others in (match.groups() for match in found):
        paths += [Path(path), *(Path(path).with_name(name) for name in others.split("`, `")[1:])]
    return [str(path) for path in paths if not (ROOT / path).exists()]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_paths_exist(page):
    assert missing_paths(page) == []


def test_a_missing_path_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("`te_ops/lang.py`, `relax.py`, `gone.py`, `scripts/<op>.py`, pytest tests/no.")
    assert missing_paths(page) == ["te_ops/gone.py", "tests/no"]


def test_the_table_of_packages_has_the_layers_that_are_enforced():
    contract = re.search(r"^layers = (.*?)\]", (ROOT / "pyproject.toml").read_text(), re.M | re.S)
    table = ARCHITECTURE.read_text(encoding="utf-8").split("\n## Packages")[1].split("\n## ")[0]
    shown = [re.findall(r"\w+", cell) for cell in re.findall(r"^\| (`.*?) \|", table, re.M)]
    assert shown == [layer.split(" | ") for layer in re.findall(r'"(.*)"', contract[1])]


def test_the_walk_through_the_compiler_shows_real_ir(tmp_path):
    fences = re.findall(r"```(\w+)\n(.*?)```", ARCHITECTURE.read_text(encoding="utf-8"), re.S)
    (_, source), (_, command), *samples = fences
    (tmp_path / "rescale.py").write_text(source)
    arguments = [sys.executable, "-m", "te_ops", *shlex.split(command.replace("\\\n", ""))[1:]]
    printed = subprocess.check_output(arguments, cwd=tmp_path, text=True)
    *whole, excerpt = (sample for _, sample in samples)
    title, lines, _ = excerpt.split("...\n")
    before, tir = printed.split(title)
    assert before == "".join(f"{sample}\n" for sample in whole)
    assert lines in tir


def test_the_tutorials_op_does_not_overflow_in_float16():
    (source, _, _), *_ = python_blocks(TUTORIAL)
    namespace = {}
    exec(source, namespace)
    x = np.array([[4], [300]], "float16").repeat(4096, axis=1)
    ones = np.ones_like(x)
    np.testing.assert_array_equal(namespace["rms_norm"](x, ones[0]), ones, strict=True)
