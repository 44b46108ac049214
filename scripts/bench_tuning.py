"""Tune the cases furthest from their roof, then time each default kernel against the tuned one."""

import os
import tempfile
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Any

import typer

import te_ops
from te_ops._bench import figures, machine, sampling, summary
from te_ops._bench.display import duration
from te_ops._bench.figures import Result
from te_ops._bench.run import check_destination
from te_ops._bench.timing import interleave
from te_ops._cli.errors import one_message
from te_ops._errors import BadValue
from te_ops._jit import memory_cache

_RESULTS = Path(__file__).parents[1] / "docs" / "results" / "cpu.json"
_ROUNDS = 21


def furthest(path: Path, count: int) -> list[Result]:
    """Of the cases past the cache, since in it the roof is no limit."""
    results = filter(figures.counts, summary.read_json(path)["cases"])
    if not (roofed := list(filter(summary.share_past_cache, results))):
        raise BadValue(f"{path} has no case with a roof that exceeds the cache")
    return sorted(roofed, key=lambda result: summary.share_past_cache(result) or 0)[:count]


def measure(result: Result, seconds: float) -> dict[str, Any]:
    op_case = sampling.case_of(result)
    # Neither the user's records nor an earlier case's help, and the user's do not change.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TE_OPS_TUNING_DIR"] = folder
        case, default = op_case.make(False), op_case.compile()
        report = te_ops.tune(op_case.op.bind(**case.attributes), *case.inputs, seconds=seconds)
        tuned = op_case.compile()
    memory_cache.forget_all()
    # A timing of its own, of whole calls: the tuner's figures are those that picked the winner.
    calls = {"default": lambda: default(*case.inputs), "tuned": lambda: tuned(*case.inputs)}
    before, after = (timing.median for timing in interleave(calls, _ROUNDS).values())
    configuration = report.kernels[0].configuration
    print(
        f"{op_case.name} {op_case.label}: {duration(before)} -> {duration(after)}, "
        f"{before / after:.2f}x after {report.trials} trials: {configuration}",
        flush=True,
    )
    return {
        "op": op_case.name,
        "case": op_case.label,
        "share_of_roof": summary.share_past_cache(result),
        "trials": report.trials,
        "dropped": list(report.failures),
        "configuration": configuration,
        "default_seconds": before,
        "tuned_seconds": after,
        "speedup": before / after,
        "speedup_in_tuner": report.default_seconds / report.best_seconds,
    }


def main(
    seconds: Annotated[float, typer.Option(help="The budget for each case.")] = 20,
    json: Annotated[Path | None, typer.Option(help="Write the figures here.")] = None,
    source: Annotated[
        Path, typer.Option("--from", help="The results of `te-ops bench --json` to choose from.")
    ] = _RESULTS,
    count: Annotated[int, typer.Option(min=1, help="The number of cases.")] = 20,
) -> None:
    check_destination(json)
    chosen = furthest(source, count)
    report = summary.header(seconds=seconds, page_faults_removed=machine.keep_freed_memory())
    cases = [measure(result, seconds) for result in chosen]
    speedup = geometric_mean(case["speedup"] for case in cases)
    print(f"speedup: geometric mean {speedup:.2f}")
    if json:
        summary.write_json(json, report | {"cases": cases, "summary": {"geometric_mean": speedup}})


if __name__ == "__main__":
    with one_message():
        typer.run(main)
