"""All contenders in one process: their results against eager's, and their steps in turns."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.utils import counters

from benchmarks.models.step import EAGER, Step
from benchmarks.models.zoo import Case
from benchmarks.training.step import interleave
from te_ops._bench import machine
from te_ops._bench.timing import rotations, wait_for_idle_threads
from te_ops._errors import Error

#: In a quantisation-aware case, the float model takes its turns too.
EAGER_FLOAT = "eager_float"

Figures = dict[str, dict[str, Any]]


def measure(case: Case, model: Any, batch: Any, contenders: Sequence[str], rounds: int) -> Figures:
    """It needs a process of its own, whose allocator it changes."""
    steps = {name: Step(name, model, batch) for name in contenders}
    results = first_results(steps)
    if case.qat:
        steps[EAGER_FLOAT] = Step(EAGER, *dataclasses.replace(case, qat=False).build())
        results[EAGER_FLOAT] = {}
    graphs, fewer = _graphs(), (rounds + 1) // 2

    interleave(steps, 1)
    for name, timing in interleave(steps, fewer).items():
        results[name]["step_with_page_faults"] = timing.as_json()
    machine.keep_freed_memory()
    interleave(steps, 1)  # grows the heap
    for name, timing in interleave(steps, rounds).items():
        results[name]["step"] = timing.as_json()

    splits: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for name in rotations(list(contenders), fewer):
        wait_for_idle_threads()
        splits[name].append(steps[name].split())
    for name, turns in splits.items():
        inside, outside = map(statistics.median, zip(*turns, strict=True))
        results[name] |= {"inside_seconds": inside, "outside_seconds": outside}

    if _graphs() != graphs:
        raise Error(f"timed steps should compile nothing, got {_graphs() - graphs} new graphs")
    return results


def first_results(steps: Mapping[str, Step]) -> Figures:
    """How far each first loss and gradient is from eager's, from the same weights and buffers.

    Eager's own gaps are from itself under another seed: they are 0, or what dropout accounts for.
    """
    model = steps[EAGER].model
    buffers = [buffer.clone() for buffer in model.buffers()]

    def run(step: Step, seed: int) -> tuple[Any, Any]:
        for buffer, before in zip(model.buffers(), buffers, strict=True):
            buffer.copy_(before)
        torch.manual_seed(seed)
        loss = step()
        gradients = (torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters())
        return loss, torch.cat([gradient.flatten() for gradient in gradients])

    expected = run(steps[EAGER], seed=0)
    results = {}
    for name, step in steps.items():
        graphs, breaks = _graphs(), counters["graph_break"].total()
        found = run(step, seed=1)
        if not all(value.isfinite().all() for value in found):
            raise Error(f"{name} should give a finite loss and gradients")
        results[name] = {
            "loss_gap": _gap(found[0], expected[0]),
            "gradient_gap": _gap(found[1], expected[1]),
            "graphs": _graphs() - graphs,
            "graph_breaks": counters["graph_break"].total() - breaks,
        }
    return results


def _gap(found: Any, expected: Any) -> float:
    return float((found - expected).double().norm() / expected.double().norm())


def _graphs() -> int:
    return int(counters["stats"]["unique_graphs"])
