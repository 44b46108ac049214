"""Batch norm, on the catalogue's pieces. Instance norm and cuDNN's batch norm are traced as these.

Forward is a node for the statistics and a pointwise node, which backward can compute again.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch

from te_ops._frontend.values import dtype_of, ratio, shape_of
from te_ops._symbolic.size import maximum
from te_ops._torch_internals.backend import suggested_memory_format
from te_ops.ops._core.common import Channels
from te_ops.ops._norm.gradient_stages import RANKS, bn_grad3, dx_coefficients
from te_ops.ops._norm.layer import affine, gradient_sums, vector
from te_ops.ops._norm.moments import Moments, batch_moments, centered
from te_ops.torch._backend.lowerings.norms import empty_statistics, saved, why_not_split, widened
from te_ops.torch._backend.lowerings.scalar import Scalar
from te_ops.torch._backend.lowerings.stages import cast, elementwise, reshape, widen
from te_ops.torch._backend.lowerings.table import (
    Kind,
    Result,
    aten,
    decomposes_unless,
    lowers,
    primitive,
)

if TYPE_CHECKING:
    from tvm.te import Tensor


def _empty_result(x: torch.Tensor, *_: Any) -> torch.Tensor:
    """The CPU's kernels write one of the named memory formats, and CUDA's follow x."""
    layout = suggested_memory_format(x) if x.is_cpu else torch.preserve_format
    return torch.empty_like(x, memory_format=layout)


def _empty_gradients(dy: Any, x: torch.Tensor, weight: Any, *_: Any) -> Any:
    model = x if weight is None else weight
    return _empty_result(x), model.new_empty(x.shape[1]), model.new_empty(x.shape[1])


def _within_ranks(x: Tensor) -> Tensor:
    batch, channels, *rest = shape_of(x)
    return reshape(x, (batch, channels, math.prod(rest))) if x.ndim > RANKS[1] else x


@primitive(
    "batch_moments(Tensor x) -> (Tensor, Tensor)", fake=lambda x: empty_statistics(x, x.shape[1:2])
)
def moments(x: torch.Tensor) -> Any:
    return torch.var_mean(widened(x), [0, *range(2, x.ndim)], correction=0)[::-1]


@lowers(moments, kind=Kind.REDUCTION)
def _moments(out: Any, x: Tensor) -> Moments:
    x = _within_ranks(x)
    return batch_moments(Channels.along(1, x=x), x)


@primitive(
    "batch_normalise(Tensor x, Tensor? weight, Tensor? bias, Tensor mean, Tensor variance,"
    " float eps) -> Tensor",
    fake=_empty_result,
)
def normalise(x: torch.Tensor, *vectors_and_eps: Any) -> torch.Tensor:
    *vectors, eps = vectors_and_eps
    y = aten._native_batch_norm_legit_no_training(x, *map(widened, vectors), 0.0, eps)[0]
    return _empty_result(x).copy_(y)


@lowers(normalise)
def _normalise(
    out: Result, x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    return affine(Channels.along(1, x=x), x, weight, bias, Moments(mean, widen(variance)), eps)


@primitive(
    "running_moments(Tensor old_mean, Tensor old_variance, Tensor mean, Tensor variance,"
    " float momentum, SymInt count) -> (Tensor, Tensor)",
    fake=lambda mean, variance, *_: (torch.empty_like(mean), torch.empty_like(variance)),
)
def track(
    old_mean: Any, old_variance: Any, mean: Any, variance: Any, momentum: float, count: int
) -> Any:
    pairs = (old_mean, mean), (old_variance, variance * count / (count - 1))
    return tuple(widened(old).lerp(new, momentum).to(old.dtype) for old, new in pairs)


@lowers(track)
def _track(
    out: Any,
    old_mean: Any,
    old_variance: Any,
    mean: Any,
    variance: Any,
    momentum: float,
    count: int,
) -> Moments:
    """With a momentum of 0 or 1 a NaN still spreads, which TOPI's product would fold away."""
    unbias = Scalar(ratio(count, maximum(count - 1, 1), dtype_of(variance)))

    def blend(old: Scalar, new: Scalar) -> Scalar:
        return old * (1 - momentum) + new * momentum

    return Moments(
        elementwise(blend, widen(old_mean), mean),
        elementwise(lambda old, new: blend(old, new * unbias), widen(old_variance), variance),
    )


@primitive(
    "batch_norm_grad(Tensor dy, Tensor x, Tensor? weight, Tensor mean, Tensor rstd, bool training)"
    " -> (Tensor, Tensor, Tensor)",
    fake=_empty_gradients,
)
def gradients(dy: Any, x: Any, weight: Any, mean: Any, rstd: Any, training: bool) -> Any:
    dtype = (x if weight is None else weight).dtype
    weight, mean, rstd = map(widened, (weight, mean, rstd))
    statistics = (None, None, mean, rstd) if training else (mean, rstd**-2, None, None)
    dx, *sums = aten.native_batch_norm_backward(
        dy, x, weight, *statistics, training, 0.0, [True] * 3
    )
    return _empty_result(x).copy_(dx), *(total.to(dtype) for total in sums)


@lowers(gradients, kind=Kind.REDUCTION)
def _gradients(
    out: Any, dy: Tensor, x: Tensor, weight: Any, mean: Tensor, rstd: Tensor, training: bool
) -> Any:
    dy, x = _within_ranks(dy), _within_ranks(x)
    channels, mean, rstd = Channels.along(1, x=x), widen(mean), widen(rstd)
    dbias, dot = gradient_sums(channels, dy, x, mean)
    dweight, std = dot * rstd, elementwise(lambda r: 1 / r, rstd)
    a, b, c = dx_coefficients(dweight, dbias, vector(channels, weight, 1), std, channels.count)
    if training:
        dx = bn_grad3(dy, a, b, c, centered(channels, x, mean))
    else:
        dx = widen(dy) * channels.spread(a)
    return reshape(cast(dx, out[0].dtype), out[0].shape), dweight, dbias


def _why_not(x: torch.Tensor, *arguments: Any) -> str | None:
    vectors = (vector for vector in arguments if isinstance(vector, torch.Tensor))
    return why_not_split(x, *vectors, shape=x.shape[1:2]) if x.ndim > 1 else "it has no channels"


def _why_not_untracked(x: Any, weight: Any, bias: Any, training: bool, *_: Any) -> str | None:
    return _why_not(x, weight, bias) if training else "it has no statistics"


@decomposes_unless(aten._native_batch_norm_legit_functional.default, _why_not)
def _forward(
    x: torch.Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """y, the mean and the inverse deviation for backward, and the new running statistics."""
    vectors = weight, bias, running_mean, running_var
    running = running_mean, running_var
    mean, variance = moments(x) if training else running
    y = normalise(x, weight, bias, mean, variance, eps)
    if not training:
        running = running_mean.clone(), running_var.clone()
    elif running_mean is not None:
        running = track(*running, mean, variance, momentum, x.numel() // x.shape[1])
    if training or not x.is_cpu:
        statistics = mean if training else widened(mean).clone(), _rstd(variance, eps)
    else:
        statistics = mean.new_empty(0), mean.new_empty(0)
    return y, *(saved(statistic, x, *vectors) for statistic in statistics), *running


def _rstd(variance: torch.Tensor, eps: float) -> torch.Tensor:
    return (widened(variance) + eps).rsqrt()


def _with_reserve(results: Any) -> Any:
    """cuDNN passes a scratch buffer to its own backward, as the fourth result."""
    return *results[:3], results[0].new_empty(0, dtype=torch.uint8), *results[3:]


@decomposes_unless(aten._native_batch_norm_legit.no_stats, _why_not_untracked)
def _untracked(x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    return _forward(x, weight, bias, None, None, *options)[:3]


@decomposes_unless(aten._native_batch_norm_legit_no_training.default, _why_not)
def _inference(*arguments: Any) -> Any:
    x, weight, bias, mean, variance, momentum, eps = arguments
    return _forward(x, weight, bias, mean, variance, False, momentum, eps)[:3]


@decomposes_unless(aten._batch_norm_no_update.default, _why_not)
def _without_update(*arguments: Any) -> Any:
    return _with_reserve(_inference(*arguments))


@decomposes_unless(aten._batch_norm_with_update_functional.default, _why_not)
def _with_update(*arguments: Any) -> Any:
    x, weight, bias, mean, variance, momentum, eps = arguments
    return _with_reserve(_forward(x, weight, bias, mean, variance, True, momentum, eps))


def _why_not_backward(dy: torch.Tensor, *arguments: Any) -> str | None:
    """It asks what forward did, so that cuDNN never gets an empty scratch buffer."""
    return _why_not(*arguments[:4])


@decomposes_unless(aten.native_batch_norm_backward.default, _why_not_backward)
@decomposes_unless(aten.batch_norm_backward.default, _why_not_backward)
def _backward(
    dy: torch.Tensor,
    x: torch.Tensor,
    weight: Any,
    running_mean: Any,
    running_var: Any,
    mean: Any,
    rstd: Any,
    training: bool,
    eps: float,
    wanted: list[bool],
    reserve: Any = None,
) -> Any:
    """In training it reads no running statistics, which the forward graph has overwritten."""
    if not training:
        mean, rstd = running_mean, _rstd(running_var, eps)
    results = gradients(dy, x, weight, mean, rstd, training)
    return tuple(g if is_wanted else None for g, is_wanted in zip(results, wanted, strict=True))
