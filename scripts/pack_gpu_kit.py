"""Pack a kit that checks and times te-ops on a machine with a GPU, PyTorch and no network."""

from pathlib import Path
from typing import Annotated

import typer
from rich.progress import track

from benchmarks.kit.pack import pack
from te_ops._cli import flags
from te_ops._cli.errors import one_message
from te_ops._cli.request import Request


def main(
    ops: Annotated[
        list[str] | None, typer.Argument(help="Catalogue ops or patterns. Default: all.")
    ] = None,
    shapes: flags.Shapes = None,
    layouts: flags.Layouts = None,
    dtypes: flags.Dtypes = None,
    sample: Annotated[int, typer.Option(min=1, help="The cases of each op.")] = 4,
    wheels: Annotated[bool, typer.Option(help="Bring NumPy and ml_dtypes along.")] = True,
    output: Path = Path("te-ops-kit.zip"),
    whole: Annotated[
        bool, typer.Option(help="Bring the compiler and the tests, in place of saved kernels.")
    ] = False,
) -> None:
    cases = Request(shapes, layouts, dtypes, None, None).choose(ops, sample)
    listed = cases if whole else track(cases, "Building", transient=True)
    for file in pack(listed, output, wheels=wheels, whole=whole):
        print(f"{file}: {file.stat().st_size / 2**20:.1f} MiB")
    print(f"{len(cases)} cases. On the GPU machine: python {output.name} --json results.json")


if __name__ == "__main__":
    with one_message():
        typer.run(main)
