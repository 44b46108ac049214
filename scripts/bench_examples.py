"""Time the transformer examples, forward and backward, beside eager PyTorch and torch.compile."""

import time
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Any

import torch
import typer

from benchmarks import transformer
from te_ops._bench import figures, machine, summary
from te_ops._bench.display import duration
from te_ops._bench.figures import OURS
from te_ops._bench.op_cases import shape_text
from te_ops._bench.run import check_destination
from te_ops._bench.timing import ROUNDS, interleave
from te_ops._cli.errors import one_message
from te_ops._errors import BadValue, Error
from te_ops._runtime.cpu import threads

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def measure(name: str, dtype: str, model: transformer.Model, rounds: int) -> dict[str, Any]:
    """Check a case's contenders, and time them unless `rounds` is 0."""
    torch.manual_seed(0)
    case = transformer.CASES[name](model, DTYPES[dtype])
    contenders: dict[str, dict[str, Any]] = {
        who: {"error": error, "right": transformer.is_right(who, error, DTYPES[dtype])}
        for who, error in transformer.errors(case).items()
    }
    result = {"op": name, "case": f"{shape_text(case.shape)} {dtype}", "contenders": contenders}
    if not contenders[OURS]["right"]:
        raise Error(f"{name} in {dtype} is off by {contenders[OURS]['error']:.2g} of its size")
    if not rounds:
        return result
    peers = [who for who in contenders if who != OURS]
    start, others = time.monotonic(), machine.others_cpu_seconds()
    timings = interleave(case.steps, rounds, peers)
    load = max(machine.others_cpu_seconds() - others, 0) / (time.monotonic() - start)
    for who, timing in timings.items():
        contenders[who] |= timing.as_json()
    speedup = min(timings[who].median for who in peers) / timings[OURS].median
    return result | {"speedup": speedup, "other_load": load}


def line(result: dict[str, Any]) -> str:
    times = ", ".join(
        f"{who} {duration(entry['seconds'])}"
        + f" (off by {entry['error']:.0%})" * (not entry["right"])
        for who, entry in result["contenders"].items()
    )
    busy = " (busy machine)" * figures.disturbed(result)
    return f"{result['op']} {result['case']}: {times}; {result['speedup']:.2f} times{busy}"


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Default: all cases.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = ROUNDS,
    compile_only: Annotated[bool, typer.Option("--compile-only", help="Fill the caches.")] = False,
    json: Annotated[Path | None, typer.Option(help="Write the results here.")] = None,
) -> None:
    for name in names or ():
        if name not in transformer.CASES:
            raise BadValue(f"expected one of {', '.join(transformer.CASES)}, got {name!r}")
    check_destination(json)
    report = summary.header(rounds=rounds, page_faults_removed=machine.keep_freed_memory())
    torch.set_num_threads(threads.count())
    results = report["cases"] = []
    for name in names or transformer.CASES:
        for dtype in DTYPES:
            results.append(measure(name, dtype, transformer.Model(), 0 if compile_only else rounds))
            print(f"compiled {name} {dtype}" if compile_only else line(results[-1]), flush=True)
    if compile_only:
        return
    if speedups := [r["speedup"] for r in results if r["op"] in transformer.EXAMPLES]:
        mean, least = geometric_mean(speedups), min(speedups)
        report["summary"] = {"geometric_mean": mean, "least": least}
        print(f"the examples: {mean:.2f} times the fastest peer, and at least {least:.2f}")
    if json:
        summary.write_json(json, report)


if __name__ == "__main__":
    with one_message():
        typer.run(main)
