"""A run's results as Markdown tables: the summary, and then each kind of figure."""

from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

from benchmarks.models.side_by_side import EAGER_FLOAT
from benchmarks.models.step import EAGER, INDUCTOR, OURS
from benchmarks.tables import markdown

Result = dict[str, Any]
#: One number from a case's contenders. It raises KeyError if the run did not measure it.
Figure = Callable[[dict[str, Any]], float]


def figure(contender: str, *path: str) -> Figure:
    def look_up(value: Any) -> float:
        for key in (contender, *path):
            value = value[key]
        return float(value)

    return look_up


def over(top: Figure, bottom: Figure) -> Figure:
    return lambda contenders: top(contenders) / bottom(contenders)


def least(*figures: Figure) -> Figure:
    return lambda contenders: min(each(contenders) for each in figures)


def ours_over_inductors(*path: str) -> Figure:
    return over(figure(OURS, *path), figure(INDUCTOR, *path))


def bound(contenders: dict[str, Any]) -> float:
    """The step of a contender that took no time outside products, convolutions and attention."""
    others = (each["inside_seconds"] for each in contenders.values() if "inside_seconds" in each)
    return float(min(contenders[EAGER]["inside_seconds"], *others))


class Ratio(NamedTuple):
    title: str
    figure: Figure
    worst: Callable[..., Any]  # min or max
    qat: bool | None = None  # the cases that it is over, or None for all


def _step_ratios(key: str, note: str) -> Iterator[Ratio]:
    eager, inductor, ours, eager_float = (
        figure(name, key, "seconds") for name in (EAGER, INDUCTOR, OURS, EAGER_FLOAT)
    )
    yield Ratio(f"Float step, times as fast as Inductor's{note}", over(inductor, ours), min, False)
    yield Ratio(f"QAT step, times as fast as Inductor's{note}", over(inductor, ours), min, True)
    better = over(least(eager, inductor), ours)
    yield Ratio(f"Step, times as fast as the better of eager and Inductor{note}", better, min)
    yield Ratio(f"QAT step over the eager float step{note}", over(ours, eager_float), max, True)


RATIOS = (
    Ratio("Time outside, over Inductor's", ours_over_inductors("outside_seconds"), max),
    *_step_ratios("step", ""),
    Ratio("Step over the bound", over(figure(OURS, "step", "seconds"), bound), max),
    Ratio("Peak memory, over Inductor's", ours_over_inductors("memory", "peak_bytes"), max),
    Ratio("Cold first step, over Inductor's", ours_over_inductors("cold", "seconds"), max),
    Ratio("The same in CPU time", ours_over_inductors("cold", "cpu_seconds"), max),
    Ratio("Warm first step, over Inductor's", ours_over_inductors("warm", "seconds"), max),
    *_step_ratios("step_with_page_faults", ", default allocator"),
)


def values(of: Figure, cases: Sequence[Result]) -> dict[str, float]:
    """A figure by case, for those that have it."""
    found = {}
    for case in cases:
        try:
            found[case["case"]] = of(case["contenders"])
        except KeyError:
            continue
    return found


def summary_rows(cases: Sequence[Result]) -> Iterator[list[str]]:
    for ratio in RATIOS:
        if found := values(ratio.figure, [c for c in cases if ratio.qat in (None, c["qat"])]):
            mean, worst = geometric_mean(found.values()), ratio.worst(found, key=found.get)
            yield [ratio.title, f"{mean:.2f}", f"{found[worst]:.2f} ({worst})", str(len(found))]


class Column(NamedTuple):
    title: str
    figure: Figure
    scale: float = 1.0
    style: str = ".2f"


def _tables(names: Sequence[str]) -> dict[str, list[Column]]:
    def each(*path: str, scale: float = 1.0, style: str = ".0f", note: str = "") -> list[Column]:
        return [Column(name + note, figure(name, *path), scale, style) for name in names]

    def compared(*path: str, **format: Any) -> list[Column]:
        ratio = Column(f"{OURS} / {INDUCTOR}", ours_over_inductors(*path))
        return [*each(*path, **format), ratio]

    def steps(key: str) -> list[Column]:
        ratio = over(figure(OURS, key, "seconds"), figure(EAGER_FLOAT, key, "seconds"))
        return [*compared(key, "seconds", scale=1e3), Column(f"{OURS} / {EAGER_FLOAT}", ratio)]

    def start(key: str) -> list[Column]:
        cpu = compared(key, "cpu_seconds", style=".1f", note=", CPU")
        return [*compared(key, "seconds", style=".1f"), *cpu]

    return {
        "Step, ms, page faults removed": [Column("Bound", bound, 1e3, ".0f"), *steps("step")],
        "Step, ms, default allocator": steps("step_with_page_faults"),
        "Outside products, convolutions and attention, ms": compared(
            "outside_seconds", scale=1e3, style=".1f"
        ),
        "Peak memory of a step, MiB": compared("memory", "peak_bytes", scale=2**-20),
        "Cold first step, s": start("cold"),
        "Warm first step, s": start("warm"),
        "Relative gap from eager (its own is from dropout)": [
            *each("loss_gap", style=".1e", note=", loss"),
            *each("gradient_gap", style=".1e", note=", gradient"),
        ],
    }


def _table(title: str, columns: Sequence[Column], cases: Sequence[Result]) -> str:
    filled = [(column, found) for column in columns if (found := values(column.figure, cases))]
    rows = (
        [name, *(format(v[name] * c.scale, c.style) if name in v else "-" for c, v in filled)]
        for name in (case["case"] for case in cases)
    )
    return markdown([title, *(column.title for column, _ in filled)], rows) if filled else ""


def _remarks(case: Result) -> Iterator[str]:
    if "error" in case:
        yield f"{case['case']} failed: {case['error']}."
    for name, figures in case["contenders"].items():
        if figures.get("graphs", 0) > 1 or figures.get("graph_breaks"):
            yield f"{case['case']} is not one whole graph under {name}: it has {figures['graphs']}."


def render(cases: Sequence[Result]) -> str:
    names = list(dict.fromkeys(name for case in cases for name in case["contenders"]))
    sections = [_table(title, columns, cases) for title, columns in _tables(names).items()]
    if rows := list(summary_rows(cases)):
        sections.append(markdown([OURS, "Geometric mean", "Worst case", "Cases"], rows))
    sections += [remark for case in cases for remark in _remarks(case)]
    return "\n\n".join(filter(None, sections))
