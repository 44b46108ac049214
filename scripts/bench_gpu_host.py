"""Time the host's side of calls, layers and an optimiser's step on a GPU, beside PyTorch's."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from benchmarks import host
from te_ops._bench import display, summary
from te_ops._bench.gpu import Gpu
from te_ops._bench.run import check_destination
from te_ops._bench.timing import ROUNDS
from te_ops._cli.errors import one_message


def main(
    rounds: Annotated[int, typer.Option(min=1, help="Each has five turns.")] = ROUNDS,
    json: Annotated[Path | None, typer.Option(help="Write the results here.")] = None,
) -> None:
    check_destination(json)
    warnings.simplefilter("ignore")  # PyTorch's eager quantisation is deprecated.
    gpu = Gpu()
    report = summary.header(gpu.describe(), rounds=rounds) | {"cases": []}
    for case in host.cases(gpu):
        report["cases"].append(result := case.measure(gpu, rounds))
        times = [f"{name} {display.duration(s)}" for name, s in result.get("seconds", {}).items()]
        ratio = f"{result['ratio']:.2f} of PyTorch's time" if times else "ran, emulated"
        print(f"{case.name:<34}{ratio}", *times, sep="   ", flush=True)
        if json:
            summary.write_json(json, report)


if __name__ == "__main__":
    with one_message():
        typer.run(main)
