"""Runs a list of cases, printing and saving each result as it comes."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from te_ops._bench import display, figures, machine, measure, measure_gpu, op_cases, summary
from te_ops._bench.figures import Result
from te_ops._bench.gpu import Gpu
from te_ops._bench.op_cases import OpCase
from te_ops._bench.roofline import Roofline
from te_ops._bench.timing import ROUNDS
from te_ops._errors import BadValue, Error
from te_ops._runtime.cpu import threads

Measure = Callable[[OpCase], Result]


def run(
    cases: Sequence[OpCase],
    kinds: Sequence[Any],
    json: Path | None = None,
    *,
    gpu: Gpu | None = None,
    rounds: int = ROUNDS,
    grad: bool = False,
    check: bool = True,
    page_faults: bool = False,
    compile_only: bool = False,
    **settings: Any,
) -> None:
    """Run the cases beside the peers whose classes are `kinds`. `settings` go into the JSON."""
    check_destination(json)
    names = [kind.name for kind in kinds]
    settings = {"peers": names, "rounds": rounds, "planned_cases": len(cases), **settings}
    if gpu:
        rivals = [kind(gpu.put) for kind in kinds]
        measure_case = functools.partial(measure_gpu.measure, gpu=gpu, rivals=rivals, rounds=rounds)
    else:
        # Before the peers load: their threads must not get allocators of their own.
        settings["page_faults_removed"] = not page_faults and machine.keep_freed_memory()
        rivals = [kind() for kind in kinds]
        settings["thread_pool"] = threads.pool()
        settings["omp_wait_policy"] = os.environ.get("OMP_WAIT_POLICY")
        measure_case = functools.partial(
            measure.measure, roofline=Roofline(), rivals=rivals, rounds=rounds, check=check
        )
    if compile_only:
        results = _compile_all(cases, grad, functools.partial(measure.compile_ahead, rivals=rivals))
    else:
        header = summary.header(gpu.describe() if gpu else None, **settings)
        results = _time_all(cases, grad, measure_case, header, json)
    if bad := sum(not figures.counts(result) for result in results):
        raise Error(f"te-ops was wrong or failed in {bad} of {len(results)} cases")


def check_destination(json: Path | None) -> None:
    if json and (json.is_dir() or not json.absolute().parent.is_dir()):
        raise BadValue(f"--json takes a file in a folder that exists, got {json}")


def _time_all(
    cases: Sequence[OpCase],
    grad: bool,
    measure_case: Measure,
    header: dict[str, Any],
    json: Path | None,
) -> list[Result]:
    table = display.Table(cases, header["settings"]["peers"], grad)
    print(display.header(header), table.heading(), sep="\n\n", flush=True)
    results: list[Result] = []
    try:
        for result in _results(cases, grad, measure_case):
            results.append(result)
            print(table.row(result), flush=True)
            if json:
                report = header | {"summary": summary.summarize(results), "cases": results}
                summary.write_json(json, report)
    finally:
        print(f"\n{display.summary(summary.summarize(results))}".rstrip())
    return results


def _compile_all(cases: Sequence[OpCase], grad: bool, measure_case: Measure) -> list[Result]:
    results = []
    for result in _results(cases, grad, measure_case):
        results.append(result)
        problems = display.summary(summary.summarize([result]))
        print(problems or f"compiled {result['op']} {result['case']}", flush=True)
    return results


def _results(cases: Sequence[OpCase], grad: bool, measure_case: Measure) -> Iterator[Result]:
    # A bar that redrew itself would run a thread beside the timings.
    console = Console()
    hidden = not console.is_terminal
    with Progress(console=console, auto_refresh=False, transient=True, disable=hidden) as bar:
        for case in bar.track(cases, description=""):
            # One op's refusal of a shape or dtype does not end a long run.
            try:
                case = op_cases.gradient_of(case) if grad else case
                result = measure_case(case)
            except Error as error:
                result = measure.failure(case, error)
            yield result
