"""The benchmark's figures over many cases, and the file that holds them."""

import functools
import json
import math
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from te_ops._bench import machine
from te_ops._bench.figures import OURS, Result, counts, disturbed, share_of_roofline, speedup
from te_ops._errors import BadValue
from te_ops._runtime import files

FORMAT = 1
#: A case falls short below this share of the roofline, or this speed beside its fastest peer.
LEAST_SHARE, LEAST_SPEEDUP = 0.7, 0.95
_WORST_SHOWN = 5

ROOFLINE = "share_of_roof"
REDUCING = "speedup_with_reduction"
ELEMENTWISE = "speedup_elementwise"
UNBOUND = "speedup_without_roof"


def speedup_kind(result: Result) -> str:
    if not result["bandwidth_bound"]:
        return UNBOUND
    return REDUCING if result.get("reduces") else ELEMENTWISE


def share_past_cache(result: Result) -> float | None:
    return share_of_roofline(result) if result["exceeds_cache"] else None


def is_lost(result: Result) -> bool:
    """Whether a case has no figure, a figure that falls short, or one taken on a busy machine."""
    if not counts(result) or disturbed(result):
        return True
    return (speedup(result) or 1) < LEAST_SPEEDUP or (share_past_cache(result) or 1) < LEAST_SHARE


def summarize(results: Sequence[Result]) -> dict[str, Any]:
    """Geometric means with their worst cases, and every contender that was wrong or failed."""
    right = list(filter(counts, results))
    figures = {ROOFLINE: summarize_figure(right, share_past_cache)}
    for kind in (REDUCING, ELEMENTWISE, UNBOUND):
        figures[kind] = summarize_figure([r for r in right if speedup_kind(r) == kind], speedup)
    return {
        "figures": {kind: figure for kind, figure in figures.items() if figure},
        "disturbed": sum(map(disturbed, results)),
        "problems": [
            {"op": r["op"], "case": r["case"], "contender": name}
            | {"status": entry["status"], "detail": entry["detail"]}
            for r in results
            for name, entry in (r["contenders"] | r.get("configurations", {})).items()
            if entry["status"] in ("wrong", "failed")
        ],
    }


def summarize_figure(
    results: Sequence[Result], value_of: Callable[[Result], float | None]
) -> dict[str, Any] | None:
    """One figure's geometric mean and worst cases, or None if no result has it."""
    ranked = sorted((value, r["op"], r["case"]) for r in results if (value := value_of(r)))
    if not ranked:
        return None
    return {
        "geometric_mean": geometric_mean(value for value, _, _ in ranked),
        "cases": len(ranked),
        "below_one": sum(value < 1 for value, _, _ in ranked),
        "worst": [{"op": op, "case": case, "value": v} for v, op, case in ranked[:_WORST_SHOWN]],
    }


def header(gpu: dict[str, Any] | None = None, **settings: Any) -> dict[str, Any]:
    """The report's header: the date, machine, versions and settings."""
    return {
        "format": FORMAT,
        **({"emulated": gpu["emulated"]} if gpu else {}),
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "machine": machine.describe() | (gpu or {}),
        "versions": machine.versions(),
        "settings": settings,
    }


def write_json(path: Path, report: dict[str, Any]) -> None:
    """Replace the file in one step, so that an interrupted run leaves a whole one."""
    with files.saving(path) as file:
        file.write(_as_text(_rounded(report)).encode())


def _as_text(report: dict[str, Any]) -> str:
    """JSON with a line for each field, and for each case."""
    compact = functools.partial(json.dumps, separators=(",", ":"), default=str)

    def field(name: str, value: Any) -> str:
        if name == "cases":
            return '"cases":[\n' + ",\n".join(map(compact, value)) + "\n]"
        return f"{compact(name)}:{compact(value)}"

    return "{\n" + ",\n".join(field(*item) for item in report.items()) + "\n}\n"


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that `te-ops bench` wrote."""
    try:
        report = json.loads(path.read_text())
        if report["format"] == FORMAT and all(OURS in c["contenders"] for c in report["cases"]):
            return report
    except OSError as error:
        raise BadValue(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, LookupError, TypeError):
        pass
    raise BadValue(f"expected the results of `te-ops bench --json`, got {path}")


def _rounded(value: Any) -> Any:
    """Round floats to four digits, which is more than the timings repeat."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.4g}") if math.isfinite(value) else None
    return value
