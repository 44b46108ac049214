"""The negative log-likelihood, and the losses that PyTorch's decompositions get wrong."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

import torch

from te_ops._frontend.values import dtype_of, shape_of
from te_ops.torch._backend.lowerings.reductions import average, total
from te_ops.torch._backend.lowerings.scalar import Scalar, number, opmath, where
from te_ops.torch._backend.lowerings.stages import compute, elementwise, reshape, widen
from te_ops.torch._backend.lowerings.table import Kind, Result, aten, lowers

if TYPE_CHECKING:
    from tvm.te import Tensor

#: ATen's `reduction` argument.
_NONE, _MEAN, _SUM = range(3)


def _unless_refused(out: Any, x: Any, target: Any, weight: Any, *_: Any) -> str | None:
    """PyTorch's fake tensors let through what its kernels refuse."""
    is_valid = (
        x.is_floating_point()
        and target.dtype is torch.int64
        and (weight is None or (weight.dtype == x.dtype and weight.ndim == 1))
    )
    return None if is_valid else "its operands have unusual dtypes or shapes"


@lowers(
    aten.nll_loss_forward.default,
    aten.nll_loss2d_forward.default,
    kind=Kind.REDUCTION,
    unless=_unless_refused,
)
def _nll_loss(
    out: Any, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> Any:
    """The loss and the total weight. The read of x checks the label."""
    dtype, x = opmath(dtype_of(x)), widen(x)
    target = target if x.ndim > 1 else reshape(target, ())

    def loss(*at: Any) -> Scalar:
        label = Scalar(target(*at))
        picked = -Scalar(x(*at[:1], label.expr, *at[1:]))
        return where(label.differs(ignored), _weighted(picked, weight, label), 0.0)

    def share(label: Scalar) -> Scalar:
        return where(label.differs(ignored), _weighted(number(1.0, dtype), weight, label), 0.0)

    losses, axes = compute(shape_of(target), loss, "nll"), range(target.ndim)
    if reduction == _NONE and x.ndim > 1:
        return losses, compute((), lambda: number(0.0, dtype))
    sums = [total(terms, axes, keepdim=False) for terms in (losses, elementwise(share, target))]
    return elementwise(operator.truediv, *sums) if reduction == _MEAN else sums[0], sums[1]


@lowers(
    aten.nll_loss_backward.default,
    aten.nll_loss2d_backward.default,
    unless=lambda out, dy, *rest: _unless_refused(out, *rest),
)
def _nll_loss_backward(
    out: Result,
    dy: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total_weight: Tensor,
) -> Tensor:
    """A select on the class, whose sum over a row the compiler finds without a pass."""
    axis = min(x.ndim - 1, 1)
    target = target if axis else reshape(target, ())
    dy = widen(dy if reduction == _NONE and axis else reshape(dy, ()))
    if reduction == _MEAN:
        dy = elementwise(operator.truediv, dy, widen(reshape(total_weight, ())))

    def at_label(g: Scalar, label: Scalar) -> Scalar:
        rounded = (-g).to(out.dtype).to(g.dtype)
        return where(label.differs(ignored), _weighted(rounded, weight, label), 0.0)

    per_label = elementwise(at_label, dy, target)

    def element(*at: Any) -> Scalar:
        rest = at[:axis] + at[axis + 1 :]
        is_label = Scalar(target(*rest)).equals(Scalar(at[axis]))
        return where(is_label, Scalar(per_label(*rest)), 0.0)

    return compute(out.shape, element, "nll_grad")


def _weighted(value: Scalar, weight: Tensor | None, label: Scalar) -> Scalar:
    return value if weight is None else value * Scalar(weight(label.expr)).to(value.dtype)


def _unless_unlike(out: Result, x: Any, target: Any, weight: Any, reduction: int) -> str | None:
    is_alike = (
        x.is_floating_point()
        and (x.ndim, x.dtype) == (target.ndim, target.dtype)
        and (weight is None or weight.ndim <= x.ndim)
    )
    return None if is_alike else "its operands have unusual dtypes or shapes"


@lowers(aten.binary_cross_entropy.default, kind=Kind.REDUCTION, unless=_unless_unlike)
def _binary_cross_entropy(
    out: Result, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    """Eager refuses what is no probability. Here that is an index past a table's only element."""
    floor = compute([1], lambda _: number(-100.0, opmath(out.dtype)), "least_logarithm")

    def loss(p: Scalar, t: Scalar, w: Scalar | None) -> Scalar:
        is_valid = (p >= 0) & (p <= 1) & (t >= 0) & (t <= 1)
        least = Scalar(floor((~is_valid).to("int64").expr))
        value = (t - 1) * (-p).call("log1p").maximum(least) - t * p.call("log").maximum(least)
        return value if w is None else value * w.to(value.dtype)

    losses = elementwise(loss, widen(x), widen(target), weight)
    if reduction == _NONE:
        return losses
    return reshape((average if reduction == _MEAN else total)(losses, range(x.ndim)), ())


@lowers(aten.smooth_l1_loss_backward.default)
def _smooth_l1_backward(
    out: Result, dy: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Tensor:
    """NaN passes through, where a formula with `sign` would give 0."""
    count = math.prod(shape_of(x)) if reduction == _MEAN else 1

    def gradient(*operands: Scalar) -> Scalar:
        g, v, t = (operand.to(opmath(out.dtype)) for operand in operands)
        d, g = v - t, g / count
        return where(d <= -beta, -g, where(d >= beta, g, d * g / beta))

    return elementwise(gradient, dy, x, target)
