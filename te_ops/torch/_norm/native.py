"""Batch norm in PyTorch's own ops: the fallback where the kernels cannot be used.

That is under a tracer or a function transform, for a second derivative, or on another device.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from te_ops.torch._core.eager import HALVES, can_run_kernels, is_traced, widen

if TYPE_CHECKING:
    from te_ops.torch._norm.batch_norm import BatchNorm

#: The running mean and variance, and the number of batches in them.
State = tuple[Any, ...]


def native_forward(
    layer: "BatchNorm",
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    state: State,
    training: bool,
) -> Tensor:
    """The forward pass. As in the kernels, statistics are widened and `skip_nonfinite` holds."""
    mean, variance = widen(state[0]), widen(state[1])
    updates = training and mean is not None
    if updates:
        # At a momentum of 1 these receive the batch's statistics. PyTorch saves them for the
        # backward pass, so the layer's own, which the next call changes, would not do.
        # An exported graph may later be switched to eval mode, in which the same call reads them.
        fresh = torch.clone if torch.compiler.is_exporting() else torch.zeros_like
        mean, variance = fresh(mean), fresh(variance)
    elif mean is not None and torch.is_grad_enabled() and can_run_kernels(x):
        mean, variance = mean.clone(), variance.clone()  # The next training call changes them.
    y = normalise(x, weight, bias, mean, variance, training, layer.eps)
    if updates:
        batch = (mean, variance) if x.numel() else None
        track(state, batch, layer.momentum, layer.skip_nonfinite)
    return y


def normalise(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    epsilon: float,
) -> Tensor:
    weight, bias, cudnn = widen(weight), widen(bias), torch.backends.cudnn.enabled
    if weight is None and x.dtype in HALVES:  # The statistics take the weight's dtype.
        weight = x.new_ones(x.shape[1], dtype=torch.float32)
    return torch.batch_norm(x, weight, bias, mean, variance, training, 1.0, epsilon, cudnn)


def differentiable_gradients(
    dy: Tensor,
    x: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    epsilon: float,
    training: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """dx, dweight and dbias in the dtype of `mean`, by the op that PyTorch differentiates again."""
    dy, x = dy.to(mean.dtype), x.to(mean.dtype)
    weight = torch.ones_like(mean) if weight is None else weight.to(mean.dtype)
    inverse_std = torch.rsqrt(variance + epsilon)
    return torch.ops.aten.native_batch_norm_backward(
        dy, x, weight, mean, variance, mean, inverse_std, training, epsilon, [True] * 3
    )


def track(
    state: State,
    batch: tuple[Tensor, Tensor] | None,
    momentum: float | Tensor | None,
    skip_nonfinite: bool,
) -> None:
    """Move the running statistics toward the batch's, in place. None is an empty batch."""
    *statistics, batches = state
    accepted: int | Tensor = 1
    if skip_nonfinite and batch:
        accepted = batch[0].isfinite().all() & batch[1].isfinite().all()
    if batches is not None:
        batches.add_(accepted)
    if not batch:
        return
    rate = momentum
    if rate is None:
        rate = 0.0 if batches is None else batches.to(batch[0].dtype).reciprocal()
    if not is_traced():  # As in PyTorch's batch norm, their version counters stay as they are.
        statistics = [running.data for running in statistics]
    for running, current in zip(statistics, batch, strict=True):
        if skip_nonfinite or running.dtype in HALVES:
            blended = widen(running).lerp(current, rate)
            running.copy_(blended.where(accepted, running) if skip_nonfinite else blended)
        else:
            running.lerp_(current, rate)
