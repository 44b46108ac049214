"""Rewrite the part of docs/ops.md that comes from the catalogue's records and docstrings."""

import inspect
import itertools
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from te_ops.ops._core.record import RECORDS, Record

PAGE = Path(__file__).resolve().parents[1] / "docs" / "ops.md"
MARKER = "<!-- scripts/write_op_reference.py writes the rest of this page. -->\n"

#: The modules of te_ops.ops, in the order of the page.
FAMILIES = (
    "_norm.batch_norm",
    "_norm.pieces",
    "_norm.gradient_stages",
    "_resnet.statistics",
    "_resnet.forward",
    "_resnet.gradient_sums",
    "_resnet.input_gradients",
    "_quantize.min_max",
    "_quantize.min_max_vars",
    "_quantize.abs_max",
    "_quantize.affine",
    "_quantize.observer",
    "_fold.statistics",
    "_fold.corrections",
    "_basic.relu",
    "_basic.extrema",
    "_basic.utilities",
    "_basic.momentum",
    "_basic.top_k",
    "_basic.diagonal",
    "_basic.reduction_layer",
)


def family(record: Record) -> str:
    return record.op._definition.function.__module__


def place(record: Record) -> tuple[int, int]:
    line = record.op._definition.function.__code__.co_firstlineno
    return FAMILIES.index(family(record).removeprefix("te_ops.ops.")), line


def signature(record: Record) -> str:
    bare = record.signature.replace(
        parameters=[p.replace(annotation=p.empty) for p in record.signature.parameters.values()],
        return_annotation=inspect.Signature.empty,
    )
    result = vars(sys.modules[family(record)]).get(record.signature.return_annotation)
    outputs = f" -> {', '.join(result._fields)}" if hasattr(result, "_fields") else ""
    return textwrap.fill(f"{record.name}{bare}{outputs}", 100, subsequent_indent="    ")


def facts(record: Record) -> str:
    holds = {
        f"Passes: {record.passes}.": True,
        "Exact to the bit.": record.exact is True,
        "Has a registered gradient rule.": record.bprop is not None,
    }
    return " ".join(fact for fact in holds if holds[fact])


def paragraphs() -> Iterator[str]:
    for module, records in itertools.groupby(sorted(RECORDS.values(), key=place), family):
        title, *introduction = inspect.cleandoc(sys.modules[module].__doc__ or "").split("\n\n")
        yield f"## {title.removesuffix('.')}"
        yield from introduction
        for record in records:
            yield f"### {record.name}"
            yield f"```text\n{signature(record)}\n```"
            yield from map(markdown, inspect.cleandoc(record.op.__doc__ or "").split("\n\n"))
            yield f"*{facts(record)}*"


def markdown(paragraph: str) -> str:
    """A docstring's paragraph. One that does not end as a sentence does is a formula."""
    is_prose = paragraph.endswith((".", ":")) and not paragraph.startswith(" ")
    return paragraph if is_prose else f"```text\n{textwrap.dedent(paragraph)}\n```"


def updated(page: str) -> str:
    return page[: page.index(MARKER)] + MARKER + "\n" + "\n\n".join(paragraphs()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
