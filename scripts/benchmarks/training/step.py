"""One training step on a fixed batch: its time, its profile, and what it saves for backward."""

import itertools
import resource
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from te_ops._bench.timing import Timing, rotations, wait_for_idle_threads


def random_batch(batch: int, size: int, memory_format: str) -> tuple[Any, Any]:
    """Square colour images, and labels from the first ten classes."""
    images = torch.randn(batch, 3, size, size).to(memory_format=getattr(torch, memory_format))
    return images, torch.randint(10, (batch,))


class Step:
    """Forward, cross-entropy, backward, and SGD with momentum."""

    def __init__(self, model: Any, images: Any, labels: Any) -> None:
        self.model, self.images, self.labels = model, images, labels
        self.optimiser = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)
        self.losses: list[float] = []

    def __call__(self) -> None:
        self.optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(self.model(self.images), self.labels)
        loss.backward()
        self.optimiser.step()
        self.losses.append(loss.item())

    def saved_bytes(self) -> dict[str, int]:
        """Take a step, and add up the distinct storages that autograd saves in it.

        The model's parameters and buffers exist whether they are saved or not, so there is a total
        with them and one without. A folded or quantised copy of a weight counts in both.
        """
        # Holding each storage keeps its address from being used again.
        saved = {}

        def note(tensor: Any) -> Any:
            storage = tensor.untyped_storage()
            saved[storage.data_ptr()] = storage
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self()
        state = itertools.chain(self.model.parameters(), self.model.buffers())
        extra = saved.keys() - {tensor.untyped_storage().data_ptr() for tensor in state}
        return {
            "with_parameters": sum(storage.nbytes() for storage in saved.values()),
            "without_parameters": sum(saved[address].nbytes() for address in extra),
        }

    def profile(self, rows: int = 25) -> str:
        """PyTorch's table of where a step's time goes."""
        self()  # compiles, and sizes the observers
        self()  # is the first to use momentum
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            self()
        return profiler.key_averages().table(sort_by="self_cpu_time_total", row_limit=rows)


def interleave(steps: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, Timing]:
    """Time one step of each in every round, however slow it is."""
    timings = {name: Timing() for name in steps}
    for name in rotations(list(steps), rounds):
        wait_for_idle_threads()
        faults, start = _page_faults(), time.perf_counter()
        steps[name]()
        timings[name].seconds.append(time.perf_counter() - start)
        timings[name].page_faults.append(_page_faults() - faults)
    return timings


def _page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt
