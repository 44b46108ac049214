"""Batch norm's gradient as three ops: `bn_grad1`, `bn_grad2` and `bn_grad3`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from te_ops.lang import topi
from te_ops.ops._core.checks import check_dtype, check_integer, check_number, check_same_shape
from te_ops.ops._core.common import (
    Channels,
    cast,
    catalogue_op,
    number,
    round_like,
    statistics,
    widen,
)
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.reference import Axes, wide
from te_ops.ops._core.samples import Case, Draw, workloads
from te_ops.ops._norm import reference as formula
from te_ops.ops._norm.moments import centered, deviation

if TYPE_CHECKING:
    from tvm.te import Tensor

#: Batch norm takes anything from (N, C) to a batch of volumes.
RANKS = (2, 5)


class ImageSums(NamedTuple):
    p: Tensor
    d: Tensor
    xc: Tensor


@catalogue_op
def bn_grad1(dy: Tensor, x: Tensor, mean: Tensor, *, layout: str = "NCHW") -> ImageSums:
    """Part 1 of batch norm's training gradient: centre x, and sum over each image.

        xc = x − mean      p = Σ_HW dy·xc      d = Σ_HW dy

    p and d have shape (N, C). All three are float32, or float64 for float64 x.
    """
    channels = Channels.of(layout, RANKS, dy=dy, x=x)
    (mean,) = channels.vectors(mean=mean)
    dy, xc = widen(dy), centered(channels, x, mean)
    spatial = channels.other_axes[1:]
    p, d = (topi.sum(term, spatial) if spatial else term for term in (dy * xc, dy))
    return ImageSums(p, d, xc)


@record(
    bn_grad1,
    lambda draw: Case(draw.tensor(), draw.tensor(), draw.vector(-0.5, 0.5)),
    samples=lambda draw: [Case(*(draw.tensor((5, draw.channels)) for _ in "12"), draw.vector())],
    workloads=formula.WORKLOADS,
    reduces=True,
)
def _grad1_reference(dy: np.ndarray, x: np.ndarray, mean: np.ndarray, *, layout: str) -> Any:
    axes = Axes(x, layout)
    xc, spatial = wide(x) - axes.spread(mean), axes.others[1:]
    return formula.as_statistics(x, (wide(dy) * xc).sum(spatial), wide(dy).sum(spatial), xc)


def dx_coefficients(
    dgamma: Tensor, dbeta: Tensor, gamma: Tensor, std: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The a, b and c of `bn_grad3`, which leave two multiply-adds for each element of dx."""
    a = gamma / std
    per_element = a / number(-count, a)
    return a, per_element * dgamma / std, per_element * dbeta


class Coefficients(NamedTuple):
    dgamma: Tensor
    dbeta: Tensor
    a: Tensor
    b: Tensor
    c: Tensor


@catalogue_op
def bn_grad2(
    p: Tensor, d: Tensor, variance: Tensor, gamma: Tensor, *, count: int, epsilon: float = 1e-5
) -> Coefficients:
    """Part 2 of batch norm's gradient: dgamma, dbeta and dx's coefficients, from `bn_grad1`.

        r = 1/sqrt(variance + epsilon)      dgamma = r·Σ_N p      dbeta = Σ_N d
        a = gamma·r      b = −a·r·dgamma/M      c = −a·dbeta/M

    `count` is M, the number of elements in a channel of x.
    """
    check_integer(1, count=count)
    check_number(0, epsilon=epsilon)
    channels = Channels.of("NCHW", (2, 2), p=p)
    p, d = statistics(channels.dtype, channels.shape, p=p, d=d)
    variance, gamma = channels.vectors(variance=variance, gamma=gamma)
    std = deviation(variance, epsilon)
    dgamma, dbeta = channels.sum(p) / std, channels.sum(d)
    return Coefficients(dgamma, dbeta, *dx_coefficients(dgamma, dbeta, gamma, std, int(count)))


def _grad2_case(draw: Draw) -> Case:
    p, d = (draw.uniform((draw.batch, draw.channels), -3, 5) for _ in range(2))
    return Case(p, d, draw.vector(), draw.vector(-1.5, 1.5), count=max(draw.count, 1))


@record(
    bn_grad2,
    _grad2_case,
    invalid=[Invalid("count", 0), Invalid("count", 2.5), Invalid("p", lambda p: p[0])],
    workloads=workloads(((32, 112, 112, 64), (32, 7, 7, 2048)), ("NCHW",), ("float32",)),
    bandwidth_bound=False,
    reduces=True,
)
def _grad2_reference(*inputs: np.ndarray, count: int, epsilon: float) -> Any:
    p, d, variance, gamma = map(wide, inputs)
    r = formula.inverse_deviation(variance, epsilon)
    dgamma, dbeta, a = r * p.sum(0), d.sum(0), gamma * r
    b, c = -a * r * dgamma / count, -a * dbeta / count
    return formula.as_statistics(inputs[0], dgamma, dbeta, a, b, c)


@catalogue_op
def bn_grad3(
    dy: Tensor, a: Tensor, b: Tensor, c: Tensor, xc: Tensor, *, layout: str = "NCHW"
) -> Tensor:
    """Part 3 of batch norm's gradient: dx from `bn_grad2`'s coefficients and the centred x.

        dx = (dy·a + c) + xc·b

    dx has the dtype of dy, and xc that of the coefficients.
    """
    channels = Channels.of(layout, RANKS, dy=dy)
    check_dtype(dict.fromkeys((channels.dtype, "float32")), xc=xc)
    check_same_shape(dy=dy, xc=xc)
    a, b, c = map(channels.spread, channels.vectors(a=a, b=b, c=c))
    return round_like((widen(dy) * a + c) + cast(xc, channels.dtype) * b, dy)


def _grad3_case(draw: Draw) -> Case:
    coefficients = (draw.vector(-1, 1) for _ in range(3))
    return Case(draw.tensor(), *coefficients, draw.tensor(dtype=draw.compute_dtype))


@record(
    bn_grad3,
    _grad3_case,
    invalid=[Invalid("xc", lambda xc: xc.astype("float16"))],
    workloads=formula.WORKLOADS,
)
def _grad3_reference(dy: np.ndarray, *rest: np.ndarray, layout: str) -> Any:
    *coefficients, xc = rest
    a, b, c = map(Axes(dy, layout).spread, coefficients)
    return ((wide(dy) * a + c) + wide(xc) * b).astype(dy.dtype)
