"""Batch norm of a batch sharded over devices: the kernels before and after each exchange.

A shard sends one float64 message in each direction, of shape (3, C). Its first row is the shard's
count of elements in a channel, which may be 0. So no kernel's shape depends on another shard.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from te_ops.lang import const, te, topi
from te_ops.ops._core.checks import check_number, check_rank
from te_ops.ops._core.common import Channels, cast, filled, layer_op, masked, number, round_like
from te_ops.ops._norm.layer import (
    Running,
    affine,
    gradient_sums,
    input_gradient,
    track,
    updates_running,
    vector,
)
from te_ops.ops._norm.moments import Moments, batch_moments, deviation

if TYPE_CHECKING:
    from tvm.te import Tensor


@layer_op
def shard_moments(x: Tensor) -> Tensor:
    """The message (count, mean, Σ(x − mean)²)."""
    channels = _channels(x=x)
    if not channels.count:
        return _message(channels, vector(channels, None), vector(channels, None))
    mean, variance = batch_moments(channels, x)
    squares = cast(variance, "float64") * const(channels.count, "float64")
    return _message(channels, mean, squares)


@updates_running(3)
@layer_op
def normalise_shard(
    x: Tensor,
    messages: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    batches: Tensor | None,
    momentum: Tensor | None,
    *,
    epsilon: float,
    skip_nonfinite: bool,
) -> tuple[Tensor | None, ...]:
    """The results of `batch_norm_training`, given every shard's `shard_moments` as (K, 3, C)."""
    check_number(0, epsilon=epsilon)
    channels = _channels(x=x)
    count, merged = _merge(messages)
    batch = Moments(*(cast(moment, channels.dtype) for moment in merged))
    y = round_like(affine(channels, x, gamma, beta, batch, epsilon), x)
    if mean is None:
        return y, *batch, None, None, None
    old = Running(mean, variance, batches)
    return y, *batch, *track(old, batch, count, momentum, skip_nonfinite=skip_nonfinite)


@layer_op
def shard_sums(
    dy: Tensor, x: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The message (count, Σdy, Σdy·(x − mean)), and this shard's part of dgamma and of dbeta."""
    check_number(0, epsilon=epsilon)
    channels = _channels(dy=dy, x=x)
    total, dot = gradient_sums(channels, dy, x, vector(channels, mean))
    dgamma = dot / deviation(vector(channels, variance), epsilon)
    return _message(channels, total, dot), dgamma, total


@layer_op
def shard_gradient(
    dy: Tensor,
    x: Tensor,
    summed: Tensor,
    gamma: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float,
) -> Tensor:
    """The shard's dx, given the sum of every shard's `shard_sums` message."""
    channels = _channels(dy=dy, x=x)
    count, total, dot = _rows(summed)
    averages = cast(_per(total, count), channels.dtype), cast(_per(dot, count), channels.dtype)
    moments = Moments(vector(channels, mean), vector(channels, variance))
    return round_like(input_gradient(channels, dy, x, gamma, moments, epsilon, averages), x)


def _channels(**tensors: Tensor) -> Channels:
    check_rank(2, 5, **tensors)
    return Channels.along(1, **tensors)


def _merge(messages: Tensor) -> tuple[Tensor, Moments]:
    """The whole batch's count, and its moments: the spread within the shards plus that between."""
    counts, means, squares = _rows(messages)
    count = topi.sum(counts, 0)
    mean = _per(topi.sum(counts * means, 0), count)
    offsets = masked(topi.greater(counts, number(0, counts)), means - mean)
    variance = _per(topi.sum(squares + counts * offsets * offsets, 0), count)
    return te.compute((), lambda: count[0], name="count"), Moments(mean, variance)


def _per(total: Tensor, count: Tensor) -> Tensor:
    return total / topi.maximum(count, number(1, count))


def _message(channels: Channels, first: Tensor, second: Tensor) -> Tensor:
    first, second = cast(first, "float64"), cast(second, "float64")
    return topi.stack([filled(channels.count, first), first, second], 0)


def _rows(messages: Tensor) -> list[Tensor]:
    """The three rows of a message, or of each in a stack of them."""
    *shards, _, size = messages.shape

    def row(i: int) -> Tensor:
        return te.compute([*shards, size], lambda *at: messages(*at[:-1], i, at[-1]), name="row")

    return [row(i) for i in range(3)]
