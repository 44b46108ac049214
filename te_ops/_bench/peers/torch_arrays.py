"""The array namespace on PyTorch."""

from collections.abc import Sequence
from typing import Any

import torch

from te_ops._bench.peers.arrays import Array, Arrays, Channels

aten = torch.ops.aten


def _channels_second(x: Array, by: Channels) -> Array:
    """The view that PyTorch's batch norm takes: of NHWC data, a channels_last tensor."""
    return x.unsqueeze(0) if by.axis == 0 else x.movedim(by.axis, 1)


def _restore(result: Array, by: Channels) -> Array:
    """Undo `_channels_second` on a full-size result."""
    return result.squeeze(0) if by.axis == 0 else result.movedim(1, by.axis)


class TorchArrays(Arrays):
    """The namespace for torch.compile: plain formulas, for Inductor to fuse.

    It would turn the native batch norm into a formula too, and round its statistics to x's dtype.
    """

    def __init__(self) -> None:
        super().__init__(torch)

    def cast(self, x: Array, dtype: Any) -> Array:
        return x.to(dtype)

    def copy(self, x: Array) -> Array:
        return x.clone()

    def relu(self, x: Array, *, overwrite: bool = False) -> Array:
        return x.relu_() if overwrite else x.relu()

    def relu_grad(self, dy: Array, y: Array) -> Array:
        return aten.threshold_backward(dy, y, 0)

    def pad(self, x: Array, before: Sequence[int], after: Sequence[int], value: float) -> Array:
        last_first = [width for a in reversed(range(x.ndim)) for width in (before[a], after[a])]
        return torch.nn.functional.pad(x, last_first, value=value)

    def diagonal(self, x: Array) -> Array:
        return torch.diagonal_copy(x, 0, -2, -1)

    def top_k(self, x: Array, k: int, by_rank: bool) -> tuple[Array, Array]:
        values, indices = torch.topk(x, k, sorted=by_rank)
        if not by_rank:
            indices, order = indices.sort()
            values = values.gather(-1, order)
        return values, indices.int()

    def scatter_rows(self, values: Array, indices: Array, width: int) -> Array:
        return values.new_zeros((*values.shape[:-1], width)).scatter_(-1, indices.long(), values)


class EagerArrays(TorchArrays):
    """The namespace for eager mode, which uses batch norm's own kernels wherever they fit."""

    def round_away(self, x: Array) -> Array:
        return torch.copysign(x.new_full((), 0.49999997), x).add_(x).trunc_()

    def add_scaled(self, x: Array, y: Array, factor: Array | float) -> Array:
        return torch.add(x, y, alpha=float(factor))

    def all_finite(self, x: Array) -> Array:
        # Ten times as fast as isfinite(x).all(), which takes four passes.
        return torch.stack(torch.aminmax(x)).isfinite().all()

    def extremes(self, x: Array, by: Channels | None) -> tuple[Array, Array]:
        low, high = super().extremes(x, by) if by else torch.aminmax(x)
        return low, high

    def largest_magnitude(self, x: Array, by: Channels | None) -> Array:
        least, most = self.extremes(x, by)
        return torch.maximum(-least, most)

    def scale(self, x: Array, scale: Array, by: Channels) -> Array:
        if x.dtype == scale.dtype:
            return super().scale(x, scale, by)
        return self.scale_shift(x, scale, torch.zeros_like(scale), by)

    def scale_shift(self, x: Array, scale: Array, shift: Array, by: Channels) -> Array:
        unit = torch.zeros_like(scale), torch.ones_like(scale)
        y = torch.native_batch_norm(_channels_second(x, by), scale, shift, *unit, False, 0.0, 0.0)
        return _restore(y[0], by)

    def combine(self, g: Array, a: Array, x: Array, b: Array, c: Array, by: Channels) -> Array:
        return self.scale_shift(self.widen(g), a, c, by).addcmul_(x, by.spread(b))

    def channel_sum(self, x: Array, by: Channels) -> Array:
        # A sum into a wider dtype would first convert the whole of x.
        return super().channel_sum(x, by) if x.itemsize > 2 else self.raw_sums(x, by)[0]

    def raw_sums(self, x: Array, by: Channels) -> tuple[Array, Array]:
        # With dy = x and a zero mean, the backward reduction gives just these, in one pass.
        return self.grad_sums(x, x, x.new_zeros(x.shape[by.axis], dtype=self.wide_dtype(x)), by)

    def grad_sums(self, dy: Array, x: Array, mean: Array, by: Channels) -> tuple[Array, Array]:
        views = _channels_second(dy, by), _channels_second(x, by)
        ones = torch.ones_like(mean)
        _, dot, total = aten.native_batch_norm_backward(
            *views, ones, None, None, mean, ones, True, 0.0, [False, True, True]
        )
        return total, dot

    def batch_norm(
        self, x: Array, gamma: Array, beta: Array, epsilon: float, by: Channels
    ) -> tuple[Array, Array, Array]:
        view = _channels_second(x, by)
        y, mean, rstd = torch.native_batch_norm(view, gamma, beta, None, None, True, 0.0, epsilon)
        return _restore(y, by), mean, 1 / (rstd * rstd) - epsilon

    def batch_norm_grad(
        self,
        dy: Array,
        x: Array,
        gamma: Array,
        mean: Array,
        variance: Array,
        epsilon: float,
        training: bool,
        by: Channels,
    ) -> tuple[Array, Array, Array]:
        views = _channels_second(dy, by), _channels_second(x, by)
        statistics = mean, variance, mean, torch.rsqrt(variance + epsilon)
        dx, dgamma, dbeta = aten.native_batch_norm_backward(
            *views, gamma, *statistics, training, epsilon, [True, True, True]
        )
        return _restore(dx, by), dgamma, dbeta


class CudaEagerArrays(EagerArrays):
    """Eager mode on a GPU, where reading a value on the host would stall the stream."""

    def add_scaled(self, x: Array, y: Array, factor: Array | float) -> Array:
        if isinstance(factor, torch.Tensor):
            return torch.addcmul(x, y, factor)
        return super().add_scaled(x, y, factor)

    def channel_sum(self, x: Array, by: Channels) -> Array:
        # On a GPU a sum widens as it reads.
        return self.sum(x, by.others)


class CudnnArrays(CudaEagerArrays):
    def batch_norm(
        self, x: Array, gamma: Array, beta: Array, epsilon: float, by: Channels
    ) -> tuple[Array, Array, Array]:
        if x.dtype == torch.bfloat16:  # PyTorch's layer too turns to its own kernels for these.
            return super().batch_norm(x, gamma, beta, epsilon, by)
        view = _channels_second(x, by)
        y, mean, rstd, _ = aten.cudnn_batch_norm(view, gamma, beta, None, None, True, 0.0, epsilon)
        return _restore(y, by), mean, 1 / (rstd * rstd) - epsilon

    def batch_norm_grad(
        self,
        dy: Array,
        x: Array,
        gamma: Array,
        mean: Array,
        variance: Array,
        epsilon: float,
        training: bool,
        by: Channels,
    ) -> tuple[Array, Array, Array]:
        if not training or x.dtype == torch.bfloat16:  # As PyTorch's layer does.
            return super().batch_norm_grad(dy, x, gamma, mean, variance, epsilon, training, by)
        views = _channels_second(x, by), _channels_second(dy, by)
        saved = mean, torch.rsqrt(variance + epsilon)
        dx, dgamma, dbeta = aten.cudnn_batch_norm_backward(
            *views, gamma, None, None, *saved, epsilon, x.new_empty(0, dtype=torch.uint8)
        )
        return _restore(dx, by), dgamma, dbeta
