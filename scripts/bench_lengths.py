"""Time a wrapped op that meets every sequence length once, beside torch.compile, cold and warm."""

import json as jsons
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks import lengths, tables
from te_ops._bench import machine, summary
from te_ops._bench.display import duration
from te_ops._bench.run import check_destination
from te_ops._cli.errors import one_message

_CACHES = ("cold", "warm")


def run(contender: str, longest: int) -> dict[str, Any]:
    """Two processes, on one cache that starts empty."""
    command = [sys.executable, "-m", lengths.__name__, contender, str(longest)]
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps its precompiled headers under TMPDIR, whatever its own variable says.
        names = ("TE_OPS_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR")
        environment = os.environ | dict.fromkeys(names, folder)
        return {
            cache: jsons.loads(
                subprocess.check_output(command, env=environment, cwd=Path(__file__).parent)
            )
            for cache in _CACHES
        }


def main(
    longest: Annotated[int, typer.Option(min=2, help="The lengths go from 1 to this.")] = 200,
    rounds: Annotated[int, typer.Option(min=1)] = 3,
    json: Annotated[Path | None, typer.Option(help="Write the results here.")] = None,
) -> None:
    check_destination(json)
    print(machine.describe()["cpu"])
    runs = [{name: run(name, longest) for name in lengths.CONTENDERS} for _ in range(rounds)]

    def median(name: str, cache: str, clock: str) -> str:
        return duration(statistics.median(one[name][cache][clock] for one in runs))

    rows = [
        [f"`{name}`", *(median(name, c, k) for c in _CACHES for k in ("seconds", "cpu_seconds"))]
        for name in lengths.CONTENDERS
    ]
    print(tables.markdown(["Contender", "Cold", "Its CPU time", "Warm", "Its CPU time"], rows))
    if json:
        summary.write_json(json, summary.header(longest=longest) | {"rounds": runs})


if __name__ == "__main__":
    with one_message():
        typer.run(main)
