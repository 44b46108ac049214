"""Pointwise ops."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from te_ops.torch._backend.lowerings.scalar import Scalar, number, opmath, where
from te_ops.torch._backend.lowerings.stages import broadcast, elementwise, is_tensor
from te_ops.torch._backend.lowerings.table import Result, aten, lowers

if TYPE_CHECKING:
    from tvm.te import Tensor


def pointwise(op: Any, formula: Callable[..., Scalar], *, boolean: bool = False) -> None:
    """The operands are cast to the result's dtype, and the formula is rounded once."""

    @lowers(op, unless=lambda out, *_, **__: "it computes in bool" if out.dtype == "bool" else None)
    def lowering(out: Result, *operands: Any, **options: Any) -> Tensor:
        def element(*values: Any) -> Scalar:
            return formula(*(_operand(value, out.dtype) for value in values), **options)

        return elementwise(element, *operands, name=op.__name__)


def _operand(value: Any, dtype: str) -> Scalar | None:
    if isinstance(value, Scalar):
        return value.to(dtype).to(opmath(dtype))
    return None if value is None else number(value, opmath(dtype))


def _scaled(x: Scalar, alpha: Any) -> Scalar:
    return x if alpha == 1 else x * alpha


def _clamp(x: Scalar, low: Scalar | None, high: Scalar | None) -> Scalar:
    x = x if low is None else x.maximum(low)
    return x if high is None else x.minimum(high)


pointwise(aten.add.Tensor, lambda a, b, alpha: a + _scaled(b, alpha))
pointwise(aten.sub.Tensor, lambda a, b, alpha: a - _scaled(b, alpha))
pointwise(aten.mul, operator.mul)
pointwise(aten.div.Tensor, operator.truediv)
pointwise(aten.div.Scalar, operator.truediv)
pointwise(aten.neg, operator.neg)
pointwise(aten.reciprocal, lambda x: 1 / x)
pointwise(aten.maximum, Scalar.maximum)
pointwise(aten.minimum, Scalar.minimum)
pointwise(aten.clamp, _clamp)
pointwise(aten.relu, lambda x: x.maximum(0))
for _name in ("exp", "log", "sqrt", "rsqrt", "sigmoid", "tanh", "erf", "sin", "cos"):
    pointwise(getattr(aten, _name), operator.methodcaller("call", _name))
pointwise(aten.round.default, operator.methodcaller("call", "nearbyint"))
for _name in ("lt", "le", "gt", "ge"):
    lowers(getattr(aten, _name).Scalar)(
        lambda out, *operands, name=_name: elementwise(getattr(operator, name), *operands)
    )
lowers(aten.logical_and)(
    lambda out, *xs: elementwise(lambda a, b: a.to("bool") & b.to("bool"), *xs)
)


@lowers(aten.where.self)
def _where(out: Result, *operands: Tensor) -> Tensor:
    return elementwise(lambda c, a, b: where(c, a.to(out.dtype), b.to(out.dtype)), *operands)


@lowers(aten.clone, aten._to_copy, torch.ops.prims.convert_element_type)
def _copy(out: Result, x: Tensor, *_: Any) -> Tensor:
    return x


@lowers(aten.copy.default, aten.copy_.default)
def _overwrite(out: Result, old: Tensor, new: Tensor, non_blocking: bool) -> Tensor:
    assert is_tensor(new)
    return broadcast(new, out.shape)
