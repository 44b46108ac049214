"""Time the gradient derived from a plain TOPI batch norm against the catalogue's two ops."""

from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Any

import typer

import te_ops
from te_ops._bench import machine, summary
from te_ops._bench.accuracy import relative_error
from te_ops._bench.display import duration
from te_ops._bench.op_cases import count_passes, shape_text
from te_ops._bench.run import check_destination
from te_ops._bench.timing import ROUNDS, interleave
from te_ops._cli import lookup, parsing
from te_ops._cli.errors import one_message
from te_ops.ops._core.samples import BENCHMARK_SIZES, Draw, Workload, workloads

EXAMPLE = Path(__file__).parents[1] / "examples" / "batch_norm.py"
#: How far the two gradients may be apart, relative to their size.
AGREEMENT = 1e-4


def passes(op: te_ops.Op, *inputs: Any) -> int:
    return count_passes(op.compile(*inputs))


def compare(plain: te_ops.Op, workload: Workload, rounds: int) -> dict[str, Any]:
    draw, layout = Draw(workload), workload.layout
    x, dy, gamma, beta = draw.tensor(), draw.tensor(), draw.vector(), draw.vector()
    gradient = te_ops.vjp(plain).bind(layout=layout)
    forward = te_ops.ops.batch_norm.bind(layout=layout, is_training=True)
    backward = te_ops.ops.batch_norm_grad.bind(layout=layout, is_training=True)
    running = draw.vector(), draw.vector()

    def catalogue() -> Any:
        saved = forward(x, gamma, beta, *running)
        return backward(dy, x, gamma, saved.batch_mean, saved.batch_variance)

    calls: dict[str, Callable[[], Any]] = {
        "derived": lambda: gradient(x, gamma, beta, dy),
        "catalogue": catalogue,
    }
    error = max(map(relative_error, calls["derived"](), catalogue()))
    if error > AGREEMENT:
        raise te_ops.Error(f"the two gradients differ by {error:.2g} of their size on {workload}")
    counts = {
        "derived": passes(gradient, x, gamma, beta, dy),
        "catalogue": passes(forward, x, gamma, beta, *running)
        + passes(backward, dy, x, gamma, *running),
    }
    timings = interleave(calls, rounds)
    return {
        "case": f"{shape_text(workload.shape)} {layout} {workload.dtype}",
        "ratio": timings["derived"].median / timings["catalogue"].median,
        **{name: {"passes": counts[name], **timings[name].as_json()} for name in calls},
    }


def main(
    shape: Annotated[str | None, typer.Option(help="NxHxWxC. Default: the benchmark's.")] = None,
    rounds: Annotated[int, typer.Option(min=1)] = ROUNDS,
    json: Annotated[Path | None, typer.Option(help="Write the results here.")] = None,
) -> None:
    (plain,) = lookup.find(f"{EXAMPLE}:batch_norm")
    sizes = (parsing.shape(shape),) if shape else BENCHMARK_SIZES
    if len(sizes[0]) != 4:
        raise te_ops.Error(f"--shape takes four sizes, got {shape!r}")
    check_destination(json)
    report = summary.header(rounds=rounds, page_faults_removed=machine.keep_freed_memory())
    cases = report["cases"] = []
    # The example computes in the dtype of x, as plain TOPI does, so float16 is another op.
    for workload in workloads(sizes, dtypes=("float32",)):
        cases.append(case := compare(plain, workload, rounds))
        sides = (
            f"{name} {duration(case[name]['seconds'])} in {case[name]['passes']} passes"
            for name in ("derived", "catalogue")
        )
        print(f"{case['case']}: {', '.join(sides)}, ratio {case['ratio']:.2f}", flush=True)
    ratios = [case["ratio"] for case in cases]
    report["summary"] = {"geometric_mean": geometric_mean(ratios), "most": max(ratios)}
    print(
        "ratio: geometric mean {geometric_mean:.2f}, at most {most:.2f}".format(**report["summary"])
    )
    if json:
        summary.write_json(json, report)


if __name__ == "__main__":
    with one_message():
        typer.run(main)
