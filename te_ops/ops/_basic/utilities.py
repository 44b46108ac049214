"""Mixed-precision utilities."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from te_ops._errors import BadType, BadValue
from te_ops._frontend.values import dtype_of
from te_ops.lang import const, topi
from te_ops.ops._core.checks import (
    FLOATS,
    check_dtype,
    check_floats,
    check_integer,
    check_number,
    check_same_shape,
)
from te_ops.ops._core.common import cast, catalogue_op, number, round_like, widen
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.reference import statistic_dtype, wide
from te_ops.ops._core.samples import Case, Draw, workloads

if TYPE_CHECKING:
    from tvm.te import Tensor


@catalogue_op
def fused_is_finite(x: Tensor) -> Tensor:
    """One boolean, of shape (): no element of x is infinite or NaN.

    finite = all(|x| < ∞)
    """
    check_floats(x=x)
    x = widen(x)
    finite = topi.less(topi.abs(x), number(math.inf, x))
    return topi.all(finite) if x.ndim else finite


@record(
    fused_is_finite,
    lambda draw: Case(draw.tensor()),
    samples=lambda draw: [Case(np.array(-np.inf, np.float32))],
    workloads=workloads(layouts=("NHWC",)),
    reduces=True,
    exact=True,
)
def _is_finite_reference(x: np.ndarray) -> Any:
    return np.isfinite(x).all()


@catalogue_op
def fused_l2loss_grad(grad: Tensor, weight: Tensor, *, decay: float = 4e-5) -> Tensor:
    """Widen a weight's gradient and add weight decay.

        result = grad + decay·weight

    The two have one shape and may differ in dtype. The result is float32, or float64 if either is.
    """
    check_dtype(FLOATS, grad=grad, weight=weight)
    check_same_shape(grad=grad, weight=weight)
    check_number(decay=decay)
    weight = widen(weight) if dtype_of(grad) != "float64" else cast(weight, "float64")
    return round_like(grad, weight) + weight * number(decay, weight)


@record(
    fused_l2loss_grad,
    lambda draw: Case(draw.tensor(deviation=1e-3, mean=0), draw.tensor(dtype=draw.compute_dtype)),
    samples=lambda draw: [
        Case(draw.tensor((7,), "float64"), draw.tensor((7,), "float16"), decay=0.3)
    ],
    invalid=[Invalid("decay", math.nan), Invalid("weight", lambda weight: weight[:1])],
    workloads=workloads(layouts=("NHWC",)),
)
def _l2loss_grad_reference(grad: np.ndarray, weight: np.ndarray, *, decay: float) -> Any:
    dtype = np.promote_types(statistic_dtype(grad), statistic_dtype(weight))
    return (wide(grad) + decay * wide(weight)).astype(dtype)


@catalogue_op
def fused_pad(
    x: Tensor, *, pad_before: Sequence[int], pad_after: Sequence[int], pad_value: float = 0
) -> Tensor:
    """Round x to float16 and pad it with a constant.

        y = pad(float16(x))

    `pad_before` and `pad_after` hold one non-negative width for each axis of x.
    """
    check_floats(x=x)
    before, after = _widths(x, "pad_before", pad_before), _widths(x, "pad_after", pad_after)
    if not isinstance(pad_value, numbers.Real):
        raise BadType(f"pad_value must be a number, got {pad_value!r}")
    with np.errstate(over="ignore"):
        fill = const(float(np.float16(pad_value)), "float16")
    return topi.nn.pad(cast(x, "float16"), before, after, fill)


def _widths(x: Tensor, name: str, widths: Any) -> list[int]:
    if not isinstance(widths, tuple | list):
        raise BadType(f"{name} must be a tuple or list of integers, got {widths!r}")
    if len(widths) != x.ndim:
        raise BadValue(f"{name} must have a width for each of x's {x.ndim} axes, got {widths!r}")
    check_integer(0, **{f"{name}[{axis}]": width for axis, width in enumerate(widths)})
    return [int(width) for width in widths]


def _pad_case(draw: Draw) -> Case:
    """The border that a 3×3 convolution needs."""
    border = (0, 1, 1, 0) if draw.layout == "NHWC" else (0, 0, 1, 1)
    return Case(draw.tensor(), pad_before=border, pad_after=border)


@record(
    fused_pad,
    _pad_case,
    samples=lambda draw: [
        Case(draw.tensor((7, 7, 3, 64)), pad_before=[0, 0, 0, 0], pad_after=[0, 0, 1, 0]),
        Case(draw.tensor((3, 5)), pad_before=(1, 20), pad_after=(0, 2), pad_value=-1e9),
        Case(draw.tensor(()), pad_before=(), pad_after=()),
    ],
    invalid=[
        Invalid("pad_before", (0, 1)),
        Invalid("pad_before", 1),
        Invalid("pad_after", (0, 0, -1, 0)),
        Invalid("pad_after", (0, 0, 1.5, 0)),
        Invalid("pad_value", "0"),
    ],
    exact=True,
)
def _pad_reference(x: np.ndarray, *, pad_before: Any, pad_after: Any, pad_value: float) -> Any:
    shape = [sum(parts) for parts in zip(pad_before, x.shape, pad_after, strict=True)]
    inside = tuple(slice(start, start + n) for start, n in zip(pad_before, x.shape, strict=True))
    y = np.full(shape, pad_value, np.float16)
    y[inside] = wide(x)
    return y
