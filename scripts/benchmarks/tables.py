"""The results of one or more runs as Markdown tables."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import geometric_mean
from typing import Any

from te_ops._bench import display, figures, summary
from te_ops._bench.figures import OURS, PLAIN_LOOP, Result
from te_ops._bench.summary import (
    ELEMENTWISE,
    LEAST_SHARE,
    LEAST_SPEEDUP,
    REDUCING,
    ROOFLINE,
    UNBOUND,
)

Report = dict[str, Any]


def _share_of_plain_loop(result: Result) -> float | None:
    if PLAIN_LOOP not in result:
        return None
    plain = figures.roofline_bytes_per_second(result, [PLAIN_LOOP])
    return figures.bytes_per_second(result) / plain


_PLAIN = "share_of_plain_loop"
_SHARES = {ROOFLINE: figures.share_of_roofline, _PLAIN: _share_of_plain_loop}
_TITLES = {
    ROOFLINE: "Share of the roof, past the cache",
    _PLAIN: "Share of the plain loop, past the cache",
    REDUCING: "Times the fastest peer, ops with a reduction",
    ELEMENTWISE: "Times the fastest peer, elementwise ops",
    UNBOUND: "Times the fastest peer, ops with no roof",
}
_OF = ("Of the roof", "Of the plain loop")
_COLUMNS = ("float32", "float16", "bfloat16", "NHWC", "NCHW")


def latest(reports: Sequence[Report]) -> list[Result]:
    """The cases of several runs. One that was run again counts once, with its last result."""
    return list({(c["op"], c["case"]): c for report in reports for c in report["cases"]}.values())


def markdown(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ["| " + " | ".join(map(str, cells)) + " |" for cells in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def render(reports: Sequence[Report], every_case: bool = False) -> str:
    """All the tables. Runs with page faults are set beside those without, if there are both."""
    faulting = [r for r in reports if not r["settings"].get("page_faults_removed", True)]
    headline = [r for r in reports if r not in faulting]
    if not headline:
        headline, faulting = faulting, []
    cases = latest(headline)
    right = list(filter(figures.counts, cases))
    sections = [_overview(headline, cases), _means(right)]
    if faulting:
        sections.append(_allocators(right, list(filter(figures.counts, latest(faulting)))))
    sections += [_by_op(right), _every_case(cases)] if every_case else _shortfalls(right)
    return "\n\n".join(sections)


def _overview(reports: Sequence[Report], cases: Sequence[Result]) -> str:
    runs = Counter((case["op"], case["case"]) for report in reports for case in report["cases"])
    statuses = Counter(entry["status"] for case in cases for entry in case["contenders"].values())
    summarized = summary.summarize(cases)
    return "\n".join(
        [
            f"{len(cases)} cases of {len({case['op'] for case in cases})} ops",
            display.header(reports[0]).partition("\n")[0],
            f"Results: {', '.join(f'{count} {status}' for status, count in statuses.items())}",
            f"Cases measured again, of which the last counts: {sum(n > 1 for n in runs.values())}",
            display.summary(summarized | {"figures": {}}),
        ]
    ).rstrip()


def _values(kind: str, cases: Sequence[Result]) -> list[float]:
    if kind in _SHARES:
        return list(filter(None, (_SHARES[kind](case) for case in cases if case["exceeds_cache"])))
    of_kind = (case for case in cases if summary.speedup_kind(case) == kind)
    return list(filter(None, map(figures.speedup, of_kind)))


def _figure(
    kind: str, cases: Sequence[Result], combine: Callable[[list[float]], float] = geometric_mean
) -> str:
    values = _values(kind, cases)
    return format(combine(values), ".0%" if kind in _SHARES else ".2f") if values else "-"


def _means(cases: Sequence[Result]) -> str:
    # A label names the layout only where the op has one.
    groups = [[c for c in cases if word in c["case"].split()] for word in _COLUMNS]
    rows = (
        [
            title,
            _figure(kind, cases),
            count,
            *(_figure(kind, group) for group in groups),
            _figure(kind, cases, min),
            _short(kind, cases),
        ]
        for kind, title in _TITLES.items()
        if (count := len(_values(kind, cases)))
    )
    heading = ["Geometric mean", "All", "Cases", *_COLUMNS, "Worst case", "Cases short"]
    return markdown(heading, rows)


def _short(kind: str, cases: Sequence[Result]) -> str:
    least, style = (LEAST_SHARE, ".0%") if kind in _SHARES else (LEAST_SPEEDUP, ".2f")
    return f"{sum(value < least for value in _values(kind, cases))} under {least:{style}}"


def _allocators(kept: Sequence[Result], faulting: Sequence[Result]) -> str:
    """A table of the runs with and without page faults, over the cases that both have."""
    keys = [{(case["op"], case["case"]) for case in side} for side in (kept, faulting)]
    sides = [
        [case for case in side if all((case["op"], case["case"]) in these for these in keys)]
        for side in (kept, faulting)
    ]
    rows = (
        [title, count, *(_figure(kind, side) for side in sides), _figure(kind, sides[1], min)]
        for kind, title in _TITLES.items()
        if (count := len(_values(kind, sides[1])))
    )
    heading = ["Geometric mean", "Cases", "Page faults removed", "Default allocator", "Its worst"]
    return markdown(heading, rows)


def _shortfalls(cases: Sequence[Result]) -> Iterator[str]:
    lists = (
        (f"under {LEAST_SPEEDUP} times the fastest peer", figures.speedup, 0, LEAST_SPEEDUP),
        ("lost by less", figures.speedup, LEAST_SPEEDUP, 1),
        (f"under {LEAST_SHARE:.0%} of the roof", summary.share_past_cache, 0, LEAST_SHARE),
    )
    for title, value_of, low, high in lists:
        valued = [(value, case) for case in cases if (value := value_of(case))]
        found = [case for value, case in sorted(valued, key=lambda v: v[0]) if low <= value < high]
        yield f"Cases {title}: {len(found)}"
        if found:
            rows = ([*_name(c), figures.fastest_peer(c) or "-", *_figures([c])] for c in found)
            yield markdown(["Op", "Case", "Fastest peer", "Times it", *_OF], rows)


def _by_op(cases: Sequence[Result]) -> str:
    ops = {case["op"]: [c for c in cases if c["op"] == case["op"]] for case in cases}
    dtypes = _COLUMNS[:3]
    rows = []
    for op, its in ops.items():
        each = (_figures([c for c in its if c.get("dtype") == dtype])[0] for dtype in dtypes)
        speedup, *shares = _figures(its)
        rows.append([f"`{op}`", len(its), speedup, *each, *shares])
    return markdown(["Op", "Cases", "Times the fastest peer", *dtypes, *_OF], rows)


def _every_case(cases: Sequence[Result]) -> str:
    names = list(dict.fromkeys([OURS, *(name for case in cases for name in case["contenders"])]))
    rows = (
        [
            *_name(case),
            *(display.outcome(case["contenders"].get(name)) for name in names),
            *_figures([case] if figures.counts(case) else []),
        ]
        for case in cases
    )
    return markdown(["Op", "Case", *names, "Times the fastest peer", *_OF], rows)


def _name(case: Result) -> list[str]:
    return [f"`{case['op']}`", case["case"] + " (busy machine)" * figures.disturbed(case)]


def _figures(cases: Sequence[Result]) -> list[str]:
    """The speedup and the two shares, of cases of one op."""
    kind = summary.speedup_kind(cases[0]) if cases else REDUCING
    return [_figure(kind, cases), *(_figure(share, cases) for share in _SHARES)]
