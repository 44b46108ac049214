"""Fused ResNet-50 kernels: the elementwise half of the backward pass."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from te_ops._frontend.values import dtype_of
from te_ops.ops._basic.relu import relu_grad
from te_ops.ops._core.checks import check_floats
from te_ops.ops._core.common import Channels, cast, catalogue_op, output_dtype, widen
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.reference import Axes, wide
from te_ops.ops._core.samples import Case, Draw
from te_ops.ops._resnet.gradient_sums import (
    draw_two_consumers,
    fused_relu_grad,
    relu_grad_reference,
)

if TYPE_CHECKING:
    from tvm.te import Tensor


def _input_gradient(
    channels: Channels, g: Tensor, x: Tensor, out_dtype: Any, **vectors: Tensor
) -> Tensor:
    """The rounded dx of one branch. Its vectors go by keyword, so errors use the caller's names."""
    var_eps, dot, sum_dy, gamma, rstd, sum_x = channels.vectors(**vectors)
    mean_g = channels.spread(channels.per_element(sum_dy))
    slope = channels.spread(channels.per_element(dot) / var_eps)
    residual = (widen(g) - mean_g) - channels.centre(x, sum_x) * slope
    return cast(residual * channels.spread(gamma * rstd), output_dtype(out_dtype, dtype_of(x)))


@catalogue_op
def fused_bn_reduce_grad(
    var_eps: Tensor,
    dot: Tensor,
    sum_dy: Tensor,
    dy: Tensor,
    gamma: Tensor,
    rstd: Tensor,
    sum_x: Tensor,
    x: Tensor,
    *,
    layout: str = "NHWC",
    out_dtype: Any = None,
) -> Tensor:
    """The gradient at the input of a training batch norm.

    DX(g, x) = gamma·rstd·(g − sum_dy/M − (x − sum_x/M)·dot/(M·var_eps))
    dx = T(DX(dy, x))
    """
    channels = Channels.of(layout, dy=dy, x=x)
    sums = {"var_eps": var_eps, "dot": dot, "sum_dy": sum_dy}
    return _input_gradient(channels, dy, x, out_dtype, **sums, gamma=gamma, rstd=rstd, sum_x=sum_x)


def _draw_sums(draw: Draw) -> tuple[np.ndarray, ...]:
    """var_eps, dot and sum_dy."""
    return draw.vector(), draw.total(-0.5, 0.5), draw.total()


def _draw_branch(draw: Draw) -> tuple[np.ndarray, ...]:
    """gamma, rstd, sum_x and x."""
    return draw.vector(-1.5, 1.5), draw.vector(), draw.total(), draw.tensor()


def _reduce_grad_case(draw: Draw, **attributes: Any) -> Case:
    return Case(*_draw_sums(draw), draw.tensor(), *_draw_branch(draw), **attributes)


@record(
    fused_bn_reduce_grad,
    _reduce_grad_case,
    samples=lambda draw: [_reduce_grad_case(draw, out_dtype=np.float16)],
    invalid=[Invalid("out_dtype", "half precision")],
)
def _dx(*inputs: np.ndarray, layout: str, out_dtype: Any) -> np.ndarray:
    g, x = inputs[3], inputs[7]
    axes = Axes(x, layout)
    var_eps, dot, sum_dy, gamma, rstd, sum_x = map(axes.spread, inputs[:3] + inputs[4:7])
    m = axes.count
    dx = (gamma * rstd / m) * ((m * wide(g) - sum_dy) - dot * (wide(x) - sum_x / m) / var_eps)
    return dx.astype(out_dtype or x.dtype)


@catalogue_op
def fused_relu_grad_bn_reduce_grad(
    var_eps: Tensor,
    dot: Tensor,
    sum_dy: Tensor,
    gamma: Tensor,
    rstd: Tensor,
    sum_x: Tensor,
    x: Tensor,
    dy: Tensor,
    y: Tensor,
    *,
    layout: str = "NHWC",
    out_dtype: Any = None,
) -> Tensor:
    """`fused_bn_reduce_grad` for a batch norm that is followed by a ReLU with output y.

    dx = T(DX([y > 0] dy, x))
    """
    check_floats(x=x, dy=dy, y=y)
    g = relu_grad(dy, y)
    return fused_bn_reduce_grad(
        var_eps, dot, sum_dy, g, gamma, rstd, sum_x, x, layout=layout, out_dtype=out_dtype
    )


def _relu_reduce_grad_case(draw: Draw, **attributes: Any) -> Case:
    relu = draw.tensor(), draw.tensor(relu=True)
    return Case(*_draw_sums(draw), *_draw_branch(draw), *relu, **attributes)


@record(
    fused_relu_grad_bn_reduce_grad,
    _relu_reduce_grad_case,
    samples=lambda draw: [_relu_reduce_grad_case(draw, out_dtype="bfloat16")],
)
def _relu_reduce_grad_reference(*inputs: np.ndarray, **attributes: Any) -> Any:
    sums, branch, relu = inputs[:3], inputs[3:7], inputs[7:]
    return _dx(*sums, relu_grad_reference(*relu), *branch, **attributes)


class BranchGradients(NamedTuple):
    dxa: Tensor
    dxb: Tensor


@catalogue_op
def fused_relu_grad_bn_double_reduce_grad(
    var_eps_a: Tensor,
    dot_a: Tensor,
    gamma_a: Tensor,
    rstd_a: Tensor,
    sum_xa: Tensor,
    xa: Tensor,
    sum_dy: Tensor,
    var_eps_b: Tensor,
    sum_xb: Tensor,
    xb: Tensor,
    dot_b: Tensor,
    gamma_b: Tensor,
    rstd_b: Tensor,
    dy1: Tensor,
    dy2: Tensor,
    y: Tensor,
    *,
    layout: str = "NHWC",
    out_dtype: Any = None,
) -> BranchGradients:
    """The gradients at both inputs of `fused_bn_double_follow_relu`.

        g = [y > 0] T(dy1 + dy2)      dxa = T(DX(g, xa))      dxb = T(DX(g, xb))

    The branches share `sum_dy`. Their other inputs do not come in the same order.
    """
    channels = Channels.of(layout, xa=xa, xb=xb, dy1=dy1, dy2=dy2, y=y)
    g = fused_relu_grad(dy1, dy2, y)
    sums_a = {"var_eps_a": var_eps_a, "dot_a": dot_a, "sum_dy": sum_dy}
    sums_b = {"var_eps_b": var_eps_b, "dot_b": dot_b, "sum_dy": sum_dy}
    forward_a = {"gamma_a": gamma_a, "rstd_a": rstd_a, "sum_xa": sum_xa}
    forward_b = {"gamma_b": gamma_b, "rstd_b": rstd_b, "sum_xb": sum_xb}
    return BranchGradients(
        dxa=_input_gradient(channels, g, xa, out_dtype, **sums_a, **forward_a),
        dxb=_input_gradient(channels, g, xb, out_dtype, **sums_b, **forward_b),
    )


def _double_reduce_grad_case(draw: Draw, **attributes: Any) -> Case:
    var_eps_a, dot_a, sum_dy = _draw_sums(draw)
    var_eps_b, dot_b, _ = _draw_sums(draw)
    gamma_b, rstd_b, sum_xb, xb = _draw_branch(draw)
    a = var_eps_a, dot_a, *_draw_branch(draw)
    b = var_eps_b, sum_xb, xb, dot_b, gamma_b, rstd_b
    return Case(*a, sum_dy, *b, *draw_two_consumers(draw), **attributes)


@record(
    fused_relu_grad_bn_double_reduce_grad,
    _double_reduce_grad_case,
    samples=lambda draw: [_double_reduce_grad_case(draw, out_dtype="float16")],
)
def _double_reduce_grad_reference(*inputs: np.ndarray, **attributes: Any) -> Any:
    var_eps_a, dot_a, gamma_a, rstd_a, sum_xa, xa, sum_dy = inputs[:7]
    var_eps_b, sum_xb, xb, dot_b, gamma_b, rstd_b = inputs[7:13]
    g = relu_grad_reference(*inputs[13:])
    return (
        _dx(var_eps_a, dot_a, sum_dy, g, gamma_a, rstd_a, sum_xa, xa, **attributes),
        _dx(var_eps_b, dot_b, sum_dy, g, gamma_b, rstd_b, sum_xb, xb, **attributes),
    )
