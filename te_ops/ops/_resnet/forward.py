"""Fused ResNet-50 kernels: forward."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from te_ops._errors import BadValue
from te_ops._frontend.values import dtype_of
from te_ops.lang import topi
from te_ops.ops._basic.relu import relu
from te_ops.ops._core.checks import check_same_shape
from te_ops.ops._core.common import (
    Channels,
    cast,
    catalogue_op,
    number,
    output_dtype,
    round_like,
    widen,
)
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.reference import Axes, statistic_dtype, wide
from te_ops.ops._core.samples import Case, Draw

if TYPE_CHECKING:
    from tvm.te import Tensor


def _normalise(channels: Channels, x: Tensor, **vectors: Tensor) -> Tensor:
    """Batch norm of one branch. Its vectors go by keyword, so errors use the caller's names."""
    beta, gamma, rstd, sum_x = channels.vectors(**vectors)
    return channels.centre(x, sum_x) * channels.spread(rstd * gamma) + channels.spread(beta)


@catalogue_op
def fused_bn_follow(
    beta: Tensor, gamma: Tensor, rstd: Tensor, sum_x: Tensor, x: Tensor, *, layout: str = "NHWC"
) -> Tensor:
    """Batch norm from raw sums. The result is not rounded: float32, or float64 for float64 x.

    BN = (x − sum_x/M)·rstd·gamma + beta
    """
    channels = Channels.of(layout, x=x)
    return _normalise(channels, x, beta=beta, gamma=gamma, rstd=rstd, sum_x=sum_x)


def _branch(draw: Draw) -> tuple[np.ndarray, ...]:
    return draw.vector(-1, 1), draw.vector(-1.5, 1.5), draw.vector(), draw.total(), draw.tensor()


def _normalised(branch: tuple[np.ndarray, ...], layout: str) -> np.ndarray:
    *vectors, x = branch
    axes = Axes(x, layout)
    beta, gamma, rstd, sum_x = map(axes.spread, vectors)
    return ((wide(x) - sum_x / axes.count) * rstd) * gamma + beta


@record(fused_bn_follow, lambda draw: Case(*_branch(draw)))
def _follow_reference(*branch: np.ndarray, layout: str) -> Any:
    return _normalised(branch, layout).astype(statistic_dtype(branch[-1]))


@catalogue_op
def fused_bn_follow_relu(
    beta: Tensor,
    gamma: Tensor,
    rstd: Tensor,
    sum_x: Tensor,
    x: Tensor,
    *,
    layout: str = "NHWC",
    out_dtype: Any = None,
) -> Tensor:
    """Batch norm, then ReLU.

    y = relu(T(BN))
    """
    normalised = fused_bn_follow(beta, gamma, rstd, sum_x, x, layout=layout)
    return relu(cast(normalised, output_dtype(out_dtype, dtype_of(x))))


@record(
    fused_bn_follow_relu,
    lambda draw: Case(*_branch(draw)),
    samples=lambda draw: [Case(*_branch(draw), out_dtype="float16")],
    invalid=[Invalid("out_dtype", "int8")],
)
def _follow_relu_reference(*branch: np.ndarray, layout: str, out_dtype: Any) -> Any:
    return _normalised(branch, layout).clip(0).astype(out_dtype or branch[-1].dtype)


@catalogue_op
def fused_bn_double_follow_relu(
    beta_a: Tensor,
    gamma_a: Tensor,
    rstd_a: Tensor,
    sum_xa: Tensor,
    xa: Tensor,
    beta_b: Tensor,
    gamma_b: Tensor,
    rstd_b: Tensor,
    sum_xb: Tensor,
    xb: Tensor,
    *,
    layout: str = "NHWC",
    out_dtype: Any = None,
) -> Tensor:
    """The end of a residual block whose shortcut has a batch norm of its own.

    y = relu(T(T(BN_a) + T(BN_b)))
    """
    channels = Channels.of(layout, xa=xa, xb=xb)
    a = _normalise(channels, xa, beta_a=beta_a, gamma_a=gamma_a, rstd_a=rstd_a, sum_xa=sum_xa)
    b = _normalise(channels, xb, beta_b=beta_b, gamma_b=gamma_b, rstd_b=rstd_b, sum_xb=sum_xb)
    total = widen(round_like(a, xa)) + widen(round_like(b, xb))
    return relu(cast(total, output_dtype(out_dtype, dtype_of(xa))))


@record(
    fused_bn_double_follow_relu,
    lambda draw: Case(*_branch(draw), *_branch(draw)),
    samples=lambda draw: [Case(*_branch(draw), *_branch(draw), out_dtype="bfloat16")],
    invalid=[Invalid("xb", lambda x: x.astype(np.float16))],
    rounds_terms=True,
)
def _double_follow_relu_reference(*inputs: np.ndarray, layout: str, out_dtype: Any) -> Any:
    dtype = inputs[-1].dtype
    a, b = (wide(_normalised(branch, layout).astype(dtype)) for branch in (inputs[:5], inputs[5:]))
    return (a + b).clip(0).astype(out_dtype or dtype)


@catalogue_op
def fused_bn_follow_relu_avgpool(
    residual: Tensor,
    beta: Tensor,
    gamma: Tensor,
    rstd: Tensor,
    sum_x: Tensor,
    x: Tensor,
    *,
    layout: str = "NHWC",
    out_dtype: Any = None,
) -> Tensor:
    """The end of the last residual block, and global average pooling.

        y = T(Σ_HW relu(T(residual + T(BN))) / (H·W))

    y has shape (N, C) in either layout. T rounds to the residual's dtype, which may differ from
    that of x.
    """
    channels = Channels.of(layout, residual=residual)
    normalised = fused_bn_follow(beta, gamma, rstd, sum_x, x, layout=layout)
    check_same_shape(residual=residual, x=x)
    spatial_axes = channels.other_axes[1:]
    area = math.prod(channels.shape[axis] for axis in spatial_axes)
    if not area:
        raise BadValue(f"x must not be empty along H or W, got shape {channels.shape}")
    total = widen(residual) + widen(round_like(normalised, residual))
    pooled = topi.sum(widen(relu(round_like(total, residual))), axis=spatial_axes)
    return cast(pooled / number(area, pooled), output_dtype(out_dtype, dtype_of(residual)))


@record(
    fused_bn_follow_relu_avgpool,
    lambda draw: Case(draw.tensor(), *_branch(draw)),
    samples=lambda draw: [Case(draw.tensor(dtype="float16"), *_branch(draw), out_dtype="float32")],
    reduces=True,
    refuses_empty=True,
)
def _avgpool_reference(
    residual: np.ndarray, *branch: np.ndarray, layout: str, out_dtype: Any
) -> Any:
    total = wide(residual) + wide(_normalised(branch, layout).astype(residual.dtype))
    active = wide(total.astype(residual.dtype)).clip(0)
    plane = (1, 2) if layout.upper() == "NHWC" else (2, 3)
    return active.mean(plane).astype(out_dtype or residual.dtype)
