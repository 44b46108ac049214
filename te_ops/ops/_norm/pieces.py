"""Batch norm as separate reducing and elementwise ops.

Batch norm and its gradient are each cut into a reducing and an elementwise half. Devices that
share a batch can average their sums in between.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from te_ops._symbolic.size import maximum
from te_ops.ops._core.checks import check_number
from te_ops.ops._core.common import Channels, catalogue_op, round_like, widen
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.reference import Axes, wide
from te_ops.ops._core.samples import Case, Draw
from te_ops.ops._norm import reference as formula
from te_ops.ops._norm.gradient_stages import RANKS, bn_grad3, dx_coefficients
from te_ops.ops._norm.moments import Moments, centered, deviation, from_sums, running_moments

if TYPE_CHECKING:
    from tvm.te import Tensor


class Sums(NamedTuple):
    sum: Tensor
    square_sum: Tensor


@catalogue_op
def bn_training_reduce(x: Tensor, *, layout: str = "NCHW") -> Sums:
    """The reducing half of training batch norm.

    sum = Σx      square_sum = Σx²
    """
    channels = Channels.of(layout, RANKS, x=x)
    x = widen(x)
    return Sums(channels.sum(x), channels.sum(x * x))


@record(
    bn_training_reduce,
    lambda draw: Case(draw.tensor()),
    samples=lambda draw: [Case(draw.tensor((2, 3, 2, 3, 5)), layout="NHWC")],
    invalid=[Invalid("x", lambda x: x.ravel()), Invalid("x", lambda x: x[None, None])],
    workloads=formula.WORKLOADS,
    reduces=True,
)
def _reduce_reference(x: np.ndarray, *, layout: str) -> Any:
    axes = Axes(x, layout)
    return formula.as_statistics(x, axes.sum(x), axes.sum(wide(x) ** 2))


class Normalised(NamedTuple):
    y: Tensor
    new_mean: Tensor
    new_variance: Tensor
    batch_mean: Tensor
    batch_variance: Tensor


def normalise(
    channels: Channels, x: Tensor, gamma: Tensor, beta: Tensor, moments: Moments, epsilon: float
) -> Tensor:
    """(x − μ)·r·gamma + beta. Folding μ into beta would cancel when μ is far from zero."""
    scale = channels.spread(gamma / deviation(moments.variance, epsilon))
    return round_like(centered(channels, x, moments.mean) * scale + channels.spread(beta), x)


@catalogue_op
def bn_training_update(
    x: Tensor,
    sum: Tensor,
    square_sum: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    layout: str = "NCHW",
    epsilon: float = 1e-5,
    factor: float = 0.1,
) -> Normalised:
    """The elementwise half of training batch norm, with the outputs of `batch_norm`.

        μ = sum/M      v = max(square_sum/M − μ², 0)

    `factor` is `batch_norm`'s `momentum`, and M comes from x. Raw sums lose the variance when the
    mean is much larger than the spread; `batch_norm` does not. The running statistics get no
    gradient, and give none.
    """
    check_number(0, epsilon=epsilon)
    check_number(0, 1, factor=factor)
    channels = Channels.of(layout, RANKS, x=x)
    channels.check_not_empty()
    batch = from_sums(channels, *channels.vectors(sum=sum, square_sum=square_sum))
    gamma, beta = channels.vectors(gamma=gamma, beta=beta)
    running = Moments(*channels.vectors(mean=mean, variance=variance))
    y = normalise(channels, x, gamma, beta, batch, epsilon)
    return Normalised(y, *running_moments(channels, running, batch, rate=factor), *batch)


def _update_case(draw: Draw) -> Case:
    sums, affine = (draw.total(), draw.total(0.8, 1.3)), (draw.vector(), draw.vector(-1, 1))
    return Case(draw.tensor(), *sums, *affine, *formula.draw_moments(draw))


@record(
    bn_training_update,
    _update_case,
    samples=lambda draw: [Case(*_update_case(draw).inputs, layout="NHWC", epsilon=0.5, factor=0.7)],
    invalid=[Invalid("factor", 1.5), Invalid("epsilon", -1e-5)],
    workloads=formula.WORKLOADS,
    refuses_empty=True,
)
def _update_reference(
    x: np.ndarray, *vectors: np.ndarray, layout: str, epsilon: float, factor: float
) -> Any:
    total, squares, gamma, beta, *running = map(wide, vectors)
    axes = Axes(x, layout)
    mean = total / axes.count
    batch = mean, np.maximum(squares / axes.count - mean**2, 0)
    y = formula.affine(axes, formula.standardised(axes, x, *batch, epsilon), gamma, beta)
    new = formula.updated(axes, running, batch, factor)
    return y.astype(x.dtype), *formula.as_statistics(x, *new, *batch)


class AffineGradients(NamedTuple):
    dgamma: Tensor
    dbeta: Tensor


@catalogue_op
def bn_training_update_grad(
    dy: Tensor,
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    layout: str = "NCHW",
    epsilon: float = 1e-5,
) -> AffineGradients:
    """The reducing half of `batch_norm_grad`.

        dgamma = Σ(dy·(x − mean))/sqrt(variance + epsilon)      dbeta = Σdy

    Despite its name, this is not the gradient of `bn_training_update`.
    """
    check_number(0, epsilon=epsilon)
    channels = Channels.of(layout, RANKS, dy=dy, x=x)
    mean, variance = channels.vectors(mean=mean, variance=variance)
    dot = channels.sum(widen(dy) * centered(channels, x, mean))
    return AffineGradients(dot / deviation(variance, epsilon), channels.sum(dy))


@record(
    bn_training_update_grad,
    lambda draw: Case(draw.tensor(), draw.tensor(), *formula.draw_moments(draw)),
    invalid=[Invalid("epsilon", float("nan"))],
    workloads=formula.WORKLOADS,
    reduces=True,
)
def _update_grad_reference(*inputs: np.ndarray, layout: str, epsilon: float) -> Any:
    dy, x, mean, variance = inputs
    axes = Axes(x, layout)
    x_hat = formula.standardised(axes, x, mean, variance, epsilon)
    return formula.as_statistics(x, axes.sum(wide(dy) * x_hat), axes.sum(dy))


@catalogue_op
def bn_training_reduce_grad(
    dy: Tensor,
    x: Tensor,
    dgamma: Tensor,
    dbeta: Tensor,
    gamma: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    layout: str = "NCHW",
    epsilon: float = 1e-5,
) -> Tensor:
    """The elementwise half of `batch_norm_grad` in training.

        r = 1/sqrt(variance + epsilon)
        dx = gamma·r·(dy − dbeta/M − (x − mean)·r·dgamma/M)

    Despite its name, this is not the gradient of `bn_training_reduce`.
    """
    check_number(0, epsilon=epsilon)
    channels = Channels.of(layout, RANKS, dy=dy, x=x)
    dgamma, dbeta, gamma, mean, variance = channels.vectors(
        dgamma=dgamma, dbeta=dbeta, gamma=gamma, mean=mean, variance=variance
    )
    std, count = deviation(variance, epsilon), maximum(channels.count, 1)
    a, b, c = dx_coefficients(dgamma, dbeta, gamma, std, count)
    return bn_grad3(dy, a, b, c, centered(channels, x, mean), layout=layout)


def _reduce_grad_case(draw: Draw) -> Case:
    vectors = draw.total(-0.3, 0.3), draw.total(), draw.vector(-1.5, 1.5)
    return Case(draw.tensor(), draw.tensor(), *vectors, *formula.draw_moments(draw))


@record(
    bn_training_reduce_grad,
    _reduce_grad_case,
    invalid=[Invalid("epsilon", "1e-5")],
    workloads=formula.WORKLOADS,
)
def _reduce_grad_reference(*inputs: np.ndarray, layout: str, epsilon: float) -> Any:
    dy, x, dgamma, dbeta, gamma, mean, variance = inputs
    axes = Axes(x, layout)
    x_hat = formula.standardised(axes, x, mean, variance, epsilon)
    g = formula.through_statistics(axes, dy, x_hat, dgamma, dbeta)
    return formula.scaled(axes, g, gamma, variance, epsilon).astype(x.dtype)


@catalogue_op
def bn_infer_grad(
    dy: Tensor, gamma: Tensor, variance: Tensor, *, layout: str = "NCHW", epsilon: float = 1e-5
) -> Tensor:
    """The dx of inference batch norm.

    dx = dy·gamma/sqrt(variance + epsilon)
    """
    check_number(0, epsilon=epsilon)
    channels = Channels.of(layout, RANKS, dy=dy)
    gamma, variance = channels.vectors(gamma=gamma, variance=variance)
    return round_like(widen(dy) * channels.spread(gamma / deviation(variance, epsilon)), dy)


@record(
    bn_infer_grad,
    lambda draw: Case(draw.tensor(), draw.vector(-1.5, 1.5), draw.vector()),
    invalid=[Invalid("epsilon", -1.0)],
    workloads=formula.WORKLOADS,
)
def _infer_grad_reference(*inputs: np.ndarray, layout: str, epsilon: float) -> Any:
    dy, gamma, variance = inputs
    return formula.scaled(Axes(dy, layout), dy, gamma, variance, epsilon).astype(dy.dtype)
