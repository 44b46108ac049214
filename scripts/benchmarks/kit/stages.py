"""Check and time te-ops on this machine's GPU. Each stage keeps to the budget, and leaves files."""

import argparse
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.kit import MANIFEST, run
from te_ops._bench import timing
from te_ops._runtime.cpu import host

#: The most telling first. A kit without the compiler has only `kernels`.
STAGES = ("tests", "kernels", "host", "training", "tuning", "sanitizer")
#: Leaves 8 minutes room for unpacking and for ending the workers.
BUDGET_SECONDS = 450

_PYTEST = (sys.executable, "-m", "pytest", "-q", "-p", "xdist", "-p", "no:cacheprovider")
#: A stage that keeps to the budget by itself is given this long to start and to write its report.
_GRACE_SECONDS = 15
_CUDA_TESTS = (
    "tests/cuda",
    "tests/runtime/cuda",
    "tests/schedules/cuda",
    "tests/export/test_cuda.py",
)
_TUNED = ("fused_batch_norm", "--shape", "32x28x28x512", "--layout", "NHWC", "--dtype", "float16")

Command = Sequence[object]


def main(folder: Path, arguments: Sequence[str] | None = None) -> int:
    """Run the stages. Returns 1 if any stage failed, or ran out of time."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Error: terminated"))
    is_whole = bool(json.loads((folder / MANIFEST).read_text())["pieces"])
    options = parse(arguments, STAGES if is_whole else ("kernels",))
    if not is_whole:
        return run.main(folder, options)
    outcomes = {name: _run_stage(name, folder, options) for name in options.stages}
    print("", *(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    return int(any(not outcome.startswith(("passed", "skipped")) for outcome in outcomes.values()))


def parse(arguments: Sequence[str] | None, stages: Sequence[str]) -> argparse.Namespace:
    def positive(text: str) -> int:
        if int(text) < 1:
            raise ValueError(text)
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(stages)} (default: all)")
    add("--json", type=Path, default=Path("te-ops-kit.json"), metavar="FILE", help="the report")
    add("--seconds", type=positive, default=BUDGET_SECONDS, metavar="N", help="a stage's budget")
    add("--jobs", type=positive, metavar="N", help="worker processes (default: what fits)")
    add("--rounds", type=positive, default=timing.ROUNDS, metavar="N", help="turns of each")
    options = parser.parse_args(arguments)
    if options.json.is_dir() or not options.json.absolute().parent.is_dir():
        parser.error(f"--json takes a file in a folder that exists, got {options.json}")
    if unknown := [name for name in options.stages if name not in stages]:
        parser.error(f"this kit's stages are {', '.join(stages)}, got {unknown[0]!r}")
    options.stages, options.json = options.stages or stages, options.json.absolute()
    return options


def _commands(stage: str, folder: Path, options: argparse.Namespace) -> Iterator[Command]:
    python, report = sys.executable, options.json.with_suffix(f".{stage}.json")
    workers = "-n", options.jobs or max(1, host.usable_cpus() * 3 // 4)
    if stage == "tests":
        yield *_PYTEST, *workers, *_CUDA_TESTS, "-k", "not emulated and not machine_code"
        for kind, count in (("cuda", 600), ("cuda-gradients", 200)):
            yield python, "-m", "tests.programs.campaign", kind, count, "--jobs", workers[1]
        yield *_PYTEST, *workers, "-p", "tests.cuda.everywhere", "tests/ops", "tests/autodiff"
    elif stage == "kernels":
        flags = ["--json", options.json, "--seconds", options.seconds, "--rounds", options.rounds]
        yield (
            python,
            "-m",
            "benchmarks.kit.stages",
            folder,
            *flags,
            *["--jobs", options.jobs] * bool(options.jobs),
        )
    elif stage in ("host", "training"):
        flags = ["--rounds", options.rounds, "--json", report]
        budget = ["--seconds", options.seconds] * (stage == "training")
        yield python, f"scripts/bench_gpu_{stage}.py", *flags, *budget
    elif stage == "tuning":
        seconds = min(30, options.seconds // 2)
        yield python, "-m", "te_ops", "tune", *_TUNED, "--target", "cuda", "--seconds", seconds
    else:
        yield python, "-m", "tests.cuda.sanitize"


def _run_stage(stage: str, folder: Path, options: argparse.Namespace) -> str:
    """Run a stage into a log beside the report, print the log's end, and return the outcome."""
    if stage == "sanitizer" and not shutil.which("compute-sanitizer"):
        return "skipped, as compute-sanitizer is not on PATH"
    began, log = time.monotonic(), options.json.with_suffix(f".{stage}.log")
    deadline, outcome = began + options.seconds + _GRACE_SECONDS, "passed"
    print(f"{stage}: running, into {log}", flush=True)
    log.write_bytes(b"")
    for command in _commands(stage, folder, options):
        status = _run(list(map(str, command)), folder, log, deadline)
        print(*log.read_text(errors="replace").splitlines()[-12:], sep="\n", flush=True)
        if status is None:
            outcome = "ran out of time" if outcome == "passed" else "failed, and ran out of time"
            break
        outcome = "failed" if status else outcome
    return f"{outcome} ({time.monotonic() - began:.0f} s)"


def _run(command: Sequence[str], folder: Path, log: Path, deadline: float) -> int | None:
    """The exit status, or None if it was ended at the deadline."""
    with log.open("a") as output:
        print("$", *command, file=output, flush=True)
        process = subprocess.Popen(
            command, cwd=folder, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        return process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        return None
    finally:
        # An interrupt lets it sum up what it has done.
        for ending in (signal.SIGINT, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, ending)
                process.wait(5)


if __name__ == "__main__":
    sys.exit(run.main(Path(sys.argv[1]), parse(sys.argv[2:], ())))
