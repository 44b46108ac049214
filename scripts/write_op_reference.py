"""Rewrite the parts of docs/ops.md that come from the catalogue's records and docstrings."""

import inspect
import itertools
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from te_ops.ops._core.record import RECORDS, Record

PAGE = Path(__file__).resolve().parents[1] / "docs" / "ops.md"
MARKER = "<!-- scripts/write_op_reference.py writes the rest of this page. -->\n"

INDEX_START = "<!-- scripts/write_op_reference.py writes this index. -->\n"
INDEX_END = "<!-- The index ends here. -->\n"

#: The headings of the index, each under the first op that it covers.
INDEX_TITLES = {
    "batch_norm": "Batch norm",
    "fused_bn_reduce": "Fused ResNet-50 kernels",
    "fake_quant_with_min_max": "Fake quantisation",
    "batch_norm_fold": "Batch-norm folding",
    "relu": "General ops",
}
INDEX_COLUMNS = "| Op | Summary | Passes | Exact | Gradient rule |\n|---|---|---|---|---|"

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
    "_quantize.integer",
    "_quantize.floating",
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
    module = family(record).removeprefix("te_ops.ops.")
    if module not in FAMILIES:
        raise LookupError(f'{record.name} has no section: add "{module}" to FAMILIES in {__file__}')
    return FAMILIES.index(module), record.op._definition.function.__code__.co_firstlineno


def signature(record: Record) -> str:
    bare = record.signature.replace(
        parameters=[p.replace(annotation=p.empty) for p in record.signature.parameters.values()],
        return_annotation=inspect.Signature.empty,
    )
    result = vars(sys.modules[family(record)]).get(record.signature.return_annotation)
    outputs = f" -> {', '.join(result._fields)}" if hasattr(result, "_fields") else ""
    return textwrap.fill(f"{record.name}{bare}{outputs}", 100, subsequent_indent="    ")


def description(record: Record) -> list[str]:
    return inspect.cleandoc(record.op.__doc__ or "").split("\n\n")


def index_row(record: Record) -> str:
    first_sentence = " ".join(description(record)[0].split()).partition(". ")[0]
    cells = (
        f"[`{record.name}`](#{record.name})",
        first_sentence.removesuffix(".").replace("|", r"\|"),
        str(record.passes),
        "yes" if record.exact is True else "",
        gradient_rule(record),
    )
    return f"| {' | '.join(cells)} |"


def gradient_rule(record: Record) -> str:
    if record.bprop is None:
        return ""
    return (
        "refuses" if "NoReturn" in str(inspect.signature(record.bprop).return_annotation) else "yes"
    )


def index() -> str:
    lines = []
    for record in sorted(RECORDS.values(), key=place):
        if title := INDEX_TITLES.get(record.name):
            lines += ["", f"**{title}**", "", INDEX_COLUMNS]
        lines.append(index_row(record))
    return "\n".join(lines) + "\n\n"


def paragraphs() -> Iterator[str]:
    for module, records in itertools.groupby(sorted(RECORDS.values(), key=place), family):
        title, *introduction = inspect.cleandoc(sys.modules[module].__doc__ or "").split("\n\n")
        yield f"## {title.removesuffix('.')}"
        yield from introduction
        for record in records:
            yield f"### {record.name}"
            yield f"```text\n{signature(record)}\n```"
            yield from map(markdown, description(record))


def markdown(paragraph: str) -> str:
    """A docstring's paragraph. One that does not end as a sentence does is a formula."""
    is_prose = paragraph.endswith((".", ":")) and not paragraph.startswith(" ")
    return paragraph if is_prose else f"```text\n{textwrap.dedent(paragraph)}\n```"


def updated(page: str) -> str:
    opening = page[: page.index(INDEX_START)]
    conventions = page[page.index(INDEX_END) : page.index(MARKER)]
    # Formulas that follow each other share a block.
    entries = "\n\n".join(paragraphs()).replace("\n```\n\n```text\n", "\n\n")
    return f"{opening}{INDEX_START}{index()}{conventions}{MARKER}\n{entries}\n"


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
