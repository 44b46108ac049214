"""Parts of the quantisation-aware kernels in PyTorch's ops, for tracers and second derivatives."""

import torch
from torch import Tensor

from te_ops.ops._qat.weights import SMALLEST_FACTOR


def fold(gamma: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
    """The factor gamma / std to fold into a weight, and where it is too small and 1 is used."""
    factor = gamma / std
    vanishes = factor.abs() < SMALLEST_FACTOR
    return torch.where(vanishes, 1, factor), vanishes


def along(axis: int, vector: Tensor, like: Tensor) -> Tensor:
    """Shape a vector to broadcast along one axis of a tensor."""
    return vector.reshape(-1, *[1] * (like.ndim - 1 - axis))


def round_natively(
    x: Tensor, scale: Tensor, zero_point: Tensor, codes: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """x fake-quantised as by the kernels' `Rounding`, and the mask of its gradient."""
    code = (x * (1 / scale)).round() + zero_point
    clamped, is_off = code.clamp(*codes), scale == 0
    return torch.where(is_off, x, (clamped - zero_point) * scale), is_off | (clamped == code)
