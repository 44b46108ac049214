"""Batch-norm folding: the weight and the output.

With s = batch_norm_fold(conv(image, w), …), the convolution of the image with
correction_mul(w, gamma, s.running_std), put through `batch_norm_fold2`, equals convolution followed
by batch norm: training batch norm before the freeze, and inference batch norm after it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from te_ops.lang import stop_gradient
from te_ops.ops._core.common import (
    Channels,
    catalogue_op,
    filled,
    masked,
    round_like,
    select,
    widen,
)
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.reference import Axes, wide
from te_ops.ops._core.samples import Case, Draw, workloads
from te_ops.ops._fold.statistics import FREEZE, INVALID_FREEZE, before_freeze, draw_step
from te_ops.ops._norm import reference as formula
from te_ops.ops._norm.gradient_stages import RANKS

if TYPE_CHECKING:
    from tvm.te import Tensor

# ResNet-50's first, a middle and its two largest convolutions, as (out, in, height, width).
_WEIGHTS = workloads(
    ((64, 7, 7, 3), (256, 3, 3, 256), (512, 3, 3, 512), (2048, 1, 1, 1024)), ("NCHW",)
)


@catalogue_op
def correction_mul(w: Tensor, gamma: Tensor, running_std: Tensor) -> Tensor:
    """Fold batch norm's scale into a weight, whose channel is axis 0.

        y = w·gamma/running_std

    The gradient is `correction_mul_grad`, and `running_std` gets none.
    """
    channels = Channels.along(0, w=w)
    gamma, running_std = channels.vectors(gamma=gamma, running_std=running_std)
    return round_like(widen(w) * channels.spread(gamma / running_std), w)


@correction_mul.bprop
def _correction_bprop(
    w: Tensor, gamma: Tensor, running_std: Tensor, *, out: Tensor, dout: Tensor
) -> tuple[Tensor | None, ...]:
    return *correction_mul_grad(dout, w, gamma, stop_gradient(running_std)), None


def _weight(draw: Draw, shape: tuple[int, ...] | None = None) -> tuple[np.ndarray, ...]:
    w = draw.tensor(shape)
    return w, draw.uniform(w.shape[:1], -1.5, 1.5), draw.uniform(w.shape[:1], 0.5, 1.5)


@record(
    correction_mul,
    lambda draw: Case(*_weight(draw)),
    samples=lambda draw: [Case(*_weight(draw, (7, 3)))],
    invalid=[Invalid("w", lambda w: w[0, 0, 0, 0, ...])],
    workloads=_WEIGHTS,
)
def _correction_reference(w: np.ndarray, gamma: np.ndarray, running_std: np.ndarray) -> Any:
    axes = Axes(w, 0)
    return ((wide(w) * axes.spread(gamma)) / axes.spread(running_std)).astype(w.dtype)


class CorrectionGradients(NamedTuple):
    dw: Tensor
    dgamma: Tensor


@catalogue_op
def correction_mul_grad(
    dy: Tensor, w: Tensor, gamma: Tensor, running_std: Tensor
) -> CorrectionGradients:
    """The gradient of `correction_mul`. Σ is over every axis but 0.

    dw = dy·gamma/running_std      dgamma = Σ(dy·w)/running_std
    """
    channels = Channels.along(0, dy=dy, w=w)
    gamma, running_std = channels.vectors(gamma=gamma, running_std=running_std)
    # Not a call of correction_mul, whose rule would cut only one of running_std's two paths.
    dw = round_like(widen(dy) * channels.spread(gamma / running_std), dy)
    return CorrectionGradients(dw, channels.sum(widen(dy) * widen(w)) / running_std)


@record(
    correction_mul_grad,
    lambda draw: Case(draw.tensor(), *_weight(draw)),
    samples=lambda draw: [Case(draw.tensor((7,)), *_weight(draw, (7,)))],
    workloads=_WEIGHTS,
    reduces=True,
)
def _correction_grad_reference(*inputs: np.ndarray) -> Any:
    dy, w, gamma, running_std = inputs
    axes = Axes(w, 0)
    dw = (wide(dy) * axes.spread(gamma)) / axes.spread(running_std)
    dgamma = axes.sum(wide(dy) * wide(w)) / wide(running_std)
    return dw.astype(w.dtype), *formula.as_statistics(w, dgamma)


class _Correction(NamedTuple):
    """The statistics to use at this training step, and the factor that x then needs."""

    mean: Tensor
    std: Tensor
    scale: Tensor


def _correction(channels: Channels, learning: Tensor, **statistics: Tensor) -> _Correction:
    # Choosing before dividing keeps a placeholder batch_std out of every derivative.
    batch_std, batch_mean, running_std, running_mean = channels.vectors(**statistics)
    std = select(learning, batch_std, running_std)
    scale = select(learning, running_std / std, filled(1, std))
    return _Correction(select(learning, batch_mean, running_mean), std, scale)


@catalogue_op
def batch_norm_fold2(
    x: Tensor,
    beta: Tensor,
    gamma: Tensor,
    batch_std: Tensor,
    batch_mean: Tensor,
    running_std: Tensor,
    running_mean: Tensor,
    global_step: Tensor,
    *,
    layout: str = "NCHW",
    freeze_bn: int = 0,
) -> Tensor:
    """Turn the output of a convolution with a folded weight into that of batch norm.

        global_step < freeze_bn:  y = x·running_std/batch_std + beta − gamma·batch_mean/batch_std
        frozen:                   y = x + beta − gamma·running_mean/running_std

    Each std comes before its mean, the reverse of `batch_norm_fold`'s outputs. For inference use
    `freeze_bn=0`. The gradient is `batch_norm_fold2_grad`, and the running statistics get none.
    """
    channels = Channels.of(layout, RANKS, x=x)
    beta, gamma = channels.vectors(beta=beta, gamma=gamma)
    mean, std, scale = _correction(
        channels,
        before_freeze(global_step, freeze_bn),
        batch_std=batch_std,
        batch_mean=batch_mean,
        running_std=running_std,
        running_mean=running_mean,
    )
    shift = beta - gamma * mean / std
    return round_like(widen(x) * channels.spread(scale) + channels.spread(shift), x)


@batch_norm_fold2.bprop
def _fold2_bprop(
    *inputs: Tensor, out: Tensor, dout: Tensor, **attributes: Any
) -> tuple[Tensor | None, ...]:
    x, _beta, gamma, batch_std, batch_mean, *running, step = inputs
    statistics = batch_std, batch_mean, *map(stop_gradient, running)
    g = batch_norm_fold2_grad(dout, x, gamma, *statistics, step, **attributes)
    return g.dx, g.d_beta, g.d_gamma, g.d_batch_std, g.d_batch_mean, None, None, None


def _fold2_case(draw: Draw, *leading: np.ndarray, frozen: bool = False, **attributes: Any) -> Case:
    """`leading` are the inputs before gamma."""
    statistics = draw.vector(), draw.vector(-1, 1), draw.vector(), draw.vector(-1, 1)
    inputs = *leading, draw.vector(-1.5, 1.5), *statistics, draw_step(draw, frozen=frozen)
    return Case(*inputs, freeze_bn=FREEZE, **attributes)


@record(
    batch_norm_fold2,
    lambda draw: _fold2_case(draw, draw.tensor(), draw.vector(-1, 1)),
    samples=lambda draw: [
        _fold2_case(draw, draw.tensor(), draw.vector(-1, 1), layout="NHWC", frozen=True)
    ],
    invalid=INVALID_FREEZE,
    workloads=formula.WORKLOADS,
)
def _fold2_reference(x: np.ndarray, *rest: np.ndarray, layout: str, freeze_bn: int) -> Any:
    *vectors, step = rest
    beta, gamma, batch_std, batch_mean, running_std, running_mean = map(
        Axes(x, layout).spread, vectors
    )
    if step.item() >= freeze_bn:
        y = wide(x) + beta - gamma * running_mean / running_std
    else:
        y = wide(x) * running_std / batch_std + beta - gamma * batch_mean / batch_std
    return y.astype(x.dtype)


class FoldGradients(NamedTuple):
    d_batch_std: Tensor
    d_batch_mean: Tensor
    d_beta: Tensor
    d_gamma: Tensor
    dx: Tensor


@catalogue_op
def batch_norm_fold2_grad(
    dy: Tensor,
    x: Tensor,
    gamma: Tensor,
    batch_std: Tensor,
    batch_mean: Tensor,
    running_std: Tensor,
    running_mean: Tensor,
    global_step: Tensor,
    *,
    layout: str = "NCHW",
    freeze_bn: int = 0,
) -> FoldGradients:
    """The gradient of `batch_norm_fold2`. With D = Σdy and E = Σ(dy·x):

                      global_step < freeze_bn                          frozen
        d_batch_std   (D·gamma·batch_mean − E·running_std)/batch_std²  0
        d_batch_mean  −D·gamma/batch_std                               0
        d_beta        D                                                D
        d_gamma       −D·batch_mean/batch_std                          −D·running_mean/running_std
        dx            dy·running_std/batch_std                         dy

    The rest of gamma's gradient comes from `correction_mul_grad`.
    """
    channels = Channels.of(layout, RANKS, dy=dy, x=x)
    (gamma,) = channels.vectors(gamma=gamma)
    learning = before_freeze(global_step, freeze_bn)
    mean, std, scale = _correction(
        channels,
        learning,
        batch_std=batch_std,
        batch_mean=batch_mean,
        running_std=running_std,
        running_mean=running_mean,
    )
    d_beta, d_scale = channels.sum(dy), channels.sum(widen(dy) * widen(x))
    d_gamma = -d_beta * mean / std
    return FoldGradients(
        d_batch_std=masked(learning, -(d_gamma * gamma + d_scale * scale) / std),
        d_batch_mean=masked(learning, -d_beta * gamma / std),
        d_beta=d_beta,
        d_gamma=d_gamma,
        dx=round_like(widen(dy) * channels.spread(scale), dy),
    )


@record(
    batch_norm_fold2_grad,
    lambda draw: _fold2_case(draw, draw.tensor(), draw.tensor()),
    samples=lambda draw: [
        _fold2_case(draw, draw.tensor(), draw.tensor(), layout="NHWC", frozen=True)
    ],
    invalid=INVALID_FREEZE,
    workloads=formula.WORKLOADS,
    reduces=True,
)
def _fold2_grad_reference(*inputs: np.ndarray, layout: str, freeze_bn: int) -> Any:
    dy, x, *vectors, step = inputs
    gamma, batch_std, batch_mean, running_std, running_mean = map(wide, vectors)
    axes = Axes(x, layout)
    total, dot = axes.sum(dy), axes.sum(wide(dy) * wide(x))
    if step.item() >= freeze_bn:
        d_std = d_mean = np.zeros_like(total)
        d_gamma, dx = -total * running_mean / running_std, dy
    else:
        d_std = (total * gamma * batch_mean - dot * running_std) / batch_std**2
        d_mean, d_gamma = -total * gamma / batch_std, -total * batch_mean / batch_std
        dx = wide(dy) * axes.spread(running_std) / axes.spread(batch_std)
    return *formula.as_statistics(x, d_std, d_mean, total, d_gamma), dx.astype(x.dtype)
