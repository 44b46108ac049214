"""Summarise the JSON files of one or more runs of `te-ops bench`, as Markdown tables."""

from pathlib import Path
from typing import Annotated

import typer

from benchmarks import tables
from te_ops._bench import summary
from te_ops._cli.errors import one_message


def main(
    files: list[Path],
    cases: Annotated[
        bool, typer.Option("--cases", help="List every op and case, not just the shortfalls.")
    ] = False,
) -> None:
    print(tables.render([summary.read_json(file) for file in files], cases))


if __name__ == "__main__":
    with one_message():
        typer.run(main)
