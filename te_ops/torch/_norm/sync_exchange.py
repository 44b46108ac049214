"""Synchronised batch norm's forward and backward: each is two kernels around one collective."""

from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from te_ops._errors import BadValue
from te_ops.ops._norm import shards
from te_ops.torch._core.eager import dense, is_in_a_format
from te_ops.torch._norm.sync_native import differentiable_gradients

if TYPE_CHECKING:  # A build without torch.distributed has no such class.
    from torch.distributed import ProcessGroup


class Processes(NamedTuple):
    """The processes that share a batch."""

    group: "ProcessGroup | None"
    size: int

    @classmethod
    def of(cls, group: "ProcessGroup | None") -> "Processes":
        """Those of a group. None is all of them, or just this one without torch.distributed."""
        if group is None and not (dist.is_available() and dist.is_initialized()):
            return cls(None, 1)
        size = dist.get_world_size(group)
        if size < 1:
            raise BadValue(f"the process group must include this process, rank {dist.get_rank()}")
        return cls(group, size)

    def gather(self, message: Tensor) -> Tensor:
        if self.size == 1:
            return message[None]
        # NCCL would copy into each tensor of a list. Gloo takes one tensor only if it is flat.
        messages = message.new_empty(self.size * message.numel())
        # It has this name from PyTorch 2.13 on.
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        gather(messages, message.flatten(), group=self.group)
        return messages.view(self.size, *message.shape)

    def all_reduce(self, message: Tensor) -> Tensor:
        """Sums the message over the processes, in place."""
        if self.size > 1:
            dist.all_reduce(message, group=self.group)
        return message


class SyncArguments(NamedTuple):
    """What `Synchronised` takes beside the tensors that have gradients."""

    processes: Processes
    epsilon: float
    #: The running mean and variance, the number of batches, and the momentum.
    running: tuple[Tensor | None, ...]
    #: Where the first three go: the same tensors, or None for new ones.
    updated: tuple[Tensor | None, ...]
    skip_nonfinite: bool = False
    #: The module that does the arithmetic: `shards` or `sync_native`.
    kernels: ModuleType = shards


class Synchronised(torch.autograd.Function):
    """Synchronised batch norm under autograd.

    It returns y, the batch's mean and variance, and the new running ones if not updated in place.
    As in PyTorch, a process gets its own shard's part of the gradients of weight and bias.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, args: SyncArguments
    ) -> tuple[Tensor, ...]:
        # PyTorch's, which runs only on GPUs, makes any other view contiguous.
        shard = x if is_in_a_format(x) else x.contiguous() if x.is_cuda else dense(x)
        messages = args.processes.gather(args.kernels.shard_moments(shard))
        y, mean, variance, *running = args.kernels.normalise_shard(
            *(shard, messages, weight, bias, *args.running),
            epsilon=args.epsilon,
            skip_nonfinite=args.skip_nonfinite,
            out=(None, None, None, *args.updated),
        )
        pairs = zip(running, args.updated, strict=True)
        fresh = [new for new, given in pairs if new is not None and given is None]
        ctx.processes, ctx.epsilon, ctx.kernels = args.processes, args.epsilon, args.kernels
        ctx.save_for_backward(x, weight, mean, variance)
        ctx.mark_non_differentiable(mean, variance, *fresh)
        return y, mean, variance, *fresh

    @staticmethod
    def backward(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        # A process that needs no dx takes part all the same, since another may be waiting.
        x, weight, mean, variance = ctx.saved_tensors
        found: tuple[Tensor, ...]
        if torch.is_grad_enabled():
            found = differentiable_gradients(dy, x, weight, mean, ctx.processes, ctx.epsilon)
        else:
            found = gradients(
                dy, x, weight, mean, variance, ctx.processes, ctx.epsilon, ctx.kernels
            )
        pairs = zip(found[:3], ctx.needs_input_grad[:3], strict=True)
        return *(gradient if wanted else None for gradient, wanted in pairs), None


def gradients(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    processes: Processes,
    epsilon: float,
    kernels: ModuleType = shards,
) -> tuple[Tensor, ...]:
    """dx, this shard's dweight and dbias, and the sum of all shards' `shard_sums` messages."""
    dy, x = dense(dy, x), dense(x)
    message, dweight, dbias = kernels.shard_sums(dy, x, mean, variance, epsilon=epsilon)
    summed = processes.all_reduce(message)
    dx = kernels.shard_gradient(dy, x, summed, weight, mean, variance, epsilon=epsilon)
    return dx, dweight, dbias, summed
