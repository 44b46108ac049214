"""The arguments that several commands share."""

from typing import Annotated

import typer

Op = Annotated[
    str, typer.Argument(metavar="OP", help="A catalogue op, or FILE.py:NAME.", show_default=False)
]

_SHAPE = typer.Option(
    "--shape",
    metavar="SHAPE",
    help="The full-size tensors' shape, such as 32x56x56x64, in the order of --layout. "
    "To compile for any size, give a name: n,56,56,64.",
)
_LAYOUT = typer.Option("--layout", metavar="LAYOUT", help="NHWC or NCHW.")
_DTYPE = typer.Option("--dtype", metavar="DTYPE", help="The full-size tensors' dtype.")

Shape = Annotated[str | None, _SHAPE]
Layout = Annotated[str | None, _LAYOUT]
Dtype = Annotated[str | None, _DTYPE]
Shapes = Annotated[list[str] | None, _SHAPE]
Layouts = Annotated[list[str] | None, _LAYOUT]
Dtypes = Annotated[list[str] | None, _DTYPE]

Inputs = Annotated[
    list[str] | None,
    typer.Option(
        "--input",
        metavar="[NAME=]INPUT",
        help="In place of --shape, once for each input: SHAPE[:DTYPE], FILE.npy or FILE.npz:KEY. "
        "FILE.npz gives all its arrays, by name.",
    ),
]
Attributes = Annotated[
    list[str] | None,
    typer.Option("--attr", metavar="NAME=VALUE", help="Set an attribute. Repeat it for several."),
]
Grad = Annotated[bool, typer.Option("--grad", help="Take the op's gradient (its vjp) instead.")]
Target = Annotated[
    str,
    typer.Option(
        "--target",
        metavar="TARGET",
        help="cpu, cuda, an architecture such as cuda:sm_90, or a TVM target as JSON.",
    ),
]
