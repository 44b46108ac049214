"""Training steps on a GPU. Each contender has a process, so that all compile side by side."""

import contextlib
import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Sequence
from concurrent import futures
from typing import Any

import torch

from benchmarks.training import compare
from benchmarks.training.compare import FLOAT, OUR_FLOAT, OUR_QAT, QAT, Case
from benchmarks.training.step import Step, random_batch
from te_ops._bench.gpu import Gpu
from te_ops._bench.timing import quartiles, rotations
from te_ops._runtime.cpu.host import usable_cpus

#: How the float network and PT2E's are compiled. A contender's name ends in one of these.
_COMPILERS: dict[str, dict[str, Any]] = {
    "compiled": {},
    "compiled_graphs": {"mode": "reduce-overhead"},
    "backend": {"backend": "te_ops"},
    "backend_graphs": {"backend": "te_ops", "mode": "reduce-overhead"},
}
EAGER_PT2E = "pt2e"
CONTENDERS = (
    *(FLOAT, OUR_FLOAT, *(f"{FLOAT}_{way}" for way in _COMPILERS)),
    *(QAT, OUR_QAT, EAGER_PT2E, *(f"{EAGER_PT2E}_{way}" for way in _COMPILERS)),
)
#: The time of the first over that of the second.
_RATIOS = {
    "float_speedup": (FLOAT, OUR_FLOAT),
    "float_speedup_over_inductor": ("float_compiled", OUR_FLOAT),
    "qat_speedup_over_stock": (QAT, OUR_QAT),
    "qat_speedup_over_pt2e": (compare.PT2E, OUR_QAT),
} | {
    f"{model}_backend{mode}_over_{name}": (peer, f"{model}_backend{mode}")
    for model in (FLOAT, EAGER_PT2E)
    for mode in ("", "_graphs")
    for name, peer in (("eager", model), ("inductor", f"{model}_compiled{mode}"))
}
_STEPS_IN_A_TURN = 3

#: In a contender's process, its own.
_step: Step


def measure(
    case: Case, contenders: Sequence[str], rounds: int, seconds: float | None = None
) -> dict[str, Any]:
    """Each contender's figures. Those that are ready within `seconds` are timed, one at a time."""
    # Each of Inductor's four has its share of the CPUs for Triton.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(max(1, usable_cpus() // 4))
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {
            name: stack.enter_context(futures.ProcessPoolExecutor(1, spawn)) for name in contenders
        }
        ids = {name: process.submit(os.getpid) for name, process in processes.items()}
        starts = {name: process.submit(_start, case, name) for name, process in processes.items()}
        late = futures.wait(starts.values(), seconds).not_done
        results: dict[str, Any] = {}
        for name, start in starts.items():
            if start in late:
                os.kill(ids[name].result(), signal.SIGKILL)
                results[name] = {"unfinished": f"not ready in {seconds:.0f} s"}
            elif error := start.exception():
                results[name] = {"failed": repr(error)[:500]}
            else:
                results[name] = start.result()
        ready = {
            n: p for n, p in processes.items() if not results[n].keys() & {"failed", "unfinished"}
        }
        for name, figures in _time(ready, rounds).items():
            results[name] |= figures
    times = {name: result["seconds"] for name, result in results.items() if "seconds" in result}
    ratios = {
        name: times[theirs] / times[ours]
        for name, (theirs, ours) in _RATIOS.items()
        if times.keys() >= {theirs, ours}
    }
    return {"ratios": ratios, "contenders": results}


def _time(processes: dict[str, Any], rounds: int) -> dict[str, Any]:
    turns: dict[str, list[Any]] = {name: [] for name in processes}
    for name in rotations(list(turns), rounds) if turns else ():
        with contextlib.suppress(futures.BrokenExecutor):  # The turn before says so.
            turns[name].append(turn := processes[name].submit(_take_turn))
            futures.wait([turn])
    results = {}
    for name, process in processes.items():
        try:
            taken, losses = (
                [turn.result() for turn in turns[name]],
                process.submit(_losses).result(),
            )
            compare.check_trains(name, losses)
            results[name] = {"losses": losses} | (quartiles(taken) if all(taken) else {})
        except Exception as error:
            results[name] = {"failed": repr(error)[:500]}
    return results


def _start(case: Case, contender: str) -> dict[str, Any]:
    """Returns the back end's warnings, which say where it has not done as it was asked."""
    global _step
    warnings.simplefilter("ignore")  # PyTorch's eager quantisation is deprecated.
    torch.manual_seed(0)
    network = case.network().to(memory_format=getattr(torch, case.memory_format)).cuda()
    images, labels = (x.cuda() for x in random_batch(case.batch, case.size, case.memory_format))
    _step = Step(_model(case, contender, network, images), images, labels)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always", RuntimeWarning)
        for _ in range(4):  # CUDA graphs are recorded in the second, and may be once more.
            _step()
    torch.cuda.empty_cache()  # The contenders would not all fit.
    return {"warnings": [str(one.message) for one in heard]} if heard else {}


def _model(case: Case, contender: str, network: Any, images: Any) -> Any:
    model, _, way = contender.partition("_")
    if model == EAGER_PT2E:
        from benchmarks.training import pt2e

        if not way:
            return pt2e.quantization_aware(network, (images,))
        return pt2e.prepare(network, images, **_COMPILERS[way])
    if way in _COMPILERS:
        return torch.compile(network, dynamic=False, **_COMPILERS[way])
    return case.model(contender, network, images)


def _take_turn() -> float:
    """The seconds of a step, which waits for the GPU to read its loss. 0 on an emulated one."""
    _step()  # Another process had the GPU last.
    if Gpu().is_emulated:
        return 0.0
    began = time.perf_counter()
    for _ in range(_STEPS_IN_A_TURN):
        _step()
    seconds = (time.perf_counter() - began) / _STEPS_IN_A_TURN
    torch.cuda.empty_cache()
    return seconds


def _losses() -> list[float]:
    return _step.losses
