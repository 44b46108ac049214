"""The kit's stage for kernels: checks and times them beside PyTorch, and writes JSON."""

import argparse
import contextlib
import functools
import importlib
import json
import os
import signal
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from benchmarks.kit import MANIFEST
from benchmarks.kit.worker import Entry, Worker, op_case_of
from te_ops._bench import display, summary
from te_ops._bench.figures import LACKS_A_PEER, OURS, Result, counts
from te_ops._bench.peers import GPU_PEERS, Compiled
from te_ops._errors import Error
from te_ops._runtime.cpu import host

#: By these shares of the budget, the first and the last case should have begun. torch.compile
#: sits out of any case that begins behind that schedule.
_FIRST_DUE, _LAST_DUE = 0.15, 0.85
#: What a worker may take of the host's memory, and of the GPU's.
_WORKER_BYTES = 6 << 30


def main(folder: Path, options: argparse.Namespace) -> int:
    """Run the stage. Returns 1 if te-ops was wrong or failed in any case, or if no case was run."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Error: terminated"))
    try:
        run = Run(folder, options)
        try:
            run.measure()
        finally:
            run.finish()
    except (Error, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    verdicts = (v for result in run.results for v in result.get("configurations", {}).values())
    right = all(map(counts, run.results)) and all(v["status"] == "ok" for v in verdicts)
    return 0 if run.results and right else 1


class Run:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self._began, self._folder, self._options = time.monotonic(), folder, options
        manifest = json.loads((folder / MANIFEST).read_text())
        self._cases: list[Entry] = manifest["cases"]
        self._packed_with = manifest["packed_with"]
        self._waiting = deque(self._cases)
        self._workers: list[Worker] = []
        self._without_compile: list[Entry] = []
        self._first_failures: dict[str, dict[str, Any]] = {}
        self._header: dict[str, Any] = {}
        self._table = display.Table([*map(op_case_of, self._cases)], [*GPU_PEERS], grad=False)
        self.results: list[Result] = []

    def measure(self) -> None:
        # Once, for all the workers. If it is missing, the first of them says so. Importing TVM
        # here too would start CUDA, which a forked worker could then not use.
        with contextlib.suppress(ImportError):
            importlib.import_module("torch")
        self._hire()
        for worker, kind, content in self._messages():
            if kind == "spent" and _name(content) not in self._first_failures:
                # A peer may be to blame, so the case gets a second try without them.
                self._first_failures[_name(content)] = content["contenders"][OURS]
                self._waiting.appendleft(next(c for c in self._cases if _name(c) == _name(content)))
            elif kind in ("done", "spent"):
                self._record(content)
            elif kind == "ready" and not self._header:
                self._begin(content)
            if kind in ("ready", "done") and self._waiting:
                self._give(worker)
                continue
            worker.stop()
            self._workers.remove(worker)
            if kind == "spent" and self._waiting:
                self._hire()
            elif kind == "refused" and self._waiting and not self._workers:
                raise Error(content)

    def finish(self) -> None:
        for worker in self._workers:
            worker.stop()
        if not self._header:
            return
        report = self._write()
        lines = [display.summary(report["summary"])]
        for name, figure in report["summary"]["configurations"].items():
            mean, cases, lost = figure["geometric_mean"], figure["cases"], figure["below_one"]
            lines.append(f"{mean:.2f}x the default with {name} ({cases} cases, {lost} slower)")
        for what, names in report["skipped"].items():
            if names:
                lines.append(f"Skipped for lack of time, {what}: {len(names)}, from {names[0]} on")
        lines.append(f"Ran {len(self.results)} of {len(self._cases)} cases: {self._options.json}")
        print("", *filter(None, lines), sep="\n")

    def _record(self, result: Result) -> None:
        if counts(result) and (failure := self._first_failures.get(_name(result))):
            result["contenders"]["a peer"] = failure
        if _name(result) in map(_name, self._without_compile):
            result[LACKS_A_PEER] = True
        self.results.append(result)
        print(self._table.row(result), flush=True)
        self._write()

    def _share_spent(self) -> float:
        return (time.monotonic() - self._began) / self._options.seconds

    def _messages(self) -> Iterator[tuple[Worker, str, Any]]:
        while self._workers and (left := (1 - self._share_spent()) * self._options.seconds) > 0:
            ready = wait([worker.connection for worker in self._workers], timeout=left)
            for worker in [worker for worker in self._workers if worker.connection in ready]:
                yield worker, *worker.receive()
        if not self._header:
            raise Error(f"the budget of {self._options.seconds} s ended before the GPU started")

    def _hire(self) -> None:
        self._workers.append(Worker(self._folder, self._options.rounds))

    def _begin(self, gpu: dict[str, Any]) -> None:
        options = self._options
        jobs = min(options.jobs or _jobs_that_fit(gpu["memory_bytes"]), len(self._cases))
        self._header = summary.header(
            gpu,
            peers=[*GPU_PEERS],
            rounds=options.rounds,
            planned_cases=len(self._cases),
            budget=options.seconds,
            jobs=jobs,
        ) | {"packed_with": self._packed_with}
        print(display.header(self._header), self._table.heading(), sep="\n\n", flush=True)
        self._write()
        for _ in range(jobs - 1):
            self._hire()

    def _give(self, worker: Worker) -> None:
        begun = 1 - len(self._waiting) / len(self._cases)
        entry, peers = self._waiting.popleft(), [*GPU_PEERS]
        if _name(entry) in self._first_failures:
            peers = []
        elif self._share_spent() > _FIRST_DUE + begun * (_LAST_DUE - _FIRST_DUE):
            peers.remove(Compiled.name)
            self._without_compile.append(entry)
        worker.give(entry, peers)

    def _write(self) -> dict[str, Any]:
        """Write the report. A case counts as skipped until it is done, as the run may end early."""
        done = {_name(result) for result in self.results}
        skipped = {
            "cases": [name for name in map(_name, self._cases) if name not in done],
            Compiled.name: [name for name in map(_name, self._without_compile) if name in done],
        }
        configurations = {"configurations": compare_configurations(self.results)}
        summarized = summary.summarize(self.results) | configurations
        report = self._header | {"summary": summarized, "skipped": skipped, "cases": self.results}
        summary.write_json(self._options.json, report)
        return report


def compare_configurations(results: Sequence[Result]) -> dict[str, Any]:
    """How many times faster than the default each configuration is, where its code differs."""

    def gain(name: str, result: Result) -> float | None:
        entry = result.get("configurations", {}).get(name, {})
        if entry.get("status") != "ok" or "seconds" not in entry:
            return None
        return result["contenders"][OURS]["seconds"] / entry["seconds"]

    right = list(filter(counts, results))
    names = sorted({name for result in right for name in result.get("configurations", ())})
    figures = {
        name: summary.summarize_figure(right, functools.partial(gain, name)) for name in names
    }
    return {name: figure for name, figure in figures.items() if figure}


def _name(case: Entry | Result) -> str:
    return f"{case['op']} {case['case']}"


def _jobs_that_fit(gpu_bytes: int) -> int:
    """The number of workers. A quarter of the CPUs stay free, so timed launches do not wait."""
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return max(1, min(host.usable_cpus() * 3 // 4, min(gpu_bytes, host_bytes) // _WORKER_BYTES))
