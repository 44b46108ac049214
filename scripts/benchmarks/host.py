"""What calls, layers, compiled steps and optimisers cost the host on a GPU, beside eager.

The clock stops when the last launch is queued, so it shows Python, allocation and the driver.
"""

import copy
import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.ao import quantization

import te_ops.torch
from te_ops import ops
from te_ops._bench.figures import OURS
from te_ops._bench.gpu import Gpu, TimedFunction
from te_ops._bench.timing import rotations

STOCK = "pytorch"
#: Large enough that a kernel has its usual launches. The emulator gets a smaller one.
_SHAPE, _EMULATED_SHAPE = (32, 64, 28, 28), (4, 8, 6, 5)
#: Layers run in a chain, so that the start of the backward pass, the same for both, counts little.
_CHAIN = 16


class HostCase:
    """Our call and PyTorch's, each of which does `units` of the work that is reported."""

    def __init__(
        self, name: str, ours: TimedFunction, stock: TimedFunction, repeats: int, units: int = 1
    ) -> None:
        self.name, self.calls = name, {OURS: ours, STOCK: stock}
        # A turn stays well within the 1,024 launches that the driver queues before it blocks.
        self._repeats, self._units = repeats, units

    def measure(self, gpu: Gpu, rounds: int) -> dict[str, Any]:
        """Time both calls. On an emulated device they run, but yield no figures."""
        repeats = 1 if gpu.is_emulated else self._repeats
        turns: dict[str, list[float]] = {name: [] for name in self.calls}
        for name in rotations(list(self.calls), 1 if gpu.is_emulated else 2 + 5 * rounds):
            with gpu.in_use():
                call, began = self.calls[name], time.perf_counter()
                for _ in range(repeats):
                    call()
                turns[name].append((time.perf_counter() - began) / repeats / self._units)
        if gpu.is_emulated:
            return {"case": self.name}
        seconds = {name: statistics.median(taken[2:]) for name, taken in turns.items()}
        return {"case": self.name, "seconds": seconds, "ratio": seconds[OURS] / seconds[STOCK]}


def cases(gpu: Gpu) -> Iterator[HostCase]:
    shape = _EMULATED_SHAPE if gpu.is_emulated else _SHAPE
    x, y = torch.randn(shape).cuda(), torch.randn(shape).cuda()
    yield HostCase("relu", lambda: ops.relu(x), lambda: torch.relu(x), 200)
    yield HostCase(
        "maximum, out=", lambda: ops.maximum(x, y, out=y), lambda: torch.maximum(x, y, out=y), 200
    )
    yield HostCase("times a number", lambda: _times(x, 2.0), lambda: torch.mul(x, 2.0), 200)
    channels = shape[1]
    for name in ("contiguous_format", "channels_last"):
        batch = x.contiguous(memory_format=getattr(torch, name))
        yield _layers(f"batch norm, {name}", lambda: nn.BatchNorm2d(channels), batch)
    yield _layers("quantisation-aware Conv-BN-ReLU", lambda: qat_layer(channels), x)
    yield _wrapped(x)
    yield _optimiser()
    layers, parameters = (2, 8) if gpu.is_emulated else (_CHAIN, 161)
    yield _compiled("compiled step", layers, None)
    yield _compiled("compiled step, reduce-overhead", layers, "reduce-overhead")
    yield _compiled_optimiser(parameters)


@te_ops.op
def _times(x: Any, factor: Any) -> Any:
    return x * factor


def qat_layer(channels: int) -> nn.Module:
    convolution = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
    layer = nn.Sequential(convolution, nn.BatchNorm2d(channels), nn.ReLU())
    layer = quantization.fuse_modules_qat(layer, [["0", "1", "2"]])
    layer.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(layer)[0]


def _layers(name: str, make: Callable[[], nn.Module], x: Any) -> HostCase:
    """Forward and backward."""
    stock = nn.Sequential(*(make() for _ in range(_CHAIN))).cuda()
    ours, dy = te_ops.torch.accelerate(copy.deepcopy(stock)), torch.randn_like(x)
    x = x.clone().requires_grad_()

    def step(model: nn.Module, sources: list[Any]) -> None:
        torch.autograd.grad(model(x), sources, dy)

    first, second = (
        functools.partial(step, model, [x, *model.parameters()]) for model in (ours, stock)
    )
    return HostCase(name, first, second, repeats=1, units=_CHAIN)


def _wrapped(x: Any) -> HostCase:
    """Forward and backward."""
    x, dy = x.clone().requires_grad_(), torch.randn_like(x)

    def step(relu: Callable[[Any], Any]) -> None:
        torch.autograd.grad(functools.reduce(lambda y, _: relu(y), range(_CHAIN), x), x, dy)

    ours = te_ops.torch.wrap(ops.relu)
    return HostCase("wrap(relu)", lambda: step(ours), lambda: step(torch.relu), 4, _CHAIN)


def _optimiser() -> HostCase:
    """An optimiser's step on as many parameters as ResNet-50 has, each of another size."""
    ours, stock = (
        kind(_parameters(161), lr=0.01, momentum=0.9, weight_decay=1e-4).step
        for kind in (te_ops.torch.Momentum, torch.optim.SGD)
    )
    return HostCase("momentum, 161 parameters", ours, stock, repeats=4)


def _compiled_optimiser(count: int) -> HostCase:
    ours, stock = (torch.optim.AdamW(_parameters(count)).step for _ in range(2))
    compiled = torch.compile(ours, backend="te_ops")
    return HostCase(f"compiled AdamW, {count} parameters", compiled, stock, repeats=4)


def _parameters(count: int) -> list[nn.Parameter]:
    parameters = [nn.Parameter(torch.randn(64 + size).cuda()) for size in range(count)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def _compiled(name: str, layers: int, mode: str | None) -> HostCase:
    """Forward and backward, for each Linear-LayerNorm-GELU."""
    blocks = ((nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(layers))
    stock = nn.Sequential(*itertools.chain(*blocks)).cuda()
    ours = torch.compile(stock, backend="te_ops", mode=mode)
    x, dy, sources = torch.randn(32, 64).cuda(), torch.randn(32, 64).cuda(), [*stock.parameters()]

    def step(model: Callable[[Any], Any]) -> None:
        torch.autograd.grad(model(x), sources, dy)

    for _ in range(3):  # A CUDA graph is recorded in its second call.
        step(ours)
    return HostCase(name, lambda: step(ours), lambda: step(stock), repeats=1, units=layers)
