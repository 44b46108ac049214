"""Measure the catalogue's compile time, call overhead, warm start and peak memory."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks import costs
from te_ops import _libraries
from te_ops._bench import machine, peers, summary
from te_ops._bench.display import duration
from te_ops._bench.run import check_destination
from te_ops._cli import lookup
from te_ops._cli.errors import one_message


def spread(title: str, by_op: dict[str, float], show: Callable[[float], str]) -> dict[str, Any]:
    """Print the median and the worst of a figure, and return them with every op's."""
    median, worst = statistics.median(by_op.values()), max(by_op, key=by_op.__getitem__)
    print(f"{title}: median {show(median)}, at most {show(by_op[worst])} ({worst})", flush=True)
    return {"median": median, "most": by_op[worst], "by_op": by_op}


def measure(pattern: str) -> dict[str, Any]:
    records = lookup.matching(pattern)
    usual = {record.name: costs.usual_case(record) for record in records}
    tiny = {record.name: costs.tiny_case(record) for record in records}
    report: dict[str, Any] = {}

    start = time.perf_counter()
    _libraries.import_compiler()
    report["import_tvm_seconds"] = time.perf_counter() - start
    print(f"importing tvm, once in a cold process: {duration(report['import_tvm_seconds'])}")
    seconds = {name: costs.compile_seconds(case) for name, case in usual.items()}
    report["compile_seconds"] = spread("cold compile", seconds, duration)

    seconds = {name: costs.call_seconds(case) for name, case in tiny.items()}
    report["numpy_call_seconds"] = spread("warm call on tiny NumPy arrays", seconds, duration)
    if peers.Eager.installed():
        seconds = {name: costs.call_seconds(case, peers.to_torch) for name, case in tiny.items()}
        report["torch_call_seconds"] = spread("warm call on tiny tensors", seconds, duration)

    report["warm_process_imports_tvm"] = costs.fresh_process_imports_tvm(list(tiny))
    print(f"a warm process imports tvm: {'yes' if report['warm_process_imports_tvm'] else 'no'}")

    # Beside vectors alone, one page of stack would look like a temporary.
    ratios = {r.name: costs.peak_memory_ratio(usual[r.name]) for r in records if peers.covers(r)}
    if ratios:
        title = "peak memory over inputs plus outputs"
        report["peak_memory_ratio"] = spread(title, ratios, "{:.3f}".format)
    return report


def main(
    pattern: Annotated[str, typer.Argument(help="The ops to measure, such as 'fused_*'.")] = "*",
    json: Annotated[Path | None, typer.Option(help="Write every op's figures here.")] = None,
) -> None:
    check_destination(json)
    print(machine.describe()["cpu"])
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ["TE_OPS_CACHE_DIR"] = empty_cache
        report = summary.header(ops=pattern) | measure(pattern)
    if json:
        summary.write_json(json, report)


if __name__ == "__main__":
    with one_message():
        typer.run(main)
