"""Fused ResNet-50 kernels: the reducing half of the backward pass."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from te_ops.ops._basic.relu import relu_grad
from te_ops.ops._core.checks import check_floats
from te_ops.ops._core.common import Channels, catalogue_op, round_like, widen
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.reference import Axes, statistic_dtype, wide
from te_ops.ops._core.samples import Case, Draw, workloads

if TYPE_CHECKING:
    from tvm.te import Tensor


@catalogue_op
def fused_relu_grad(dy1: Tensor, dy2: Tensor, y: Tensor) -> Tensor:
    """The gradient at the input of a ReLU whose output y has two consumers.

    g = [y > 0] T(dy1 + dy2)
    """
    check_floats(dy1=dy1, dy2=dy2, y=y)
    return relu_grad(round_like(widen(dy1) + widen(dy2), y), y)


def draw_two_consumers(draw: Draw) -> tuple[np.ndarray, ...]:
    """dy1, dy2 and y."""
    return draw.tensor(), draw.tensor(), draw.tensor(relu=True)


@record(
    fused_relu_grad,
    lambda draw: Case(*draw_two_consumers(draw)),
    invalid=[Invalid("dy2", lambda dy: dy.astype(np.float16))],
    workloads=workloads(layouts=("NHWC",)),
    exact=True,
)
def relu_grad_reference(*arrays: np.ndarray) -> np.ndarray:
    """g from the gradients of one or two consumers, then y."""
    *gradients, y = arrays
    return np.where(y > 0, sum(map(wide, gradients)), 0).astype(y.dtype)


@catalogue_op
def bn_beta_grad(dy: Tensor, *, layout: str = "NHWC") -> Tensor:
    """The gradient of beta.

    sum_dy = Σdy
    """
    return Channels.of(layout, dy=dy).sum(dy)


@record(bn_beta_grad, lambda draw: Case(draw.tensor()), reduces=True)
def _sum_dy(dy: np.ndarray, *, layout: str) -> np.ndarray:
    return Axes(dy, layout).sum(dy).astype(statistic_dtype(dy))


@catalogue_op
def bn_gamma_grad(dy: Tensor, x: Tensor, sum_x: Tensor, *, layout: str = "NHWC") -> Tensor:
    """The gradient of gamma, short of a factor: `dgamma = dot·rstd`.

    dot = Σ dy·(x − sum_x/M)
    """
    channels = Channels.of(layout, dy=dy, x=x)
    (sum_x,) = channels.vectors(sum_x=sum_x)
    return channels.sum(widen(dy) * channels.centre(x, sum_x))


@record(bn_gamma_grad, lambda draw: Case(draw.tensor(), draw.tensor(), draw.total()), reduces=True)
def _dot(dy: np.ndarray, x: np.ndarray, sum_x: np.ndarray, *, layout: str) -> np.ndarray:
    axes = Axes(x, layout)
    terms = wide(dy) * (wide(x) - axes.spread(sum_x) / axes.count)
    return axes.sum(terms).astype(statistic_dtype(x))


class SumAndDot(NamedTuple):
    sum_dy: Tensor
    dot: Tensor


@catalogue_op
def fused_bn_update_grad(
    dy: Tensor, sum_x: Tensor, x: Tensor, *, layout: str = "NHWC"
) -> SumAndDot:
    """`bn_beta_grad` and `bn_gamma_grad` in one pass.

    sum_dy = Σdy      dot = Σ dy·(x − sum_x/M)
    """
    return SumAndDot(bn_beta_grad(dy, layout=layout), bn_gamma_grad(dy, x, sum_x, layout=layout))


@record(
    fused_bn_update_grad,
    lambda draw: Case(draw.tensor(), draw.total(), draw.tensor()),
    reduces=True,
)
def _update_grad_reference(dy: np.ndarray, sum_x: np.ndarray, x: np.ndarray, *, layout: str) -> Any:
    return _sum_dy(dy, layout=layout), _dot(dy, x, sum_x, layout=layout)


class DotAndSum(NamedTuple):
    dot: Tensor
    sum_dy: Tensor


@catalogue_op
def fused_relu_grad_bn_update_grad(
    sum_x: Tensor, x: Tensor, dy: Tensor, y: Tensor, *, layout: str = "NHWC"
) -> DotAndSum:
    """The sums for a batch norm that is followed by a ReLU with output y.

        g = [y > 0] dy      dot = Σ g·(x − sum_x/M)      sum_dy = Σg

    The outputs come in the opposite order to those of `fused_bn_update_grad`.
    """
    check_floats(x=x, dy=dy, y=y)
    sum_dy, dot = fused_bn_update_grad(relu_grad(dy, y), sum_x, x, layout=layout)
    return DotAndSum(dot, sum_dy)


@record(
    fused_relu_grad_bn_update_grad,
    lambda draw: Case(draw.total(), draw.tensor(), draw.tensor(), draw.tensor(relu=True)),
    reduces=True,
)
def _relu_update_grad_reference(
    sum_x: np.ndarray, x: np.ndarray, *relu: np.ndarray, layout: str
) -> Any:
    g = relu_grad_reference(*relu)
    return _dot(g, x, sum_x, layout=layout), _sum_dy(g, layout=layout)


class SumAndDots(NamedTuple):
    sum_dy: Tensor
    dot_a: Tensor
    dot_b: Tensor


@catalogue_op
def fused_relu_grad_bn_double_update_grad(
    sum_xa: Tensor,
    xa: Tensor,
    sum_xb: Tensor,
    xb: Tensor,
    dy1: Tensor,
    dy2: Tensor,
    y: Tensor,
    *,
    layout: str = "NHWC",
) -> SumAndDots:
    """The sums for both batch norms of `fused_bn_double_follow_relu`.

    g = [y > 0] T(dy1 + dy2)      sum_dy = Σg
    dot_a = Σ g·(xa − sum_xa/M)   dot_b = Σ g·(xb − sum_xb/M)
    """
    channels = Channels.of(layout, xa=xa, xb=xb, dy1=dy1, dy2=dy2, y=y)
    sum_xa, sum_xb = channels.vectors(sum_xa=sum_xa, sum_xb=sum_xb)
    g = fused_relu_grad(dy1, dy2, y)
    return SumAndDots(
        sum_dy=bn_beta_grad(g, layout=layout),
        dot_a=bn_gamma_grad(g, xa, sum_xa, layout=layout),
        dot_b=bn_gamma_grad(g, xb, sum_xb, layout=layout),
    )


def _double_update_grad_case(draw: Draw) -> Case:
    branches = draw.total(), draw.tensor(), draw.total(-0.6, -0.4), draw.tensor(mean=-0.5)
    return Case(*branches, *draw_two_consumers(draw))


@record(fused_relu_grad_bn_double_update_grad, _double_update_grad_case, reduces=True)
def _double_update_grad_reference(*inputs: np.ndarray, layout: str) -> Any:
    sum_xa, xa, sum_xb, xb, *relu = inputs
    g = relu_grad_reference(*relu)
    dots = _dot(g, xa, sum_xa, layout=layout), _dot(g, xb, sum_xb, layout=layout)
    return _sum_dy(g, layout=layout), *dots
