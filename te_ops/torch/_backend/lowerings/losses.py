"""The negative log-likelihood. The other losses are PyTorch's decompositions."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from te_ops._frontend.values import dtype_of, shape_of
from te_ops.torch._backend.lowerings.reductions import total
from te_ops.torch._backend.lowerings.scalar import Scalar, number, opmath, where
from te_ops.torch._backend.lowerings.stages import compute, elementwise, reshape, widen
from te_ops.torch._backend.lowerings.table import Kind, Result, aten, lowers

if TYPE_CHECKING:
    from tvm.te import Tensor

#: ATen's `reduction` argument.
_NONE, _MEAN, _SUM = range(3)


def _unless_refused(out: Any, x: Any, target: Any, weight: Any, *_: Any) -> str | None:
    """PyTorch's fake tensors let through what its kernels refuse."""
    labels = ("torch.int64", "torch.uint8")
    is_valid = (
        x.is_floating_point()
        and str(target.dtype) in labels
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
        label = Scalar(target(*at)).to("int64")
        picked = -Scalar(x(*at[:1], label.expr, *at[1:]))
        return where(label.differs(ignored), _weighted(picked, weight, label), 0.0)

    def share(label: Scalar) -> Scalar:
        label = label.to("int64")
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
        label = label.to("int64")
        rounded = (-g).to(out.dtype).to(g.dtype)
        return where(label.differs(ignored), _weighted(rounded, weight, label), 0.0)

    per_label = elementwise(at_label, dy, target)

    def element(*at: Any) -> Scalar:
        rest: Sequence[Any] = at[:axis] + at[axis + 1 :]
        is_label = Scalar(target(*rest)).to("int64").equals(Scalar(at[axis]))
        return where(is_label, Scalar(per_label(*rest)), 0.0)

    return compute(out.shape, element, "nll_grad")


def _weighted(value: Scalar, weight: Tensor | None, label: Scalar) -> Scalar:
    return value if weight is None else value * Scalar(weight(label.expr)).to(value.dtype)
