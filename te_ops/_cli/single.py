"""The commands that run no kernel: `list`, `explain` and `export`."""

import inspect
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from te_ops import _export, _libraries
from te_ops._bench.op_cases import OpCase
from te_ops._cli import flags, lookup
from te_ops._cli.request import Request
from te_ops._errors import BadValue
from te_ops._pipeline.observers import Pass


def list_ops(
    pattern: Annotated[str, typer.Argument(help="A name, or a pattern such as 'fused_*'.")] = "*",
) -> None:
    """List the catalogue's ops, with their inputs and attributes."""
    for record in lookup.matching(pattern):
        attributes = [
            f"{name}={record.defaults[name]!r}" if name in record.defaults else name
            for name in record.op._definition.attributes
        ]
        parameters = [*record.input_names, *(["*", *attributes] if attributes else [])]
        summary = (inspect.getdoc(record.op) or "").partition("\n")[0]
        print(f"{record.name}({', '.join(parameters)})\n    {summary}")


def explain(
    op: flags.Op,
    shape: flags.Shape = None,
    layout: flags.Layout = None,
    dtype: flags.Dtype = None,
    inputs: flags.Inputs = None,
    attributes: flags.Attributes = None,
    grad: flags.Grad = False,
    target: flags.Target = "cpu",
    source: Annotated[bool, typer.Option("--source", help="Print the code instead.")] = False,
    ir: Annotated[
        bool, typer.Option("--ir", help="Print the IR after each compiler pass instead.")
    ] = False,
    ir_after: Annotated[
        list[Pass] | None,
        typer.Option(
            "--ir-after",
            metavar="PASS",
            help="As --ir, but only traced, lowered, fused, scheduled or tir. May be repeated.",
        ),
    ] = None,
) -> None:
    """Show an op's passes over memory and how each is scheduled."""
    if source and (ir or ir_after):
        raise BadValue(f"give --source or {'--ir' if ir else '--ir-after'}, not both")
    request = Request.of_one(shape, layout, dtype, inputs, attributes, target)
    op_case = request.one(op, grad=grad)
    if ir or ir_after:
        _print_ir(op_case, ir_after or list(Pass))
    else:
        kernel = op_case.compile()
        print(kernel.source() if source else kernel.explain())


def _print_ir(op_case: OpCase, passes: Collection[Pass]) -> None:
    """If a compiler pass fails, those before it are still printed."""
    _libraries.import_compiler()
    from te_ops._pipeline.listing import Listing

    listing = Listing()
    try:
        with listing.recording():
            kernel = op_case.compile()
            if not listing.is_complete:
                # It came from a cache. This compiles it again, with the same tuning records.
                kernel.tir()
    finally:
        for section in listing.sections(passes):
            print(section, end="\n\n")


def export(
    op: flags.Op,
    shape: flags.Shape = None,
    layout: flags.Layout = None,
    dtype: flags.Dtype = None,
    inputs: flags.Inputs = None,
    attributes: flags.Attributes = None,
    grad: flags.Grad = False,
    target: flags.Target = "cpu",
    output: Annotated[
        Path, typer.Option("--output", metavar="FOLDER", help="Where to write the files.")
    ] = Path("."),
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="Of the files and the C function."),
    ] = None,
) -> None:
    """Write a kernel that Python or C runs without the compiler."""
    request = Request.of_one(shape, layout, dtype, inputs, attributes, target)
    op_case = request.one(op, grad=grad)
    kernel = op_case.compile()
    if name is None:
        name = re.sub(r"\W+", "_", op_case.name, flags=re.ASCII).strip("_") or "op"
    print(kernel._signature, *_export.export(kernel, output, name), sep="\n  ")
