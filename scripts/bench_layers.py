"""Time the examples' layer norm, softmax and swish, and their derived gradients, beside peers."""

from pathlib import Path
from typing import Annotated

import typer

from benchmarks import layers
from benchmarks.layer_peers import LAYER_PEERS
from te_ops._bench.run import run
from te_ops._bench.timing import ROUNDS
from te_ops._cli import lookup
from te_ops._cli.errors import one_message
from te_ops._errors import BadValue

EXAMPLES = Path(__file__).parents[1] / "examples"


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Default: all three.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = ROUNDS,
    compile_only: Annotated[bool, typer.Option("--compile-only", help="Fill the caches.")] = False,
    json: Annotated[Path | None, typer.Option(help="Write the results here.")] = None,
) -> None:
    cases = []
    for name in names or layers.LAYERS:
        if name not in layers.LAYERS:
            raise BadValue(f"expected one of {', '.join(layers.LAYERS)}, got {name!r}")
        cases += layers.cases(*lookup.find(f"{EXAMPLES / name}.py:{name}"))
    kinds = [kind for kind in LAYER_PEERS if kind.installed()]
    run(cases, kinds, json, rounds=rounds, compile_only=compile_only)


if __name__ == "__main__":
    with one_message():
        typer.run(main)
