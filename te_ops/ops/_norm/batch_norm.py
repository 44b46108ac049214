"""Batch normalisation.

These ops, their pieces and the folding ops take ranks 2 to 5, with the channel second ("NCHW") or
last ("NHWC").
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from te_ops._frontend.tape import nonzero
from te_ops.ops._core.checks import check_flag, check_integer, check_number
from te_ops.ops._core.common import Channels, catalogue_op, widen
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.reference import Axes, wide
from te_ops.ops._core.samples import Case, Draw
from te_ops.ops._norm import reference as formula
from te_ops.ops._norm.gradient_stages import RANKS
from te_ops.ops._norm.moments import Moments, batch_moments, moments_gradient, running_moments
from te_ops.ops._norm.pieces import (
    Normalised,
    bn_infer_grad,
    bn_training_reduce_grad,
    bn_training_update_grad,
    normalise,
)

if TYPE_CHECKING:
    from tvm.te import Tensor


@catalogue_op
def batch_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    layout: str = "NCHW",
    is_training: bool = False,
    epsilon: float = 1e-5,
    momentum: float = 0.1,
) -> Normalised:
    """Normalise each channel, by the batch's statistics in training and the running ones otherwise.

        y = (x − μ)·gamma/sqrt(v + epsilon) + beta      batch_mean = μ      batch_variance = v

        training:   μ = Σx/M      v = Σ(x − μ)²/M
                    new_mean     = (1 − momentum)·mean + momentum·μ
                    new_variance = (1 − momentum)·variance + momentum·v·M/(M − 1)
        inference:  μ = new_mean = mean      v = new_variance = variance

    `momentum` weights the batch. M/(M − 1) is 1 when M = 1. The variance takes one pass, yet stays
    accurate when the mean is thousands of deviations from zero, and a constant channel gives
    exactly beta.

    The gradient is `batch_norm_grad`, plus what reaches x through `batch_mean` and
    `batch_variance`. The running statistics get no gradient, and give none.
    """
    check_flag(is_training=is_training)
    check_number(0, epsilon=epsilon)
    check_number(0, 1, momentum=momentum)
    channels = Channels.of(layout, RANKS, x=x)
    gamma, beta = channels.vectors(gamma=gamma, beta=beta)
    used = running = Moments(*channels.vectors(mean=mean, variance=variance))
    if is_training:
        used = batch_moments(channels, x)
        running = running_moments(channels, running, used, rate=momentum)
    return Normalised(normalise(channels, x, gamma, beta, used, epsilon), *running, *used)


@batch_norm.bprop
def _batch_norm_bprop(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    out: Normalised,
    dout: Normalised,
    layout: str,
    is_training: bool,
    epsilon: float,
    momentum: float,
) -> tuple[Tensor | None, ...]:
    saved = out.batch_mean, out.batch_variance
    dx = dgamma = dbeta = None
    if nonzero(dout.y) is not None:
        backward = batch_norm_grad.bind(layout=layout, is_training=is_training, epsilon=epsilon)
        # Widened, so that dx is rounded once even if the statistics add to it.
        dx, dgamma, dbeta = backward(widen(dout.y), widen(x), gamma, *saved)
    d_saved = dout.batch_mean, dout.batch_variance
    if is_training and any(nonzero(g) is not None for g in d_saved):
        via_moments = moments_gradient(Channels.of(layout, RANKS, x=x), x, out.batch_mean, *d_saved)
        dx = via_moments if dx is None else dx + via_moments
    return dx, dgamma, dbeta, None, None


def _forward_case(draw: Draw, shape: tuple[int, ...] | None = None, **attributes: Any) -> Case:
    affine = draw.vector(-1.5, 1.5), draw.vector(-1, 1)
    return Case(draw.tensor(shape), *affine, *formula.draw_moments(draw), **attributes)


@record(
    batch_norm,
    lambda draw: _forward_case(draw, is_training=True),
    samples=lambda draw: [
        _forward_case(draw, layout="NHWC", epsilon=0.5),
        _forward_case(draw, (9, draw.channels), is_training=True, momentum=0.7),
        _forward_case(draw, (2, draw.channels, 3, 4, 5), is_training=True),
    ],
    invalid=[Invalid("momentum", -0.1), Invalid("epsilon", -1.0), Invalid("is_training", "no")],
    workloads=formula.WORKLOADS,
    passes=2,
    rereads=["x"],
    reduces=True,
    refuses_empty=True,
)
def _forward_reference(
    *inputs: np.ndarray, layout: str, is_training: bool, epsilon: float, momentum: float
) -> Any:
    x, gamma, beta, mean, variance = inputs
    axes = Axes(x, layout)
    used = running = mean, variance
    if is_training:
        used = formula.moments(axes, x)
        running = formula.updated(axes, running, used, momentum)
    y = formula.affine(axes, formula.standardised(axes, x, *used, epsilon), gamma, beta)
    return y.astype(x.dtype), *formula.as_statistics(x, *running, *used)


@catalogue_op
def fused_batch_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    layout: str = "NCHW",
    epsilon: float = 1e-5,
    momentum: float = 0.1,
    mode: int = 0,
) -> Normalised:
    """The older name of `batch_norm` with `is_training=True`. `mode`, 0 or 1, has no effect."""
    check_integer(0, 1, mode=mode)
    training = batch_norm.bind(layout=layout, is_training=True, epsilon=epsilon, momentum=momentum)
    return training(x, gamma, beta, mean, variance)


@record(
    fused_batch_norm,
    _forward_case,
    invalid=[Invalid("mode", 2)],
    workloads=formula.WORKLOADS,
    passes=2,
    rereads=["x"],
    reduces=True,
    refuses_empty=True,
)
def _fused_forward_reference(*inputs: np.ndarray, mode: int, **attributes: Any) -> Any:
    return _forward_reference(*inputs, is_training=True, **attributes)


class Gradients(NamedTuple):
    dx: Tensor
    dgamma: Tensor
    dbeta: Tensor


@catalogue_op
def batch_norm_grad(
    dy: Tensor,
    x: Tensor,
    gamma: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    layout: str = "NCHW",
    is_training: bool = False,
    epsilon: float = 1e-5,
) -> Gradients:
    """The gradient of `batch_norm`'s y.

        r = 1/sqrt(variance + epsilon)      dgamma = r·Σ(dy·(x − mean))      dbeta = Σdy

        training:   dx = gamma·r·(dy − dbeta/M − (x − mean)·r·dgamma/M)
        inference:  dx = gamma·r·dy

    `mean` and `variance` are the forward op's `batch_mean` and `batch_variance`: the biased
    variance, not r. `is_training` and `epsilon` must be the forward op's too.
    """
    check_flag(is_training=is_training)
    shared = {"layout": layout, "epsilon": epsilon}
    dgamma, dbeta = bn_training_update_grad(dy, x, mean, variance, **shared)
    if is_training:
        dx = bn_training_reduce_grad(dy, x, dgamma, dbeta, gamma, mean, variance, **shared)
    else:
        dx = bn_infer_grad(dy, gamma, variance, **shared)
    return Gradients(dx, dgamma, dbeta)


def _backward_case(draw: Draw, shape: tuple[int, ...] | None = None, **attributes: Any) -> Case:
    dy, x = draw.tensor(shape), draw.tensor(shape)
    return Case(dy, x, draw.vector(-1.5, 1.5), *formula.draw_moments(draw), **attributes)


@record(
    batch_norm_grad,
    lambda draw: _backward_case(draw, is_training=True),
    samples=lambda draw: [
        _backward_case(draw, layout="NHWC", epsilon=0.5),
        _backward_case(draw, (4, 6, draw.channels), layout="NHWC", is_training=True),
    ],
    invalid=[Invalid("epsilon", -1.0), Invalid("is_training", None)],
    workloads=formula.WORKLOADS,
    passes=2,
    rereads=["dy", "x"],
    reduces=True,
)
def _backward_reference(*inputs: np.ndarray, layout: str, is_training: bool, epsilon: float) -> Any:
    dy, x, gamma, mean, variance = inputs
    axes = Axes(x, layout)
    x_hat = formula.standardised(axes, x, mean, variance, epsilon)
    dgamma, dbeta = axes.sum(wide(dy) * x_hat), axes.sum(dy)
    g = formula.through_statistics(axes, dy, x_hat, dgamma, dbeta) if is_training else dy
    dx = formula.scaled(axes, g, gamma, variance, epsilon)
    return dx.astype(x.dtype), *formula.as_statistics(x, dgamma, dbeta)


@catalogue_op
def fused_batch_norm_grad(
    dy: Tensor,
    x: Tensor,
    gamma: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    layout: str = "NCHW",
    epsilon: float = 1e-5,
) -> Gradients:
    """The older name of `batch_norm_grad` with `is_training=True`."""
    training = batch_norm_grad.bind(layout=layout, is_training=True, epsilon=epsilon)
    return training(dy, x, gamma, mean, variance)


@record(
    fused_batch_norm_grad,
    _backward_case,
    workloads=formula.WORKLOADS,
    passes=2,
    rereads=["dy", "x"],
    reduces=True,
)
def _fused_backward_reference(*inputs: np.ndarray, **attributes: Any) -> Any:
    return _backward_reference(*inputs, is_training=True, **attributes)
