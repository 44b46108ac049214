"""Fused ResNet-50 kernels: statistics."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from te_ops._frontend.values import dtype_of, shape_of
from te_ops.lang import topi
from te_ops.ops._basic.utilities import fused_is_finite
from te_ops.ops._core.checks import check_dtype, check_number, check_rank
from te_ops.ops._core.common import (
    Channels,
    cast,
    catalogue_op,
    number,
    output_dtype,
    statistics,
    widen,
)
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.reference import Axes, statistic_dtype, wide
from te_ops.ops._core.samples import Case, Draw, workloads

if TYPE_CHECKING:
    from tvm.te import Tensor


_VECTOR_WORKLOADS = workloads(((32, 112, 112, 64), (32, 7, 7, 2048)), ("NHWC",), ("float32",))


def _vectors(**tensors: Tensor) -> list[Tensor]:
    """Check the inputs of an op that has only vectors. The first decides C and the dtype."""
    name, first = next(iter(tensors.items()))
    check_dtype(("float32", "float64"), **{name: first})
    check_rank(1, 1, **{name: first})
    return statistics(dtype_of(first), shape_of(first), **tensors)


class RawSums(NamedTuple):
    sum_x: Tensor
    sum_sq: Tensor


@catalogue_op
def fused_bn_reduce(x: Tensor, *, layout: str = "NHWC", out_dtype: Any = None) -> RawSums:
    """The raw sums that batch norm's statistics come from.

        sum_x = Σx      sum_sq = Σx²

    They are float32 (float64 for float64 x) unless `out_dtype` says otherwise. A float16 result
    overflows at realistic sizes.
    """
    channels = Channels.of(layout, x=x)
    dtype = output_dtype(out_dtype, channels.dtype)
    x = widen(x)
    return RawSums(cast(channels.sum(x), dtype), cast(channels.sum(x * x), dtype))


@record(
    fused_bn_reduce,
    lambda draw: Case(draw.tensor()),
    samples=lambda draw: [Case(draw.tensor(), layout="nchw", out_dtype="float16")],
    invalid=[Invalid("x", lambda x: x[0]), Invalid("out_dtype", "int32")],
    reduces=True,
)
def _reduce_reference(x: np.ndarray, *, layout: str, out_dtype: Any) -> Any:
    axes, dtype = Axes(x, layout), out_dtype or statistic_dtype(x)
    return axes.sum(x).astype(dtype), axes.sum(wide(x) ** 2).astype(dtype)


class StatisticsUpdate(NamedTuple):
    rstd: Tensor
    delta_var: Tensor
    delta_mean: Tensor


@catalogue_op
def fused_bn_update(
    sum_x: Tensor,
    sum_sq: Tensor,
    running_var: Tensor,
    running_mean: Tensor,
    *,
    inv_count: float,
    eps: float,
    unbias: float,
    rate: float,
) -> StatisticsUpdate:
    """Batch norm's `rstd` from raw sums, and what to subtract from the running statistics.

        μ = sum_x·inv_count      v = max(sum_sq·inv_count − μ², 0)      rstd = 1/sqrt(v + eps)
        delta_var  = rate·(running_var − v·unbias)
        delta_mean = rate·(running_mean − μ)

    Every tensor has shape (C,). Pass `inv_count = 1/M` and `unbias = M/(M−1)`.
    """
    check_number(0, inv_count=inv_count, eps=eps, unbias=unbias)
    check_number(0, 1, rate=rate)
    sum_x, sum_sq, running_var, running_mean = _vectors(
        sum_x=sum_x, sum_sq=sum_sq, running_var=running_var, running_mean=running_mean
    )
    zero, one, inv_count, eps, unbias, rate = (
        number(value, sum_x) for value in (0, 1, inv_count, eps, unbias, rate)
    )
    mean = sum_x * inv_count
    # Cancellation can leave the difference negative.
    variance = topi.maximum(sum_sq * inv_count - mean * mean, zero)
    return StatisticsUpdate(
        rstd=topi.divide(one, topi.sqrt(variance + eps)),
        delta_var=(running_var - variance * unbias) * rate,
        delta_mean=(running_mean - mean) * rate,
    )


def _update_case(draw: Draw) -> Case:
    sums = draw.total(), draw.total(0.8, 1.3)
    count = max(draw.count, 2)
    attributes = {"inv_count": 1 / count, "eps": 1.001e-5, "unbias": count / (count - 1)}
    return Case(*sums, draw.vector(), draw.vector(-1, 1), **attributes, rate=0.1)


@record(
    fused_bn_update,
    _update_case,
    invalid=[Invalid("eps", -1.0), Invalid("rate", "0.1"), Invalid("sum_x", lambda v: v[None])],
    workloads=_VECTOR_WORKLOADS,
    bandwidth_bound=False,
)
def _update_reference(
    *vectors: np.ndarray, inv_count: float, eps: float, unbias: float, rate: float
) -> Any:
    sum_x, sum_sq, running_var, running_mean = map(wide, vectors)
    mean = sum_x * inv_count
    variance = np.maximum(sum_sq * inv_count - mean**2, 0)
    deltas = rate * (running_var - variance * unbias), rate * (running_mean - mean)
    return tuple(v.astype(vectors[0].dtype) for v in ((variance + eps) ** -0.5, *deltas))


class GammaGradient(NamedTuple):
    finite: Tensor
    dgamma: Tensor
    rs: Tensor
    var_eps: Tensor


@catalogue_op
def fused_mul_div_rsqrt_mul_isfinite_red(dot: Tensor, rstd: Tensor) -> GammaGradient:
    """From `dot` to gamma's gradient, and to the `var_eps` that the `*_reduce_grad` ops take.

        var_eps = 1/(rstd·rstd)      rs = 1/sqrt(var_eps)      dgamma = dot·rs

    `finite` is one boolean: every dgamma is finite. The rest have shape (C,).
    """
    dot, rstd = _vectors(dot=dot, rstd=rstd)
    one = number(1, rstd)
    var_eps = topi.divide(one, rstd * rstd)
    rs = topi.divide(one, topi.sqrt(var_eps))
    dgamma = dot * rs
    return GammaGradient(fused_is_finite(dgamma), dgamma, rs, var_eps)


@record(
    fused_mul_div_rsqrt_mul_isfinite_red,
    lambda draw: Case(draw.total(-1, 1), draw.vector()),
    samples=lambda draw: [Case(draw.vector() * np.inf, draw.vector(-2, -1))],
    invalid=[Invalid("dot", lambda dot: dot.astype(np.float16))],
    workloads=_VECTOR_WORKLOADS,
    bandwidth_bound=False,
    reduces=True,
)
def _gamma_gradient_reference(dot: np.ndarray, rstd: np.ndarray) -> Any:
    vectors = wide(dot) * abs(rstd), abs(rstd), wide(rstd) ** -2
    dgamma, rs, var_eps = (vector.astype(dot.dtype) for vector in vectors)
    return np.isfinite(dgamma).all(), dgamma, rs, var_eps
