"""Time a few ops of each pattern at ten times the size, and on one thread against all."""

from pathlib import Path
from typing import Annotated

import typer

from benchmarks import scaling, tables
from te_ops._bench import display, machine, op_cases, summary
from te_ops._bench.run import check_destination
from te_ops._bench.timing import ROUNDS
from te_ops._cli import parsing
from te_ops._cli.errors import one_message
from te_ops.ops._core.record import RECORDS
from te_ops.ops._core.samples import Workload

CASES = (
    ("Elementwise", "relu_grad", "NHWC", "float32"),
    ("Elementwise", "fused_bn_follow_relu", "NCHW", "bfloat16"),
    ("Reduction", "fused_bn_reduce", "NHWC", "float32"),
    ("Reduction", "fused_bn_update_grad", "NCHW", "float16"),
    ("Reduction", "reduction_layer", "NHWC", "float32"),
    ("Both in one pass", "batch_norm_fold2_grad", "NHWC", "float32"),
    ("Two passes", "fused_batch_norm", "NHWC", "float32"),
    ("Two passes", "fused_batch_norm", "NCHW", "float32"),
    ("Two passes", "fused_batch_norm_grad", "NCHW", "bfloat16"),
    ("Two passes", "fake_quant_with_min_max", "NHWC", "float32"),
)


def main(
    shape: Annotated[str, typer.Option(help="NxHxWxC, the smaller size.")] = "32x56x56x256",
    rounds: Annotated[int, typer.Option(min=1)] = ROUNDS,
    json: Annotated[Path | None, typer.Option(help="Write the results here.")] = None,
) -> None:
    check_destination(json)
    size = op_cases.size_of(parsing.shape(shape), "NHWC")
    report = summary.header(rounds=rounds, page_faults_removed=machine.keep_freed_memory())
    rooflines, rows, report["cases"] = scaling.rooflines(), [], []
    for pattern, name, layout, dtype in CASES:
        case = scaling.scale(RECORDS[name], Workload(size, layout, dtype), rooflines, rounds)
        report["cases"].append(case)
        ratios = (f"{case[key]:.2f}" for key in ("growth", "thread_gain", "roof_thread_gain"))
        time = display.duration(case["base"]["seconds"])
        rows.append([pattern, f"`{name}`", case["case"], time, *ratios])
    gain = f"Gain from 1 to {report['machine']['threads']} threads"
    growth = f"Times as long with {scaling.GROWTH} times the batch"
    print(tables.markdown(["Pattern", "Op", "Case", "Time", growth, gain, "The roof's"], rows))
    if json:
        summary.write_json(json, report)


if __name__ == "__main__":
    with one_message():
        typer.run(main)
