"""Tune some catalogue cases from nothing, then time each default kernel against the tuned one."""

import os
import tempfile
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Any

import typer

import te_ops
from te_ops._bench import machine, summary
from te_ops._bench.display import duration
from te_ops._bench.op_cases import from_workload
from te_ops._bench.run import check_destination
from te_ops._bench.timing import interleave
from te_ops._cli.errors import one_message
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Workload

#: Each pattern once, on data past the cache and in it. Sizes are (N, H, W, C).
CASES = [
    ("relu_grad", (32, 28, 28, 512), "NHWC", "float16"),
    ("fused_bn_reduce", (32, 28, 28, 512), "NHWC", "float32"),
    ("fused_bn_reduce", (32, 7, 7, 2048), "NCHW", "float16"),
    ("fused_batch_norm", (32, 14, 14, 1024), "NCHW", "float32"),
    ("fused_batch_norm_grad", (32, 14, 14, 1024), "NHWC", "float32"),
    ("fused_relu_grad_bn_update_grad", (16, 57, 57, 24), "NHWC", "float16"),
    ("fake_quant_with_min_max_per_channel", (8, 224, 224, 3), "NHWC", "float32"),
    ("fused_batch_norm", (8, 14, 14, 64), "NHWC", "float32"),
]
_ROUNDS = 21


def measure(name: str, workload: Workload, seconds: float) -> dict[str, Any]:
    op_case = from_workload(RECORDS[name], workload)
    case, default = op_case.make(False), op_case.compile()
    report = te_ops.tune(op_case.op.bind(**case.attributes), *case.inputs, seconds=seconds)
    tuned = op_case.compile()
    # A timing of its own, of whole calls: the tuner's figures are those that picked the winner.
    calls = {"default": lambda: default(*case.inputs), "tuned": lambda: tuned(*case.inputs)}
    before, after = (timing.median for timing in interleave(calls, _ROUNDS).values())
    print(f"{name} {op_case.label}: {duration(before)} -> {duration(after)}", flush=True)
    return {
        "op": name,
        "case": op_case.label,
        "trials": report.trials,
        "dropped": list(report.failures),
        "configuration": report.kernels[0].configuration,
        "default_seconds": before,
        "tuned_seconds": after,
        "speedup": before / after,
    }


def main(
    seconds: Annotated[float, typer.Option(help="The budget for each case.")] = 20,
    json: Annotated[Path | None, typer.Option(help="Write the figures here.")] = None,
) -> None:
    check_destination(json)
    report = summary.header(seconds=seconds, page_faults_removed=machine.keep_freed_memory())
    # The user's own records neither help nor change.
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TE_OPS_TUNING_DIR"] = folder
        cases = [measure(name, Workload(*workload), seconds) for name, *workload in CASES]
    speedup = geometric_mean(case["speedup"] for case in cases)
    print(f"speedup: geometric mean {speedup:.2f}")
    if json:
        summary.write_json(json, report | {"cases": cases, "summary": {"geometric_mean": speedup}})


if __name__ == "__main__":
    with one_message():
        typer.run(main)
