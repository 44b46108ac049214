"""Train one network in several ways from the same weights, and measure each."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.training.step import Step, interleave, random_batch
from te_ops._bench import machine
from te_ops._errors import Error

FLOAT, OUR_FLOAT = "float", "float_accelerated"
QAT, OUR_QAT = "qat", "qat_accelerated"
PT2E = "pt2e_compiled"
CONTENDERS = (FLOAT, OUR_FLOAT, QAT, OUR_QAT, PT2E)


@dataclass(frozen=True)
class Case:
    network: Callable[[], Any]
    prepare_qat: Callable[[Any], Any]
    memory_format: str
    batch: int
    size: int

    def steps(self, contenders: Sequence[str]) -> dict[str, Step]:
        torch.manual_seed(0)
        network = self.network().to(memory_format=getattr(torch, self.memory_format))
        images, labels = random_batch(self.batch, self.size, self.memory_format)
        return {
            name: Step(self.model(name, network, images), images, labels) for name in contenders
        }

    def model(self, contender: str, network: Any, images: Any) -> Any:
        if contender == PT2E:
            from benchmarks.training import pt2e

            return pt2e.prepare(network, images)
        model = self.prepare_qat(network) if contender in (QAT, OUR_QAT) else copy.deepcopy(network)
        if contender in (OUR_FLOAT, OUR_QAT):
            from te_ops.torch import accelerate

            return accelerate(model)
        return model


def measure(case: Case, contenders: Sequence[str], rounds: int) -> dict[str, dict[str, Any]]:
    """Each contender's figures. It needs a process of its own, whose allocator it changes."""
    steps = case.steps(contenders)
    results = {}
    for name, step in steps.items():
        step()  # compiles; counting the memory is a second untimed step
        results[name] = {"quantisers": _quantizers(step.model), "saved_bytes": step.saved_bytes()}

    for name, timing in interleave(steps, rounds).items():
        results[name]["step"] = timing.as_json()
    if machine.keep_freed_memory():
        interleave(steps, 1)  # grows the heap
        for name, timing in interleave(steps, rounds).items():
            results[name]["step_without_page_faults"] = timing.as_json()

    for name, step in steps.items():
        check_trains(name, step.losses)
        results[name]["losses"] = step.losses
    if PT2E in steps:
        from benchmarks.training import pt2e

        results[PT2E]["compilation"] = pt2e.compilation()
    return results


def check_trains(contender: str, losses: Sequence[float]) -> None:
    """Refuse a contender that does not learn its one batch: its time would mean nothing."""
    if not (all(map(math.isfinite, losses)) and losses[-1] < losses[0]):
        raise Error(f"{contender} should lower its loss, got {[round(x, 3) for x in losses]}")


def _quantizers(model: Any) -> int:
    """The fake quantisers that have seen data. A prepared model has others that never run."""
    state = model.state_dict()
    ranges = (value for key, value in state.items() if key.endswith("post_process.max_val"))
    return sum(bool(largest.isfinite().any()) for largest in ranges)


def ratios(results: dict[str, dict[str, Any]]) -> dict[str, dict[str, float]]:
    """Our figures against the others', for the contenders that ran."""

    def over(top: str, bottom: str) -> dict[str, float]:
        return {
            key: results[top][key]["seconds"] / results[bottom][key]["seconds"]
            for key in ("step", "step_without_page_faults")
            if key in results[top]
        }

    pairs = {
        "qat_speedup_over_stock": (QAT, OUR_QAT),
        "qat_speedup_over_pt2e": (PT2E, OUR_QAT),
        "qat_time_over_float": (OUR_QAT, FLOAT),
        "float_speedup": (FLOAT, OUR_FLOAT),
    }
    found = {name: over(*pair) for name, pair in pairs.items() if results.keys() >= set(pair)}
    if results.keys() >= {OUR_QAT, FLOAT}:
        ours, theirs = results[OUR_QAT]["saved_bytes"], results[FLOAT]["saved_bytes"]
        found["qat_saved_over_float"] = {key: ours[key] / theirs[key] for key in ours}
    return found
