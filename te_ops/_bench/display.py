"""The benchmark as text."""

from collections.abc import Sequence
from typing import Any

from te_ops._bench import figures
from te_ops._bench.figures import OURS, Result
from te_ops._bench.op_cases import OpCase
from te_ops._bench.summary import ELEMENTWISE, REDUCING, ROOFLINE, UNBOUND

NOT_TIMED = "The device is emulated: results are checked, and nothing is timed."

_BRACKETS = "(Bracketed shares: the data fits in the cache.)"
_COLUMN = 10
_TITLES = {
    ROOFLINE: "of the roof, past the cache",
    REDUCING: "the fastest peer, ops with a reduction",
    ELEMENTWISE: "the fastest peer, elementwise ops",
    UNBOUND: "the fastest peer, ops with no roof",
}


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} us"


def megabytes(count: int) -> str:
    if count < 1e5:
        return f"{count / 1e3:.1f} kB"
    return f"{count / 1e6:.1f} MB"


def gigabytes(bytes_per_second: float) -> str:
    return f"{bytes_per_second / 1e9:.1f} GB/s"


def header(report: dict[str, Any]) -> str:
    machine, settings = report["machine"], report["settings"]
    if "gpu" in machine:
        rounds = f"Rounds: {settings['rounds']}. The roof is a device-to-device copy. {_BRACKETS}"
        return f"{gpu(machine)}\n{NOT_TIMED if machine['emulated'] else rounds}"
    faults = "removed" if settings["page_faults_removed"] else "included"
    return (
        f"{machine['cpu']}, {megabytes(machine['cache_bytes'])} of cache, "
        f"threads: {machine['threads']}\n"
        f"Rounds: {settings['rounds']}. Page faults: {faults}. {_BRACKETS}"
    )


def gpu(machine: dict[str, Any]) -> str:
    cache = megabytes(machine["cache_bytes"])
    return f"{machine['gpu']} ({machine['architecture']}), {cache} of L2, {machine['compiler']}"


class Table:
    """A table that is printed a row at a time, as the results come."""

    def __init__(self, cases: Sequence[OpCase], peers: Sequence[str], grad: bool) -> None:
        self._peers = peers
        self._op_width = max(len(case.name) for case in cases) + grad * len("vjp()")
        self._case_width = max(len(case.label) for case in cases)

    def heading(self) -> str:
        versus = [*self._peers, "speedup"] if self._peers else []
        return self._line("op", "case", [OURS, "GB/s", "of roof", *versus])

    def row(self, result: Result) -> str:
        contenders = result["contenders"]
        cells = [outcome(contenders[OURS])]
        if figures.counts(result):
            cells += _bandwidth(result)
            cells += [outcome(contenders.get(peer)) for peer in self._peers]
            if ratio := figures.speedup(result):
                cells.append(f"{ratio:.2f}x")
        return self._line(result["op"], result["case"], cells) + " *" * figures.disturbed(result)

    def _line(self, op: str, case: str, cells: Sequence[str]) -> str:
        columns = "".join(cell.rjust(_COLUMN) for cell in cells)
        return f"{op:<{self._op_width}}  {case:<{self._case_width}}{columns}"


def outcome(contender: dict[str, Any] | None) -> str:
    if contender is None:
        return "-"
    if "detail" in contender:
        return contender["status"].upper()
    return duration(contender["seconds"]) if "seconds" in contender else contender["status"]


def _bandwidth(result: Result) -> list[str]:
    share = figures.share_of_roofline(result)
    if share is None:
        return ["-", "-"]
    speed = f"{figures.bytes_per_second(result) / 1e9:.1f}"
    return [speed, f"{share:.0%}" if result["exceeds_cache"] else f"({share:.0%})"]


def summary(summarized: dict[str, Any]) -> str:
    lines = []
    for kind, figure in summarized["figures"].items():
        show = "{:.0%}".format if kind == ROOFLINE else "{:.2f}x".format
        lost = "" if kind == ROOFLINE else f", {figure['below_one']} lost"
        mean, title = show(figure["geometric_mean"]), _TITLES[kind]
        lines.append(f"{mean} {title} (geometric mean of {figure['cases']}{lost}). The worst:")
        lines += [f"  {show(w['value']):>7}  {w['op']} {w['case']}" for w in figure["worst"]]
    lines += [
        "{status}: {contender} on {op} {case}: {detail}".format(**problem)
        for problem in summarized["problems"]
    ]
    if count := summarized["disturbed"]:
        lines.append(f"Cases timed while other processes were busy (*): {count}")
    return "\n".join(lines)
