"""Training steps on a GPU. Each contender has a process, so that all compile side by side."""

import contextlib
import copy
import multiprocessing
import os
import time
import warnings
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from benchmarks.training import compare
from benchmarks.training.compare import FLOAT, OUR_FLOAT, OUR_QAT, PT2E, QAT, Case
from benchmarks.training.step import Step, random_batch
from te_ops._bench.gpu import Gpu
from te_ops._bench.timing import quartiles, rotations
from te_ops._runtime.cpu.host import usable_cpus

COMPILED_FLOAT = "float_compiled"
CONTENDERS = (FLOAT, OUR_FLOAT, COMPILED_FLOAT, QAT, OUR_QAT, PT2E)
#: The time of the first over that of the second.
_RATIOS = {
    "float_speedup": (FLOAT, OUR_FLOAT),
    "float_speedup_over_inductor": (COMPILED_FLOAT, OUR_FLOAT),
    "qat_speedup_over_stock": (QAT, OUR_QAT),
    "qat_speedup_over_pt2e": (PT2E, OUR_QAT),
}
_STEPS_IN_A_TURN = 3

#: In a contender's process, its own.
_step: Step


def measure(cases: Sequence[Case], contenders: Sequence[str], rounds: int) -> list[dict[str, Any]]:
    """Each contender's figures. Once all are ready, they are timed one at a time."""
    # Each compiled contender has its share of the CPUs for Triton.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(max(1, usable_cpus() // (3 * len(cases))))
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = [
            {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in contenders}
            for _ in cases
        ]
        starts = [
            {name: process.submit(_start, case, name) for name, process in group.items()}
            for case, group in zip(cases, processes, strict=True)
        ]
        failures = [{name: f.exception() for name, f in group.items()} for group in starts]
        return [_time(*pair, rounds) for pair in zip(processes, failures, strict=True)]


def _time(processes: dict[str, Any], failures: dict[str, Any], rounds: int) -> dict[str, Any]:
    turns: dict[str, list[float]] = {name: [] for name in processes if not failures[name]}
    for name in rotations(list(turns), rounds):
        turns[name].append(processes[name].submit(_take_turn).result())
    results: dict[str, Any] = {n: {"failed": repr(e)[:500]} for n, e in failures.items() if e}
    for name, taken in turns.items():
        losses = processes[name].submit(_losses).result()
        compare.check_trains(name, losses)
        results[name] = {"losses": losses} | (quartiles(taken) if all(taken) else {})
    seconds = {name: result["seconds"] for name, result in results.items() if "seconds" in result}
    ratios = {
        name: seconds[theirs] / seconds[ours]
        for name, (theirs, ours) in _RATIOS.items()
        if seconds.keys() >= {theirs, ours}
    }
    return {"ratios": ratios, "contenders": results}


def _start(case: Case, contender: str) -> None:
    global _step
    warnings.simplefilter("ignore")  # PyTorch's eager quantisation is deprecated.
    torch.manual_seed(0)
    network = case.network().to(memory_format=getattr(torch, case.memory_format)).cuda()
    images, labels = (x.cuda() for x in random_batch(case.batch, case.size, case.memory_format))
    if contender == COMPILED_FLOAT:
        model = torch.compile(copy.deepcopy(network), dynamic=False)
    else:
        model = case.model(contender, network, images)
    _step = Step(model, images, labels)
    for _ in range(2):
        _step()


def _take_turn() -> float:
    """The seconds of a step, which waits for the GPU to read its loss. 0 on an emulated one."""
    _step()  # Another process had the GPU last.
    if Gpu().is_emulated:
        return 0.0
    began = time.perf_counter()
    for _ in range(_STEPS_IN_A_TURN):
        _step()
    return (time.perf_counter() - began) / _STEPS_IN_A_TURN


def _losses() -> list[float]:
    return _step.losses
