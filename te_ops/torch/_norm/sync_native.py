"""Synchronised batch norm's arithmetic in PyTorch's own ops.

The first four functions stand in for the kernels of their names, on a shard that has none. They
send the same messages, so each process chooses for itself.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from te_ops.torch._core.eager import widen
from te_ops.torch._norm.native import normalise, track

if TYPE_CHECKING:
    from te_ops.torch._norm.sync_exchange import Processes


def shard_moments(x: Tensor) -> Tensor:
    if x.numel() == 0:
        return x.new_zeros(3, x.shape[1], dtype=torch.float64)
    variance, mean = torch.var_mean(widen(x), _other_axes(x), correction=0)
    return _message(x, mean.double(), variance.double() * _count(x))


def normalise_shard(
    x: Tensor,
    messages: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *running: Any,
    epsilon: float,
    skip_nonfinite: bool,
    out: object,
) -> tuple[Tensor | None, ...]:
    """Unlike the kernel, it updates the running statistics in place whatever `out` is."""
    counts, means, squares = messages.unbind(1)
    count, dtype = counts.sum(0), torch.promote_types(x.dtype, torch.float32)
    mean = (counts * means).sum(0) / count.clamp(min=1)
    spread = (squares + counts * (means - mean).square()).sum(0)
    mean, variance = mean.to(dtype), (spread / count.clamp(min=1)).to(dtype)
    y = normalise(x, weight, bias, mean, variance, False, epsilon)
    *state, momentum = running
    if state[0] is not None:
        unbiased = (spread / (count - 1).clamp(min=1)).to(dtype)
        batch = mean.where(count > 0, state[0]), unbiased.where(count > 0, state[1])
        rate = None if momentum is None else momentum.to(dtype)
        track(tuple(state), batch, rate, skip_nonfinite)
    return y, mean, variance, None, None, None


def shard_sums(
    dy: Tensor, x: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    total = dy.sum(_other_axes(x), dtype=mean.dtype)
    dot = (dy * (x - _broadcast(mean, x))).sum(_other_axes(x))
    return _message(x, total.double(), dot.double()), dot * torch.rsqrt(variance + epsilon), total


def shard_gradient(
    dy: Tensor,
    x: Tensor,
    summed: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
) -> Tensor:
    mean_dy, mean_dot = (summed[1:] / summed[0].clamp(min=1)).to(mean.dtype)
    scale = torch.rsqrt(variance + epsilon) * (1 if weight is None else weight)
    slope = mean_dot / (variance + epsilon)
    through_moments = torch.addcmul(
        _broadcast(mean_dy, x), x - _broadcast(mean, x), _broadcast(slope, x)
    )
    return ((dy - through_moments) * _broadcast(scale, x)).to(x.dtype)


class _AllReduce(torch.autograd.Function):
    """The sum over all processes, which is its own transpose."""

    @staticmethod
    def forward(ctx: Any, message: Tensor, processes: "Processes") -> Tensor:
        ctx.processes = processes
        return processes.all_reduce(message.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gradient, ctx.processes), None


def differentiable_gradients(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    pivot: Tensor,
    processes: "Processes",
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """dx, and this shard's dweight and dbias. The moments depend on x, so they are taken again."""
    dy, shifted = dy.to(pivot.dtype), x - _broadcast(pivot, x)
    sums = [term.sum(_other_axes(x)) for term in (shifted, shifted * shifted, dy, dy * shifted)]
    summed = _AllReduce.apply(_message(x, *(total.double() for total in sums)), processes)
    offset, squares, mean_dy, mean_dot = summed[1:] / summed[0].clamp(min=1)
    mean, variance = (pivot + offset).to(pivot.dtype), (squares - offset * offset).to(pivot.dtype)
    centred = torch.stack([torch.ones_like(offset), mean_dy, mean_dot - offset * mean_dy])
    _, dweight, dbias = shard_sums(dy, x, mean, variance, epsilon=epsilon)
    return shard_gradient(dy, x, centred, weight, mean, variance, epsilon=epsilon), dweight, dbias


def _other_axes(x: Tensor) -> tuple[int, ...]:
    return 0, *range(2, x.dim())


def _count(x: Tensor) -> int:
    return x.shape[0] * x.shape[2:].numel()


def _broadcast(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.dim() - 2))


def _message(x: Tensor, *rows: Tensor) -> Tensor:
    return torch.stack([torch.full_like(rows[0], _count(x)), *rows])
