"""Time kernels with run-time extents beside fixed ones, as more and more axes vary."""

from pathlib import Path
from statistics import geometric_mean
from typing import Annotated

import typer

from benchmarks import extents, tables
from te_ops._bench import display, machine, op_cases, sampling, summary
from te_ops._bench.figures import Result
from te_ops._bench.run import check_destination
from te_ops._bench.timing import ROUNDS
from te_ops._cli.errors import one_message
from te_ops._errors import BadValue
from te_ops.ops._core.record import RECORDS

TRANSFORMER = "transformer"
WORST = 10


def main(
    ops: Annotated[
        list[str] | None, typer.Argument(help=f"The catalogue's ops, or {TRANSFORMER}.")
    ] = None,
    sample: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Take N cases of each catalogue op.")
    ] = None,
    named: Annotated[
        bool, typer.Option("--named", help="Name the extents in Specs, rather than call the op.")
    ] = False,
    rounds: Annotated[int, typer.Option(min=1)] = ROUNDS,
    json: Annotated[Path | None, typer.Option(help="Write the results here.")] = None,
) -> None:
    check_destination(json)
    subjects = _choose(ops or [*RECORDS, TRANSFORMER], sample)
    kept = machine.keep_freed_memory()
    report = summary.header(rounds=rounds, sample=sample, named=named, page_faults_removed=kept)
    cases = report["cases"] = []
    for subject in subjects:
        cases.append(extents.compare(subject, rounds, named=named))
        print(*_row(cases[-1]), sep="  ", flush=True)
        if json:
            summary.write_json(json, report)
    groups = {
        "Catalogue": [case for case in cases if case["op"] in RECORDS],
        "Transformer": [case for case in cases if case["op"] not in RECORDS],
    }
    means = [[title, len(group), *_means(group)] for title, group in groups.items() if group]
    worst = sorted(cases, key=lambda case: -max(case["ratios"].values()))[:WORST]
    print("\nTimes as long as the fixed kernel, by the axes that vary\n")
    print(tables.markdown(["Geometric mean", "Cases", *extents.VARYING], means), end="\n\n")
    print(tables.markdown(["Worst", "Case", "Fixed", *extents.VARYING], map(_row, worst)))


def _choose(names: list[str], sample: int | None) -> list[extents.Subject]:
    if unknown := [name for name in names if name not in (*RECORDS, TRANSFORMER)]:
        raise BadValue(f"the catalogue has no op {unknown[0]!r}")
    records = [RECORDS[name] for name in names if name in RECORDS]
    groups = [[op_cases.from_workload(r, w) for w in r.workloads] for r in records]
    cases = sampling.balanced_sample(groups, sample or max(map(len, groups), default=0))
    return [
        *map(extents.from_catalogue, cases),
        *(extents.transformer() if TRANSFORMER in names else ()),
    ]


def _means(cases: list[Result]) -> list[str]:
    return [f"{geometric_mean(c['ratios'][name] for c in cases):.2f}" for name in extents.VARYING]


def _row(case: Result) -> list[str]:
    time = display.duration(case[extents.FIXED]["seconds"])
    return [f"`{case['op']}`", case["case"], time, *(f"{r:.2f}" for r in case["ratios"].values())]


if __name__ == "__main__":
    with one_message():
        typer.run(main)
