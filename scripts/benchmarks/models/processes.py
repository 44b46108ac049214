"""The processes of one case, in an order that compiles nothing twice.

Importing transformers and preparing a model take longer than most measurements. So a new
interpreter does that once, and forks for each measurement, having compiled nothing.
"""

import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from benchmarks.models import alone
from benchmarks.models.step import EAGER, INDUCTOR, OURS, Step
from benchmarks.models.zoo import Case

STEPS, MEMORY, COLD, WARM, PROFILE = "steps", "memory", "cold", "warm", "profile"
_CACHE_VARIABLES = {INDUCTOR: "TORCHINDUCTOR_CACHE_DIR", OURS: "TE_OPS_CACHE_DIR"}
_PROFILED_STEPS, _PROFILE_ROWS = 3, 60


@dataclass(frozen=True)
class Job:
    case: Case
    compilers: Sequence[str]
    figures: Sequence[str]
    rounds: int
    caches: Mapping[str, Path]  # In the case's own process, only those that an earlier run filled.


def run(job: Job) -> dict[str, Any]:
    """Each contender's figures, and the error that cut the case short if there was one."""
    with tempfile.TemporaryDirectory() as folder:
        folders = {
            name: (job.caches.get(name, Path(folder, name)) / str(job.case)).absolute()
            for name in _CACHE_VARIABLES
        }
        caches = {_CACHE_VARIABLES[name]: str(path) for name, path in folders.items()}
        job = replace(job, caches={name: path for name, path in folders.items() if path.exists()})
        exchange = Path(folder, "job")
        exchange.write_bytes(pickle.dumps(job))
        code = f"import {__name__} as m; m.serve({str(exchange)!r})"
        environment = os.environ | caches | {"PYTHONPATH": os.pathsep.join(sys.path)}
        status = subprocess.run([sys.executable, "-c", code], env=environment).returncode
        if status:
            return {"contenders": {}, "error": f"its process ended with status {status}"}
        return dict(pickle.loads(exchange.read_bytes()))


def serve(exchange: str) -> None:
    job = pickle.loads(Path(exchange).read_bytes())
    result: dict[str, Any] = {"contenders": {name: {} for name in (EAGER, *job.compilers)}}
    try:
        _measure(job, result["contenders"])
    except ChildProcessError as error:
        result["error"] = str(error)
    Path(exchange).write_bytes(pickle.dumps(result))


def _measure(job: Job, results: dict[str, dict[str, Any]]) -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # OpenMP's threads would not survive a fork.
    model, batch = job.case.build()
    # Observers by channel resize their buffers in the first call, which Inductor cannot do.
    if job.case.qat:
        with torch.no_grad():
            model(*batch)

    def start(contender: str, memory: bool = False) -> dict[str, Any]:
        return dict(_forked(threads, alone.measure, contender, model, batch, memory))

    def in_turns() -> Any:
        from benchmarks.models import side_by_side

        return side_by_side.measure(job.case, model, batch, [EAGER, *job.compilers], job.rounds)

    for name in job.compilers:
        if PROFILE in job.figures:
            _forked(threads, _print_profile, job.case, name, model, batch)
        elif COLD in job.figures and name not in job.caches:
            results[name][COLD] = start(name)["start"]
        elif STEPS not in job.figures:
            start(name)  # fills the cache
    if STEPS in job.figures:
        for name, figures in _forked(threads, in_turns).items():
            results.setdefault(name, {}).update(figures)
    if WARM in job.figures or MEMORY in job.figures:
        for name in (EAGER, *job.compilers):
            figures = start(name, MEMORY in job.figures)
            results[name] |= {WARM: figures.pop("start")} | figures


def _print_profile(case: Case, contender: str, model: Any, batch: Any) -> None:
    from te_ops._bench import machine

    machine.keep_freed_memory()
    step = Step(contender, model, batch)
    step(), step()
    profile, seconds = step.profile(_PROFILED_STEPS)
    table = profile.key_averages().table(
        sort_by="self_cpu_time_total", row_limit=_PROFILE_ROWS, max_name_column_width=80
    )
    print(f"\n{case}, {contender}: {_PROFILED_STEPS} steps in {seconds:.3f} s\n{table}", flush=True)


def _forked(threads: int, work: Callable[..., Any], *arguments: Any) -> Any:
    """The result of a call in a copy of this process."""
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def call() -> None:
        torch.set_num_threads(threads)
        sender.send(work(*arguments))

    process = multiprocessing.get_context("fork").Process(target=call)
    process.start()
    process.join()  # Results are small enough to wait in the pipe.
    if process.exitcode:
        raise ChildProcessError(f"a measurement ended with status {process.exitcode}")
    return receiver.recv()
