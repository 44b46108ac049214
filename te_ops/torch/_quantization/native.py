"""Parts of the quantisation-aware kernels in PyTorch's own ops, for what PyTorch must see into."""

import torch
from torch import Tensor

from te_ops.ops._qat.weights import SMALLEST_FACTOR


def fold(gamma: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
    """The fields of the kernels' `Fold`."""
    factor = gamma / std
    vanishes = factor.abs() < SMALLEST_FACTOR
    return torch.where(vanishes, 1, factor), vanishes


def along(axis: int, vector: Tensor, like: Tensor) -> Tensor:
    """Shape a vector to broadcast along one axis of a tensor."""
    return vector.reshape(-1, *[1] * (like.ndim - 1 - axis))


def round_natively(
    x: Tensor, scale: Tensor, zero_point: Tensor, codes: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """What the kernels' `Rounding` makes of x, and where it passes the gradient."""
    code = (x * (1 / scale)).round() + zero_point
    clamped, is_off = code.clamp(*codes), scale == 0
    return torch.where(is_off, x, (clamped - zero_point) * scale), is_off | (clamped == code)
