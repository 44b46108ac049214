"""Time torchao's quantisers, forward and backward: te-ops' under `wrap`, eager and compiled."""

import itertools
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated

import torch
import typer

from benchmarks import quantizers
from benchmarks.quantizers import DTYPES, PEERS, QUANTIZERS
from te_ops._bench import machine, summary
from te_ops._bench.display import duration
from te_ops._bench.run import check_destination
from te_ops._bench.timing import ROUNDS
from te_ops._cli import parsing
from te_ops._cli.errors import one_message
from te_ops._errors import BadValue
from te_ops._runtime.cpu import threads


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Default: all eight.")] = None,
    shape: Annotated[str, typer.Option(help="Rows x width.")] = "4096x4096",
    rounds: Annotated[int, typer.Option(min=1)] = ROUNDS,
    compile_only: Annotated[bool, typer.Option("--compile-only", help="Fill the caches.")] = False,
    json: Annotated[Path | None, typer.Option(help="Write the results here.")] = None,
) -> None:
    for name in names or ():
        if name not in QUANTIZERS:
            raise BadValue(f"expected one of {', '.join(QUANTIZERS)}, got {name!r}")
    if len(sizes := parsing.shape(shape)) != 2 or sizes[1] % 128:
        raise BadValue(f"--shape takes rows and a width that 128 divides, got {shape!r}")
    check_destination(json)
    torch.set_num_threads(threads.count())
    report = summary.header(rounds=rounds, page_faults_removed=machine.keep_freed_memory())
    report["versions"]["torchao"] = machine.installed_version("torchao")
    cases = report["cases"] = []
    for name, dtype in itertools.product(names or QUANTIZERS, DTYPES):
        label, calls = f"{name} {shape} {dtype}", quantizers.steps(name, sizes, dtype)
        if compile_only:
            quantizers.check(calls)
            print(f"compiled {label}", flush=True)
            continue
        cases.append(case := {"case": label} | quantizers.measure(calls, rounds))
        times = (f"{who} {duration(case[who]['seconds'])}" for who in ("te_ops", *PEERS))
        print(f"{label}: {', '.join(times)}, speed-up {case['speedup']:.2f}", flush=True)
    if compile_only:
        return
    speedups = [case["speedup"] for case in cases]
    figures = report["summary"] = {
        "geometric_mean": geometric_mean(speedups),
        "least": min(speedups),
    }
    print("speed-up: geometric mean {geometric_mean:.2f}, at least {least:.2f}".format(**figures))
    if json:
        summary.write_json(json, report)


if __name__ == "__main__":
    with one_message():
        typer.run(main)
