"""Caffe's reduction layer."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from te_ops._errors import BadValue
from te_ops._frontend.values import dtype_of, ratio, shape_of
from te_ops.lang import topi
from te_ops.ops._core.checks import (
    FLOATS,
    check_axis,
    check_choice,
    check_dtype,
    check_number,
    check_rank,
)
from te_ops.ops._core.common import broadcast, cast, catalogue_op, clamp, number, round_like, widen
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.reference import wide
from te_ops.ops._core.samples import Case, workloads

if TYPE_CHECKING:
    from tvm.te import Tensor


@catalogue_op
def reduction_layer(x: Tensor, *, axis: int, op: str, coeff: float) -> Tensor:
    """Reduce every axis from `axis` to the last: n elements for each of `x.shape[:axis]`.

        op        y                  dx
        "SUM"     coeff·Σx           coeff·dy
        "ASUM"    coeff·Σ|x|         coeff·sign(x)·dy
        "SUMSQ"   coeff·Σx²          2·coeff·x·dy
        "MEAN"    (coeff/n)·Σx       (coeff/n)·dy

    A negative `axis` counts from the end. y has the dtype of x, which may also be int8 or uint8.
    Integers are added exactly. The sum is then multiplied by `coeff` and divided by n in float32,
    truncated toward zero and saturated.
    """
    check_dtype((*FLOATS, "int8", "uint8"), x=x)
    check_rank(1, x=x)
    op = op.upper() if isinstance(op, str) else op
    check_choice(("SUM", "ASUM", "SUMSQ", "MEAN"), op=op)
    check_number(coeff=coeff)
    axes = tuple(range(check_axis(x, axis=axis), x.ndim))
    divisor = _divisor(x, axis, op)
    if not divisor:
        raise BadValue(f"x must not be empty from axis {axis} on, got shape {shape_of(x)}")

    if dtype_of(x) in FLOATS:
        total = topi.sum(_terms(widen(x), op), axis=axes)
        return round_like(total * ratio(coeff, divisor, dtype_of(total)), x)
    total = cast(topi.sum(_terms(cast(x, "int64"), op), axis=axes), "float32")
    scaled = (total * number(coeff, total)) / number(divisor, total)
    limits = np.iinfo(dtype_of(x))
    return round_like(clamp(scaled, number(limits.min, scaled), number(limits.max, scaled)), x)


def _terms(x: Tensor, op: str) -> Tensor:
    if op == "ASUM":
        return topi.abs(x)
    return x * x if op == "SUMSQ" else x


def _divisor(x: Tensor, axis: int, op: str) -> int:
    return math.prod(shape_of(x)[axis:]) if op == "MEAN" else 1


@reduction_layer.bprop
def _reduction_bprop(
    x: Tensor, out: Tensor, dout: Tensor, *, axis: int, op: str, coeff: float
) -> tuple[Tensor]:
    op = op.upper()
    dy = topi.expand_dims(widen(dout), dout.ndim, x.ndim - dout.ndim)
    factor = ratio(2 * coeff if op == "SUMSQ" else coeff, _divisor(x, axis, op), dtype_of(dy))
    dx = broadcast(dy * factor, shape_of(x))
    if op == "ASUM":
        dx = dx * topi.sign(widen(x))
    elif op == "SUMSQ":
        dx = dx * widen(x)
    return (dx,)


@record(
    reduction_layer,
    # The coefficient keeps a float16 result finite at any benchmark size.
    lambda draw: Case(draw.tensor(), axis=1, op="SUMSQ", coeff=0.01),
    samples=lambda draw: [
        Case(draw.tensor(), axis=0, op="SUM", coeff=-2),
        Case(draw.tensor(), axis=-1, op="asum", coeff=0.5),
        Case(draw.tensor(), axis=2, op="MEAN", coeff=3.0),
        Case(draw.integers((9, 37), "int8"), axis=1, op="SUM", coeff=0.3),
        Case(draw.integers((9, 37), "int8"), axis=1, op="ASUM", coeff=0.03),
        Case(draw.integers((9, 37), "uint8"), axis=1, op="SUMSQ", coeff=2e-4),
        Case(draw.integers((9, 37), "uint8"), axis=1, op="MEAN", coeff=1),
    ],
    invalid=[
        Invalid("axis", 4),
        Invalid("axis", -5),
        Invalid("axis", 1.0),
        Invalid("op", "MAX"),
        Invalid("coeff", None),
        Invalid("x", lambda x: x.astype(np.int32)),
    ],
    workloads=workloads(layouts=("NHWC",)),
    reduces=True,
)
def _reduction_reference(x: np.ndarray, *, axis: int, op: str, coeff: float) -> Any:
    op = op.upper()
    term: Any = {"SUM": np.positive, "ASUM": np.abs, "SUMSQ": np.square, "MEAN": np.positive}[op]
    total = term(wide(x)).sum(tuple(range(x.ndim))[axis:])
    n = math.prod(x.shape[axis:]) if op == "MEAN" else 1
    if x.dtype.kind not in "iu":
        return np.asarray(coeff / n * total).astype(x.dtype)
    scaled = total.astype(np.float32) * np.float32(coeff) / np.float32(n)
    return np.trunc(scaled).clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max).astype(x.dtype)
