"""A forward and backward pass on a fixed batch, and the time in it that no contender can change."""

import re
import time
from collections.abc import Iterable
from typing import Any

import torch

EAGER, INDUCTOR, OURS = "eager", "inductor", "te_ops"

#: Products, convolutions and attention, which every contender leaves to PyTorch. Attention that
#: PyTorch spells out, as it does with dropout, counts for its two products alone.
_LIBRARY = re.compile(
    r"(aten|mkldnn)::_?"
    r"((add)?(mm|bmm|mv)_?|baddbmm_?|dot|convolution\w*|scaled_dot_product_\w+_attention\w*)"
)


class Step:
    """There is no optimiser, so that contenders can share a model and the weights stay put."""

    def __init__(self, contender: str, model: Any, batch: tuple[Any, ...]) -> None:
        self.model, self.batch = model, batch
        self.forward = model if contender == EAGER else torch.compile(model, backend=contender)

    def __call__(self) -> Any:
        self.model.zero_grad()
        loss = self.forward(*self.batch)
        loss.backward()
        return loss.detach()

    def profile(self, steps: int = 1) -> tuple[Any, float]:
        """The profile of some steps, and their seconds."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            start = time.perf_counter()
            for _ in range(steps):
                self()
            seconds = time.perf_counter() - start
        return profile, seconds

    def split(self) -> tuple[float, float]:
        """A step's seconds inside products, convolutions and attention, and outside them."""
        profile, seconds = self.profile()
        events = profile.profiler.kineto_results.events()
        inside = 1e-9 * in_library((e.name(), e.start_ns(), e.end_ns()) for e in events)
        return inside, seconds - inside


def in_library(events: Iterable[tuple[str, int, int]]) -> int:
    """The time that library calls cover, from names, starts and ends. They may nest."""
    spans = sorted((start, end) for name, start, end in events if _LIBRARY.fullmatch(name))
    total = reached = 0
    for start, end in spans:
        total += max(0, end - max(start, reached))
        reached = max(reached, end)
    return total
