"""Batch-norm folding: the statistics.

Folding lets quantisation-aware training quantise the very weight that inference will use.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from te_ops._frontend.tape import nonzero
from te_ops.lang import topi
from te_ops.ops._core.checks import check_flag, check_integer, check_number
from te_ops.ops._core.common import (
    Channels,
    catalogue_op,
    filled,
    masked,
    number,
    round_like,
    scalars,
    select,
)
from te_ops.ops._core.record import Invalid, record
from te_ops.ops._core.reference import Axes, wide
from te_ops.ops._core.samples import Case, Draw
from te_ops.ops._norm import reference as formula
from te_ops.ops._norm.gradient_stages import RANKS
from te_ops.ops._norm.moments import (
    Moments,
    batch_moments,
    deviation,
    moments_gradient,
    running_moments,
)

if TYPE_CHECKING:
    from tvm.te import Tensor

#: The `freeze_bn` of the samples, which run at the step before it or at that very step.
FREEZE = 100

INVALID_FREEZE = (
    Invalid("freeze_bn", -1),
    Invalid("freeze_bn", 0.5),
    Invalid("global_step", lambda step: step.astype("float32")),
)


def draw_step(draw: Draw, *, frozen: bool) -> np.ndarray:
    return draw.scalar(FREEZE if frozen else FREEZE - 1, "int32")


def before_freeze(global_step: Tensor, freeze_bn: int) -> Tensor:
    """Whether the training step is before the freeze. It is tested at run time, in one kernel."""
    check_integer(0, np.iinfo(np.int64).max, freeze_bn=freeze_bn)
    (step,) = scalars("int64", global_step=global_step)
    return topi.less(step, number(int(freeze_bn), step))


class FoldStatistics(NamedTuple):
    batch_mean: Tensor
    batch_std: Tensor
    running_mean: Tensor
    running_std: Tensor
    new_mean: Tensor
    new_variance: Tensor


@catalogue_op
def batch_norm_fold(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    global_step: Tensor,
    *,
    layout: str = "NCHW",
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    is_training: bool = True,
    freeze_bn: int = 0,
) -> FoldStatistics:
    """The batch and running statistics that `correction_mul` and `batch_norm_fold2` take.

        running_mean = mean      running_std = sqrt(variance + epsilon)

        training, while global_step < freeze_bn:
            batch_mean = μ = Σx/M      batch_std = sqrt(v + epsilon),  v = Σ(x − μ)²/M
            new_mean     = momentum·mean + (1 − momentum)·μ
            new_variance = momentum·variance + (1 − momentum)·v·M/(M − 1)
        otherwise:
            batch_mean = 0      batch_std = 1      new_mean = mean      new_variance = variance

    Unlike `batch_norm`'s, this `momentum` weights the old value. The default `freeze_bn=0` means
    frozen from the start. M/(M − 1) is 1 when M = 1, and the variance is as stable as
    `batch_norm`'s.

    The gradient is `batch_norm_fold_grad`. The running statistics get no gradient, and give none.
    """
    check_flag(is_training=is_training)
    check_number(0, epsilon=epsilon)
    check_number(0, 1, momentum=momentum)
    channels = Channels.of(layout, RANKS, x=x)
    mean, variance = channels.vectors(mean=mean, variance=variance)
    learning = before_freeze(global_step, freeze_bn)
    running_std = deviation(variance, epsilon)
    frozen = FoldStatistics(filled(0, mean), filled(1, mean), mean, running_std, mean, variance)
    if not is_training:
        return frozen
    batch = batch_moments(channels, x)
    new = running_moments(channels, Moments(mean, variance), batch, rate=1 - momentum)
    return frozen._replace(
        batch_mean=select(learning, batch.mean, frozen.batch_mean),
        batch_std=select(learning, deviation(batch.variance, epsilon), frozen.batch_std),
        new_mean=select(learning, new.mean, mean),
        new_variance=select(learning, new.variance, variance),
    )


@batch_norm_fold.bprop
def _fold_bprop(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    global_step: Tensor,
    *,
    out: FoldStatistics,
    dout: FoldStatistics,
    momentum: float,
    **attributes: Any,
) -> tuple[Tensor | None, ...]:
    saved, d_saved = (out.batch_mean, out.batch_std), (dout.batch_mean, dout.batch_std)
    if all(nonzero(g) is None for g in d_saved):
        return None, None, None, None
    return batch_norm_fold_grad(*d_saved, x, *saved, global_step, **attributes), None, None, None


def _fold_case(draw: Draw, *, frozen: bool = False, **attributes: Any) -> Case:
    inputs = draw.tensor(), *formula.draw_moments(draw), draw_step(draw, frozen=frozen)
    return Case(*inputs, freeze_bn=FREEZE, **attributes)


@record(
    batch_norm_fold,
    _fold_case,
    samples=lambda draw: [
        _fold_case(draw, layout="NHWC", frozen=True),
        _fold_case(draw, layout="NHWC", is_training=False),
        _fold_case(draw, layout="NHWC", momentum=0.25, epsilon=0.5),
    ],
    invalid=[*INVALID_FREEZE, Invalid("momentum", 1.1), Invalid("epsilon", -1.0)],
    workloads=formula.WORKLOADS,
    reduces=True,
    refuses_empty=True,
)
def _fold_reference(
    *inputs: np.ndarray,
    layout: str,
    momentum: float,
    epsilon: float,
    is_training: bool,
    freeze_bn: int,
) -> Any:
    x, mean, variance, step = inputs
    batch, new = (np.zeros(mean.shape), np.ones(mean.shape)), (mean, variance)
    if is_training and step.item() < freeze_bn:
        axes = Axes(x, layout)
        mu, v = formula.moments(axes, x)
        batch = mu, np.sqrt(v + epsilon)
        new = formula.updated(axes, (mean, variance), (mu, v), 1 - momentum)
    return formula.as_statistics(x, *batch, mean, np.sqrt(wide(variance) + epsilon), *new)


@catalogue_op
def batch_norm_fold_grad(
    d_batch_mean: Tensor,
    d_batch_std: Tensor,
    x: Tensor,
    batch_mean: Tensor,
    batch_std: Tensor,
    global_step: Tensor,
    *,
    layout: str = "NCHW",
    epsilon: float = 1e-5,
    is_training: bool = True,
    freeze_bn: int = 0,
) -> Tensor:
    """The gradient of `batch_norm_fold`.

        dx = (d_batch_mean + d_batch_std·(x − batch_mean)/batch_std)/M

    dx is 0 when not training, or once global_step ≥ freeze_bn. `epsilon` has no effect, since
    `batch_std` contains it.
    """
    check_flag(is_training=is_training)
    check_number(0, epsilon=epsilon)
    channels = Channels.of(layout, RANKS, x=x)
    d_mean, d_std, mean, std = channels.vectors(
        d_batch_mean=d_batch_mean,
        d_batch_std=d_batch_std,
        batch_mean=batch_mean,
        batch_std=batch_std,
    )
    learning = before_freeze(global_step, freeze_bn)
    if not is_training:
        return filled(0, x)
    dx = moments_gradient(channels, x, mean, d_mean, d_variance=d_std / (std + std))
    return round_like(masked(learning, dx), x)


def _fold_grad_case(draw: Draw, *, frozen: bool = False, **attributes: Any) -> Case:
    cotangents = draw.total(-1, 1), draw.total(-1, 1)
    inputs = draw.tensor(), *formula.draw_moments(draw), draw_step(draw, frozen=frozen)
    return Case(*cotangents, *inputs, freeze_bn=FREEZE, **attributes)


@record(
    batch_norm_fold_grad,
    _fold_grad_case,
    samples=lambda draw: [
        _fold_grad_case(draw, layout="NHWC", frozen=True),
        _fold_grad_case(draw, layout="NHWC", is_training=False),
    ],
    invalid=INVALID_FREEZE,
    workloads=formula.WORKLOADS,
)
def _fold_grad_reference(
    *inputs: np.ndarray, layout: str, epsilon: float, is_training: bool, freeze_bn: int
) -> Any:
    d_mean, d_std, x, mean, std, step = inputs
    if not is_training or step.item() >= freeze_bn:
        return np.zeros(x.shape, x.dtype)
    axes = Axes(x, layout)
    d_mean, d_std, mean, std = map(axes.spread, (d_mean, d_std, mean, std))
    return ((d_mean + d_std * (wide(x) - mean) / std) / axes.count).astype(x.dtype)
