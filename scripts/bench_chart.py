"""Draw every case of `te-ops bench`'s JSON files: its speedup, and its share of the roofline."""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Any

import matplotlib
import typer
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator, PercentFormatter

from benchmarks import tables
from te_ops._bench import display, figures, summary
from te_ops._bench.figures import Result
from te_ops._cli.errors import one_message
from te_ops._errors import BadValue

GROUPS = {
    summary.REDUCING: "Ops with a reduction",
    summary.ELEMENTWISE: "Elementwise ops",
    summary.UNBOUND: "Ops with no roof",
}
#: A colour, a marker and an offset within the row. They differ without colour vision too.
DTYPES = {
    "float32": ("#0072b2", "o", -0.2),
    "float16": ("#e69f00", "s", 0.0),
    "bfloat16": ("#009e73", "^", 0.2),
}
ROW_INCHES = 0.18


def mean_speedup(cases: Sequence[Result]) -> float:
    return geometric_mean(filter(None, map(figures.speedup, cases)))


def arrange(cases: Sequence[Result]) -> list[tuple[str, list[Result]]]:
    """A row for each op, the fastest first, under a row with no cases that heads its group."""
    rows: list[tuple[str, list[Result]]] = []
    for kind, title in GROUPS.items():
        if group := [case for case in cases if summary.speedup_kind(case) == kind]:
            ops = {case["op"]: [c for c in group if c["op"] == case["op"]] for case in group}
            rows.append((f"{title}: {mean_speedup(group):.2f}× (geometric mean)", []))
            rows += sorted(ops.items(), key=lambda op: -mean_speedup(op[1]))
    return rows


def scatter(axes: Any, rows: list[tuple[str, list[Result]]], value_of: Any, title: str) -> None:
    for dtype, (colour, marker, offset) in DTYPES.items():
        points = [
            (value, y + offset)
            for y, (_, cases) in enumerate(rows)
            for case in cases
            if case.get("dtype") == dtype and (value := value_of(case))
        ]
        if points:
            axes.scatter(*zip(*points, strict=True), 13, colour, marker=marker, lw=0, label=dtype)
    for y, (_, cases) in enumerate(rows):
        if not cases or y % 2:
            axes.axhspan(y - 0.5, y + 0.5, color="0.96" if cases else "0.85", lw=0, zorder=0)
    axes.axvline(1, color="0.2", lw=1, zorder=0.8)
    axes.grid(axis="x", color="0.85", lw=0.6)
    axes.set(title=title, axisbelow=True, ylim=(len(rows) - 0.5, -0.5))
    axes.tick_params(length=0, labeltop=True)
    axes.spines[:].set_visible(False)


def draw(cases: Sequence[Result], caption: str) -> Figure:
    rows = arrange(cases)
    figure = Figure((10, 1.3 + ROW_INCHES * len(rows)), layout="constrained")
    speed, roofline = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    speed.set_xscale("log", base=2)
    scatter(speed, rows, figures.speedup, "Times the fastest peer")
    speed.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    speed.xaxis.set_minor_locator(NullLocator())
    speed.set_yticks(range(len(rows)), [name for name, _ in rows])
    for label, (_, its) in zip(speed.get_yticklabels(), rows, strict=True):
        label.set_fontweight("normal" if its else "bold")
    scatter(roofline, rows, summary.share_past_cache, "Share of the roof, past the cache")
    roofline.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    roofline.set_xlim(left=0)
    legend = speed.get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False, title=caption)
    return figure


def main(
    files: list[Path],
    out: Annotated[Path, typer.Option(help="The chart: .svg or .png.")],
) -> None:
    reports = [summary.read_json(file) for file in files]
    if len({report["settings"].get("page_faults_removed") for report in reports}) > 1:
        raise BadValue(
            "expected runs with one allocator, got some with page faults and some without"
        )
    cases = [c for c in tables.latest(reports) if figures.counts(c) and figures.speedup(c)]
    if not cases:
        raise BadValue("expected results with peers, got none")
    machine = display.header(reports[0]).partition("\n")[0]
    # Text stays text, and the same results give the same file.
    style = {"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "te-ops"}
    with matplotlib.rc_context(style):
        figure = draw(cases, f"One mark for each of {len(cases)} cases. {machine}")
        figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    with one_message():
        typer.run(main)
